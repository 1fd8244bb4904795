"""`gradkit plan` against torch's allocator. benchmarks/plan_accuracy.py has more runs."""

import pytest

from benchmarks.plan_accuracy import COMPACT, OFFLOAD, Case, compared

pytestmark = [pytest.mark.gpu, pytest.mark.stand_ins]

CASES = [
    Case(1, "replicate", microbatches=1),
    Case(1, "replicate", "full", 2, "untied", "int8", "int8", (COMPACT, OFFLOAD)),
    Case(2, "replicate", microbatches=2),
    Case(2, "zero1", microbatches=1),
    Case(2, "zero2", "bf16", 1, "untied", switches=(COMPACT,)),
    Case(2, "fsdp2", microbatches=1),
]


@pytest.fixture(scope="module")
def own_ranks(nccl_ranks):
    """A measurement changes the settings of malloc, and those of cuBLAS before its first use."""
    nccl_ranks.close()
    yield nccl_ranks
    nccl_ranks.close()


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.ranks} {case.path} {case.embedding}")
def test_the_plan_is_within_three_percent_of_the_peaks(own_ranks, case):
    pytest.importorskip("transformers")
    found = compared(own_ranks, case, with_loads=case.ranks == 1)
    # These come from the resident set, which in a first load grows mostly by imports.
    found = {name: pair for name, pair in found.items() if not name.startswith("host_load")}
    assert ("host" in found) == (OFFLOAD in case.switches)
    for name, (planned, measured) in found.items():
        assert planned == pytest.approx(measured, rel=0.03), name
