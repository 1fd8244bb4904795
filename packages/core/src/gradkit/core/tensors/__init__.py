"""How tensors are laid out over the ranks, and finding a parameter's gradient."""
