"""Recognising torch's checkpoint code, which tells an optimizer nothing of why it calls."""

import inspect
import traceback
from itertools import islice
from typing import NamedTuple

_WRAPPERS = 12  # more frames than hooks, schedulers and frameworks put around a step


class Export(NamedTuple):
    """How a state dict is wanted by code that keeps only its "state" and "param_groups"."""

    whole: bool = False
    to: int | None = None  # the only rank that keeps a whole one


def is_making_state() -> bool:
    """Whether this call is part of the step on zeros by which torch and torchtitan make state appear."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), _WRAPPERS)
    return any(frame.f_code.co_name in ("_init_optim_state", "init_optim_state") for frame, _ in frames)


def wanted_export() -> Export | None:
    """None unless torch.distributed.checkpoint, or torchtitan's own form of it, asks for the state dict."""
    frames = {
        frame.f_code.co_name: frame
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if (module := frame.f_globals.get("__name__", "")).startswith("torch.distributed.checkpoint.")
        or (module.startswith("torchtitan.") and frame.f_code.co_name == "get_flat_optim_state_dict")
    }
    if "_load_optim_state_dict" in frames:  # it asks only to learn the keys of a full state dict
        return Export(whole=True)
    options = frames["_get_optim_state_dict"].f_locals["info"] if "_get_optim_state_dict" in frames else None
    if options is not None and options.full_state_dict:
        return Export(whole=True, to=0 if options.cpu_offload else None)
    return Export() if frames else None
