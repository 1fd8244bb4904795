"""A model that trains with the composed step, while an oracle follows."""

from collections.abc import Callable, Iterable, Sequence

from torch import nn

from gpu_checks import cuda
from gpu_checks.model import Batch, batch_of
from gpu_checks.oracle import ADAMW, MAX_NORM, Clip, by_norm
from gpu_checks.set_ups import FSDP_OFFLOAD, SetUp, Spread
from gpu_checks.trial import Trial
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite
from gradkit.step.internal import Stage

WARM_FROM = 2


class Training(Spread):
    def __init__(
        self,
        trial: Trial,
        set_up: SetUp,
        stages: Callable[[nn.Module], Sequence[Stage]] = lambda _: [SkipNonFinite(), ClipNorm(MAX_NORM)],
        *,
        clip: Clip = by_norm,
        seed: int = 0,
    ) -> None:
        super().__init__(trial, set_up, clip=clip, seed=seed)
        self.optimizer = ComposedOptimizer(self.model, stages=stages(self.model), **ADAMW)

    def step(self, rows: Batch) -> None:
        self.backward(rows)
        self.optimizer.step()

    def train(self, steps: Iterable[int]) -> None:
        """Nothing is read until the last step is launched, so the host runs ahead and gathers overlap."""
        batches, norms = {step: self.rows(step) for step in steps}, {}
        for count, (step, rows) in enumerate(batches.items()):
            with cuda.no_host_waits(self.trial, when=count >= WARM_FROM and self.set_up.path != FSDP_OFFLOAD):
                self.step(rows)
            norms[step] = self.optimizer.report["grad_norm"].clone()
        for step, norm in norms.items():
            self.trial.near(f"step {step}'s norm", norm, self.oracle.step(batch_of(step)), self.norm_error)

    @property
    def norm_error(self) -> float:
        """Later steps start from weights that have errors of their own."""
        return max(self.set_up.error, 2e-6)


def trains(set_up: SetUp, trial: Trial) -> None:
    training = Training(trial, set_up)
    training.train(range(WARM_FROM + 1))
    training.compare_weights()
    training.close()
