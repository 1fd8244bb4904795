"""What `compose` finds in a script and fits into: its optimizer, its model, DDP, FSDP2 and Accelerate."""
