"""Gradient norms that are right on any PyTorch layout, in one collective."""
