"""`gradkit train`: a language model on the fused path. `loop.py` is the part to copy."""
