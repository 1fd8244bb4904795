"""For each line of JSON that it reads, hides a name in a forked process, and prints what came of it."""

import importlib
import json
import os
import sys
import traceback
import warnings

import torch

from testing.hidden_names.hiding import hide
from testing.memory import freeze_heap

# All that takes long to import, and none of gradkit.
_TORCHS = ("_dynamo", "distributed.fsdp", "distributed.checkpoint.state_dict", "distributed.pipelining")
_PRELOAD = ("pytest", "torch.testing._internal.distributed.fake_pg", *(f"torch.{name}" for name in _TORCHS))


def outcome_of(owner, names, uses):
    for name in names:
        hide(eval(owner, {"torch": torch, "sys": sys}), name)
    refusals = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = importlib.import_module("testing.hidden_names.uses")
        module.join_world()
        for use in uses:
            try:
                with module.kernels.use_backend("reference"):
                    getattr(module, use)()
            except module.GradkitError as error:
                refusals[use] = str(error)
    return {"refusals": refusals, "warnings": [str(each.message) for each in caught]}


def main():
    for name in _PRELOAD:
        importlib.import_module(name)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert "gradkit.kernels" not in sys.modules
    freeze_heap()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                outcome = outcome_of(*json.loads(line))
            except BaseException:
                outcome = {"crash": traceback.format_exc()}
            print(json.dumps(outcome), file=answers)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"crash": f"The child ended with status {status}."}), file=answers)


main()
