"""Short names for the formats of narrow state, and what a narrow master stands for."""

import torch

BF16, FP16, FP32, INT16, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int16, torch.int8


def precise(weight, state):
    """A weight with its master, worked out in fp64 from the spacing of its dtype."""
    if "master" in state:
        return state["master"].where(state["master"].to(weight.dtype) == weight, weight).double()
    remainder = state.get("master.int16", state.get("master.int8"))
    if remainder is None:
        return weight.double()
    share, magnitude = remainder.double() / 2 ** (8 * remainder.element_size()), weight.abs()
    neighbour = magnitude.nextafter(torch.where(share < 0, 0, torch.inf).to(weight.dtype))
    return magnitude.double().lerp(neighbour.double(), share.abs()).copysign(weight)
