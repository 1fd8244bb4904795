"""A traced rule in one pass, which scales the gradient, updates, and writes the model's weight."""
