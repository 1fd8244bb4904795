"""What `tools/scripts/gpu_check.py` runs. It needs only torch, Triton and the source tree."""
