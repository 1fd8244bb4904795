"""AdamW: one pass that scales the gradient, updates, and writes the model's weight."""
