"""Meshes, gradient layouts and a transport with fp32 sums for PyTorch."""

from gradkit.core.layout import set_layout
from gradkit.core.mesh import Mesh
from gradkit.core.transport.transport import Transport
from gradkit.core.transport.wires import Residuals, Wire
from gradkit.kernels.errors import GradkitError

__all__ = ["GradkitError", "Mesh", "Residuals", "Transport", "Wire", "set_layout"]
