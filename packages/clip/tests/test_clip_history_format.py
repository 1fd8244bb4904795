"""Histories that earlier releases wrote. Never rewrite a fixture: add one for each new format."""

import math
from pathlib import Path

import pytest
import torch

from gradkit.clip import AutoClip, ZClip

FIXTURES = Path(__file__).parent / "fixtures"
RULES = {
    "autoclip-v1.pt": lambda: AutoClip(50, window=5),
    "zclip-v1.pt": lambda: ZClip(0.5, 2.0, warmup_steps=5, eps=0.0),
}
NORMS = [7.0, 1.0, math.nan, 5.0, 3.0]


def write(folder):
    """How the fixtures were made."""
    for name, make in RULES.items():
        rule = make()
        for norm in NORMS:
            rule.threshold(torch.tensor(norm))
        torch.save(rule.state_dict(), folder / name)


@pytest.fixture(params=["version 1", "today"])
def folder(request, tmp_path):
    if request.param == "version 1":
        return FIXTURES
    write(tmp_path)
    return tmp_path


def clipped(folder, name, norms):
    """What becomes of gradients of these norms, after a load."""
    rule, weight, results = RULES[name](), torch.zeros(1, requires_grad=True), []
    rule.load_state_dict(torch.load(folder / name, weights_only=True))
    for norm in norms:
        weight.grad = torch.tensor([norm])
        rule.clip_([weight])
        results.append(weight.grad.item())
    return results


def test_autoclip_goes_on(folder):
    # The medians of 7 1 5 3 20, of 1 5 3 20 20, and of 5 3 20 20 20: the order is kept, and the NaN is not.
    assert clipped(folder, "autoclip-v1.pt", [20.0] * 3) == pytest.approx([5, 5, 20], rel=1e-5)
    # With 0 and 2 the medians are 3 and 2, and then that of 5 3 0 2 20.
    assert clipped(folder, "autoclip-v1.pt", [0.0, 2.0, 20.0]) == pytest.approx([0, 2, 3], rel=1e-5)


def test_zclip_goes_on(folder):
    # 14 ends the warm-up unclipped. 7 1 5 3 14 have the mean 6 and the variance 20, so 26 has z = sqrt(20),
    # and is clipped to 6 + 2 ** 2 / z * sqrt(20).
    assert clipped(folder, "zclip-v1.pt", [14.0, 26.0]) == pytest.approx([14, 10], rel=1e-5)


def test_the_fixtures_are_of_version_1():
    autoclip, zclip = (torch.load(FIXTURES / name, weights_only=True) for name in RULES)
    assert autoclip.pop("norms").tolist() == [math.inf, 7, 1, 5, 3]
    assert [zclip.pop(key).item() for key in ("count", "mean", "variance")] == pytest.approx([4, 4, 5])
    assert [autoclip, zclip] == [{"format": 1, "rule": "AutoClip"}, {"format": 1, "rule": "ZClip"}]
