"""Communication hooks with fp32 sums for PyTorch DDP and FSDP2."""
