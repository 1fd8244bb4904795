"""A composed, sharded optimizer step for PyTorch."""
