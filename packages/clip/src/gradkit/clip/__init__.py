"""Gradient clipping that is right on any PyTorch layout."""

from gradkit.clip.by_norm import clip_grad_norm_, clip_grad_norms_, clip_grads_with_norm_
from gradkit.clip.by_value import clip_grad_value_
from gradkit.clip.history import AutoClip, ZClip
from gradkit.clip.unitwise import clip_grad_unitwise_

__all__ = [
    "AutoClip",
    "ZClip",
    "clip_grad_norm_",
    "clip_grad_norms_",
    "clip_grad_unitwise_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
]
