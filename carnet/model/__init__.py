"""The CARNet network: its sizes, the reference, and the fused forward and backward."""
