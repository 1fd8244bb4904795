"""Flat fp32 gradient buffers with overlapped reduction for PyTorch."""
