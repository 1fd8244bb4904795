"""The runtime of the kernels in plain torch, which run on any device and which the others must follow."""
