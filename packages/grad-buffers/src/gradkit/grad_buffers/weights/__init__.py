"""Keeping weights and module buffers the same on every rank."""
