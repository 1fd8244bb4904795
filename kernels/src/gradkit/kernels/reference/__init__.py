"""The kernels in plain torch: for any device, and the definition that the other back ends follow."""

from gradkit.kernels.reference.backend import ReferenceBackend as ReferenceBackend  # pickles look here
