"""What `compose` builds in place of torch's Adam and SGD, whose constructors have checked the options."""

from collections.abc import Iterable
from typing import Any

import torch

from gradkit.step.optimizers.base import RuleOptimizer
from gradkit.step.rules.adam import Adam
from gradkit.step.rules.sgd import SGD
from gradkit.step.shards.description import MASTER_DTYPE, MOMENT_DTYPE


class _WithTorchsOptions(RuleOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        *,
        master_dtype: torch.dtype | None = torch.float32,
        moment_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        super().__init__(params, {**options, MASTER_DTYPE: master_dtype, MOMENT_DTYPE: moment_dtype})


class FusedAdam(_WithTorchsOptions):
    _rule_class = Adam


class FusedSGD(_WithTorchsOptions):
    _rule_class = SGD
