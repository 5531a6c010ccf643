"""What people read and see: reports, figures and rounded numbers."""
