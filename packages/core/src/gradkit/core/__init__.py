"""Meshes, gradient layouts and a transport with fp32 sums for PyTorch."""
