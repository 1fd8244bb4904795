"""Makes every call on the stub, and prints what the driver saw beside what it should have."""

import json
import sys

from .calls import CALLS
from .device import StubGpus

MANY = 130  # more than one program of AdamW's coefficients takes


def cost(gpus, call, count):
    run, _ = call(count)
    run()
    return gpus.cost(run)


def record(gpus, call):
    def seen(run, expected, device):
        before = len(gpus.uploads)
        gpus.move_tensors_to(device)
        return {
            "found": gpus.launches(run),
            "expected": expected,
            "stream": gpus.streams[device],
            "uploads": len(gpus.uploads) - before,
            "current device": gpus.current,
        }

    gpus.change_streams()  # or an earlier call at the same addresses may have uploaded these tables
    few, many = call(0), call(MANY)
    rounds = {"first": seen(*few, 1), "other tensors": seen(*many, 1), "again": seen(*few, 1)}
    gpus.change_streams()
    rounds["other stream"] = seen(*few, 1)
    rounds["other device"] = seen(*call(0), 0)
    return rounds


gpus = StubGpus()
launches = {name: record(gpus, call) for name, call in CALLS.items()}
costs = {name: [cost(gpus, call, count) for count in (0, MANY)] for name, call in CALLS.items()}
json.dump({"launches": launches, "costs": costs}, sys.stdout)
