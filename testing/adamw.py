"""The prepared update on AdamW's state, whose lists the kernels' tests know by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradkit.kernels import AdamWTensors
from gradkit.kernels.internal import PreparedUpdate, UpdateTensors, adamw_kernel


@dataclass(frozen=True)
class LeanTensors(AdamWTensors):
    random_offsets: Sequence[int] = ()
    scales: Sequence = (None, None, None)  # of the three moments, if they are codes


def as_update(tensors):
    moments = [tensors.exp_avgs, tensors.exp_avg_sqs, *filter(None, [tensors.max_exp_avg_sqs])]
    lean = (
        (list(filter(None, tensors.scales)), tensors.random_offsets) if type(tensors) is LeanTensors else ()
    )
    return UpdateTensors(tensors.weights, tensors.grads, tensors.masters, moments, tensors.steps, *lean)


class PreparedAdamW:
    def __init__(self, lean=False):
        names = ["exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"]
        self._calls = {count: PreparedUpdate(names[:count], lean=lean) for count in (2, 3)}

    def __call__(self, tensors, settings, scalars):
        listed = as_update(tensors)
        self._calls[len(listed.moments)](listed, adamw_kernel(settings), scalars)
