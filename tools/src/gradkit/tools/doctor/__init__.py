"""`gradkit doctor`: what is installed, and whether the kernels are right on this machine."""
