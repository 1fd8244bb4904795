"""Flat fp32 gradient buffers with overlapped reduction for PyTorch."""

from gradkit.grad_buffers.buffers import GradBuffers, attach_schedule

__all__ = ["GradBuffers", "attach_schedule"]
