"""Tests that need torch's CUDA build: `make test-cuda` runs them on the stand-ins."""
