"""Flat fp32 gradient buffers with overlapped reduction for PyTorch."""

from gradkit.core.internal import keep_stored_names as _keep_stored_names
from gradkit.grad_buffers.buffers import GradBuffers, attach_schedule
from gradkit.grad_buffers.weights.forward_overlap import Hook as _Hook

__all__ = ["GradBuffers", "attach_schedule"]

_keep_stored_names({"gradkit.grad_buffers.forward_overlap._Hook": _Hook})
