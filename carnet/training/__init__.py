"""Training and scoring on a series that lives on the device."""
