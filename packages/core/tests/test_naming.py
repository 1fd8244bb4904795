import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gradkit.core.tensors.naming import named_parameters


def test_wrappers_do_not_change_names():
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "tied": nn.Linear(1, 1)})
    model["tied"].weight = model["module"].weight
    expected = dict(model.named_parameters())
    model["tied"] = checkpoint_wrapper(model["tied"])
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    assert list(named_parameters(wrapped).items()) == list(expected.items())
    assert list(expected) == ["module.weight", "module.bias", "tied.bias"]
