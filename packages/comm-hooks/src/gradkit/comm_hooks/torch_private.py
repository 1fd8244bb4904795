"""The private names of torch that this package uses."""

from typing import Any


def premultiplier(op: Any) -> Any:
    """The factor of a PREMUL_SUM operation, which only its pickled state shows."""
    return op.__getstate__()[1]
