"""Norms of many tensors, accumulated in fp64."""
