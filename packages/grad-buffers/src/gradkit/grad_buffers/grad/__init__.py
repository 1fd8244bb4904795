"""What `.grad` is while a parameter has buffers, and the hooks that take autograd's gradients out of it."""
