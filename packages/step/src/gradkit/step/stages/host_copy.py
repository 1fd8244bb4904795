"""Reading a device's value when it has arrived, so that the host need not wait."""

from typing import Any

from torch import Tensor

from gradkit.core.internal import streams_of
from gradkit.kernels.internal import is_capturing


class HostCopy:
    def __init__(self, value: Tensor) -> None:
        self._copy = value.to("cpu", non_blocking=True, copy=True)
        streams = streams_of(value.device)
        self._done: Any = streams and streams.current().record_event()

    def ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def value(self) -> Any:
        if not self.ready():
            self._done.synchronize()
        return self._copy[None].tolist()[0]


def arrives_at_once(value: Tensor) -> bool:
    """Then all ranks read it in the same step."""
    return streams_of(value.device) is None


def can_be_read(value: Tensor) -> bool:
    """Meta and fake tensors have no value, and a step that is being captured in a CUDA graph does not run."""
    if value.is_meta or type(value) is not Tensor:
        return False
    return not is_capturing()
