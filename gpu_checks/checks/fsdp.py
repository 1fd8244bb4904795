"""`compress_fsdp`, and the step on FSDP2's shards, on the device or offloaded."""

from functools import partial

from gpu_checks.model import batch_of
from gpu_checks.oracle import ADAMW, MAX_NORM
from gpu_checks.set_ups import FSDP, FSDP_OFFLOAD, FSDP_REPLICAS, WIRES, SetUp, Spread
from gpu_checks.training import trains
from gpu_checks.trial import Check, Trial
from gradkit.clip import clip_grad_norm_
from gradkit.step import FusedAdamW


def reduces_clips_and_updates(set_up: SetUp, trial: Trial) -> None:
    """With the functions that stand in for torch's, where `trains` has the composed step."""
    spread = Spread(trial, set_up)
    optimizer = FusedAdamW(spread.model.parameters(), **ADAMW)
    for step in range(2):
        spread.backward(spread.rows(step))
        if step == 0:  # later ones are taken at slightly different weights
            spread.compare_gradients(step)
        norm = clip_grad_norm_(spread.model, MAX_NORM)
        trial.near(f"step {step}'s norm", norm, spread.oracle.step(batch_of(step)), max(set_up.error, 2e-6))
        optimizer.step()
        optimizer.zero_grad()
    spread.compare_weights()


def checks(ranks: int) -> list[Check]:
    composed = [SetUp(FSDP), SetUp(FSDP, "bf16"), SetUp(FSDP_OFFLOAD), SetUp(FSDP_OFFLOAD, "bf16")]
    apart = [*(SetUp(FSDP, wire) for wire in WIRES), SetUp(FSDP_OFFLOAD)]
    if ranks == 4:
        composed.append(SetUp(FSDP_REPLICAS))
        apart.append(SetUp(FSDP_REPLICAS, "bf16"))
    return [
        *(Check(f"{each}: clip and FusedAdamW", partial(reduces_clips_and_updates, each)) for each in apart),
        *(Check(f"{each}: composed step", partial(trains, each)) for each in composed),
    ]
