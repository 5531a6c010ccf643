"""The fused model against the best stock PyTorch. docs/speed.md has the method."""
