"""The set-ups of `gpu_checks`, for tests that assert."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist

from gpu_checks.trial import Trial


@contextlib.contextmanager
def trial_on_gpu(folder=""):
    """Fails at its end if a comparison was wrong, or none was made."""
    device = torch.device("cuda", torch.cuda.current_device())
    yield (trial := Trial(device, dist.get_rank(), dist.get_world_size(), Path(folder), short=True))
    torch.cuda.synchronize()
    assert trial.comparisons
    wrong = [each for each in trial.comparisons if not each.holds]
    assert not wrong, wrong[:5]
