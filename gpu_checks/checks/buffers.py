"""The gradients that the buffers reduce, on every path and wire."""

from functools import partial

import torch

from gpu_checks import cuda
from gpu_checks.model import batch_of
from gpu_checks.oracle import norm_of
from gpu_checks.set_ups import COMPACT, STATIC, WIRES, SetUp, Spread, paths_for
from gpu_checks.trial import Check, Trial
from gradkit.core import StateError
from gradkit.norms import grad_norm

STEPS = 3


def reduces(set_up: SetUp, trial: Trial) -> None:
    spread = Spread(trial, set_up)
    assert spread.buffers is not None
    for step in range(STEPS):
        rows = spread.rows(step)
        with cuda.no_host_waits(trial, when=step == STEPS - 1):
            spread.backward(rows)
            norm = grad_norm(spread.model)
        trial.near(
            f"step {step}'s norm", norm, norm_of(spread.oracle.gradients(batch_of(step))), set_up.error
        )
        spread.compare_gradients(step)
        spread.buffers.zero()
    spread.close()


def reduces_without_one_rank(set_up: SetUp, trial: Trial) -> None:
    """The last rank has no backward, so it sends every bucket late, and must not send the last step's."""
    spread, is_last = Spread(trial, set_up), trial.rank == trial.ranks - 1
    assert spread.buffers is not None
    spread.backward(spread.rows(0))
    spread.buffers.finish()
    spread.buffers.zero()
    if not is_last:
        spread.backward(spread.rows(1))
    whole = batch_of(1)
    whole.counted.chunk(trial.ranks)[-1].zero_()
    for name, exact in spread.oracle.gradients(whole).items():
        found = spread.buffers.full_grad(spread.parameters()[name])
        trial.near(f"the gradient of {name}", found, exact * whole.counted.mean(), set_up.error)
    spread.close()


def refuses_ranks_that_differ(trial: Trial) -> None:
    """In the first step. In a later one, an assertion on the GPU would end the process."""
    spread = Spread(trial, SetUp("ZeRO-1", options=STATIC))
    assert spread.buffers is not None
    used = spread.model.get_submodule("0") if trial.rank else spread.model
    used(spread.rows(0).inputs).sum().backward()
    try:
        spread.buffers.finish()
    except StateError as error:
        trial.holds(f"the error names the promise: {error}", "static_graph" in str(error))
    else:
        trial.holds("finish() raises", False)
    spread.close()


def checks(ranks: int) -> list[Check]:
    set_ups = [SetUp(path, wire) for wire in WIRES for path in paths_for(ranks)]
    set_ups += [
        SetUp("ZeRO-1", "bf16", torch.bfloat16),
        SetUp("ZeRO-1", options={"split": "tensors"}),
        SetUp("ZeRO-2", "int8", options={"split": "tensors"}),
        SetUp("ZeRO-1", options={"overlap": False}),
        SetUp("all-reduce", options={"algorithm": "direct"}),
        SetUp("ZeRO-1", options=STATIC),
        SetUp("ZeRO-2", "bf16", options=STATIC),
        *(SetUp(path, options=COMPACT) for path in paths_for(ranks)),
        SetUp("ZeRO-1", "int8", options=COMPACT),
        SetUp("ZeRO-1", large=True),
        SetUp("all-reduce", "bf16", large=True),
    ]
    if ranks == 4:
        two_levels = {"algorithm": "two_level", "hosts": 2}
        set_ups += [SetUp("ZeRO-1", wire, options=two_levels) for wire in WIRES]
        set_ups += [SetUp("all-reduce", "bf16", options=two_levels), SetUp("HSDP-1", options=STATIC)]
        set_ups += [SetUp("ZeRO-2", options={**two_levels, "split": "tensors"})]
    return [
        *(Check(str(set_up), partial(reduces, set_up)) for set_up in set_ups),
        *(
            Check(f"{path}, one rank without gradients", partial(reduces_without_one_rank, SetUp(path)))
            for path in paths_for(ranks)
        ),
        Check("static_graph=True refuses ranks that differ", refuses_ranks_that_differ),
    ]
