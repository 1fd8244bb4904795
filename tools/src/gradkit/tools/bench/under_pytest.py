"""Making a test for pytest-benchmark. pytest and torch load only in the call, so `--help` stays quick."""

from collections.abc import Callable, Mapping
from typing import Any


def speed_test(
    target: Any,
    *,
    size: str = "32M",
    dtype: str = "bf16",
    options: Mapping[str, Any] | None = None,
    master_dtype: str = "fp32",
    moment_dtype: str = "fp32",
    compile: bool = True,
    device: str = "auto",
    repeats: int = 11,
) -> Callable[..., None]:
    """Returns a test for pytest-benchmark, as in `test_lion = speed_test(Lion, options={"lr": 3e-4})`.

    It has a case for `target`, for eager torch and for `torch.compile`, in one group, and checks each as
    `gradkit bench` does. `share_of_memory_limit` and `gigabytes_per_second` go into `extra_info`, and into
    pytest's summary. With `--benchmark-disable`, it only checks.

    Args:
        target: A class that `fused_optimizer` made, or a `Kernel`.
        size, dtype, master_dtype, moment_dtype, compile, device, repeats: As the command's flags.
        options: Keyword arguments for the rule or the kernel.
    """
    from gradkit.tools.bench.pytest_cases import as_test, contest_of

    contest = contest_of(target, size, dtype, options or {}, master_dtype, moment_dtype, compile, device)
    return as_test(contest, repeats)
