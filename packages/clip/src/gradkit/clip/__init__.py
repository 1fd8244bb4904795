"""Gradient clipping that is right on any PyTorch layout."""
