"""The private names of torch that this package uses."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # torch hides the public name from type checkers
    from torch._C._distributed_c10d import GradBucket as GradBucket
else:
    from torch.distributed import GradBucket as GradBucket


def premultiplier(op: Any) -> Any:
    """The factor of a PREMUL_SUM operation, which only its pickled state shows."""
    return op.__getstate__()[1]
