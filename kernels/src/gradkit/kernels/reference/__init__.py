"""The kernels in plain torch: for any device, and the definition that the other back ends follow."""
