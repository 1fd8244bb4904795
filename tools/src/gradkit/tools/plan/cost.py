"""What a set-up costs one rank, in bytes."""

from dataclasses import dataclass, fields

STORED = ("weights", "gradients", "optimizer", "staging", "communicators")
CONTEXT_BYTES = 1 << 30  # an allowance for what CUDA takes outside torch's allocator


@dataclass(frozen=True)
class Cost:
    algorithm: str = ""
    buckets: int = 0
    padding: float = 0.0  # as a share of the parameters

    # On the device, at the peak of a step.
    weights: int = 0
    gradients: int = 0  # error feedback included
    optimizer: int = 0
    staging: int = 0
    communicators: int = 0  # the back end's own memory for the buffers' ones
    autograd: int = 0  # the most that backward holds beside those
    update: int = 0  # and the most that the update does

    # On the device, at other times.
    set_up: int = 0  # the whole peak of `compose`
    freed: int = 0  # what is gone between steps, of the parts that are stored
    loading: int = 0  # what `load_state_dict` adds

    host: int = 0  # pinned, and it crosses PCIe once each way in a step
    host_loading: int = 0  # what `load_state_dict` adds, with the dict itself

    # In a step, as the mean over the ranks.
    sent_inside_hosts: int = 0
    sent_between_hosts: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        sums = {each.name: getattr(self, each.name) + getattr(other, each.name) for each in fields(self)}
        sums |= {"algorithm": self.algorithm or other.algorithm, "padding": max(self.padding, other.padding)}
        return Cost(**sums)

    @property
    def stored(self) -> int:
        return sum(getattr(self, name) for name in STORED)

    @property
    def temporary(self) -> int:
        return max(self.autograd, self.update)

    @property
    def total(self) -> int:
        return self.stored + self.temporary

    @property
    def load_checkpoint(self) -> int:
        """In the middle of a run. It frees the old state first, and reads into the new."""
        return self.stored - self.freed

    @property
    def load_state_dict(self) -> int:
        return self.load_checkpoint + self.loading

    @property
    def host_load_state_dict(self) -> int:
        return self.host + self.host_loading

    @property
    def pcie_each_way(self) -> int:
        return self.host

    def needs(self, activations: int) -> int:
        """The smallest device that it fits. Of the room for activations, set-up needs only CUDA's own."""
        return max(self.total + activations, self.set_up + min(activations, CONTEXT_BYTES))
