"""Taking gradients from autograd, and reducing them in rounds on which the ranks agree."""
