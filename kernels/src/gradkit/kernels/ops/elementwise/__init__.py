"""Cast, scale and add, over many tensors a launch."""
