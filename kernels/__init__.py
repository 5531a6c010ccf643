"""The operations of the fused model: each a GPU kernel with a PyTorch twin."""
