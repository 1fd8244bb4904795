"""torch's SGD."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from gradkit.kernels.internal import Formula
from gradkit.step.rules.rule import FactorAndSkip, Options, Update, Work
from gradkit.step.rules.traced import TracedRule
from gradkit.step.shards.description import CODES, SCALES, State
from gradkit.step.shards.shard import Shard

_MOMENTUM = "momentum_buffer"
_OF_MOMENTUM = _MOMENTUM, _MOMENTUM + CODES, _MOMENTUM + SCALES


def sgd(
    weight: Tensor,
    grad: Tensor,
    *buffers: Tensor,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> tuple[Tensor, ...]:
    """It has one buffer, or without momentum none."""
    grad = -grad if maximize else grad
    if weight_decay != 0:
        grad = grad.add(weight, alpha=weight_decay)
    for buffer in buffers:
        buffer.mul_(momentum).add_(grad, alpha=1 - dampening)
        grad = grad.add(buffer, alpha=momentum) if nesterov else buffer
    return weight.add(grad, alpha=-lr), *buffers


_PLAIN, _WITH_MOMENTUM = Formula(sgd, []), Formula(sgd, [_MOMENTUM])


class SGD(TracedRule):
    """torch does not dampen a first gradient, which its state tells only by having no buffer yet."""

    name = "SGD"

    def __init__(self) -> None:
        self._starting: set[int] = set()  # the ids of the parameters that get a dampened buffer in this step

    def formula(self, options: Options) -> Formula:
        return _WITH_MOMENTUM if options["momentum"] != 0 else _PLAIN

    def tidy(self, state: State) -> None:
        """As in torch, a script may reset a buffer by setting it to None."""
        if state.get(_MOMENTUM, ...) is None:
            del state[_MOMENTUM]

    def check_states(self, options: Options, work: Work) -> None:
        for state in work.states:
            self.tidy(state)
        super().check_states(options, work)

    def could_have_saved(self, options: Options, names: set[str]) -> bool:
        return super().could_have_saved(options, names - {*_OF_MOMENTUM})

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        """Older releases of torch saved None for no buffer."""
        return super().accept_saved(shard, options, {k: v for k, v in saved.items() if v is not None})

    def updating(
        self, options: Options, work: Work, pending: FactorAndSkip
    ) -> AbstractContextManager[object]:
        if options["dampening"] == 0 or options["momentum"] == 0:
            return nullcontext()
        return self._noting_starts(
            work.where([all(own.get(name) is None for name in _OF_MOMENTUM[:2]) for own in work.states]),
            pending,
        )

    def prepare(self, shards: Sequence[Shard]) -> Update:
        usual, first = super().prepare(shards), super().prepare(shards)

        def update(options: Options, work: Work, pending: FactorAndSkip) -> None:
            if self._starting:
                starts = [id(shard.parameter) in self._starting for shard in work.shards]
                first({**options, "dampening": 0.0}, work.where(starts), pending)
                work = work.where([not each for each in starts])
            usual(options, work, pending)

        return update

    @contextmanager
    def _noting_starts(self, new: Work, pending: FactorAndSkip) -> Iterator[None]:
        """A skipped first update must leave no buffer, so this one time the host waits for the flag."""
        self._starting.update(id(shard.parameter) for shard in new.shards)
        try:
            yield
        finally:
            self._starting.clear()
        made = [(own, name) for own in new.states for name in _OF_MOMENTUM if name in own]
        if made and pending.skip is not None and pending.skip:
            for own, name in made:
                del own[name]
