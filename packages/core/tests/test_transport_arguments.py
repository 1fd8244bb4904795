"""Bad arguments raise at the call, with nothing sent, and leave the transport usable."""

import pytest
import torch
import torch.distributed as dist

from gradkit.core import GradkitError, Transport
from gradkit.core.transport.wires import CastWire, Int8Wire
from testing.collectives import record_collectives


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wire": torch.int32}, "not a wire"),
        ({"wire": "bf16"}, "not a wire"),
        ({"wire": Int8Wire}, "not a wire"),
        ({"wire": CastWire(torch.int16)}, "cannot work"),
        ({"wire": torch.int8, "dtype": torch.float64}, "cannot fill float64"),
        ({"wire": Int8Wire(), "dtype": torch.float64}, "cannot fill float64"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"algorithm": "ring"}, "Unknown algorithm"),
        ({"algorithm": "native", "wire": torch.bfloat16}, "algorithm='direct'"),
        *[({"hosts": hosts}, "hosts must be") for hosts in (0, True, 1.5, "a", ["a", "b"])],
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(GradkitError, match=message):
        Transport(None, "cpu", **settings)


def make_bad_calls():
    transport, size = Transport(None, "cpu", wire=torch.int8), dist.get_world_size()
    ones = torch.ones(4 * size)
    cases = [
        ("contiguous vectors", "all_reduce", ones.view(2, -1)),
        ("contiguous vectors", "all_reduce", ones[::2]),
        ("contiguous vectors", "all_reduce", ones[::2][:1]),
        ("on meta", "all_reduce", ones.to("meta")),
        ("not list", "all_reduce", [ones]),
        ("sparse", "all_reduce", ones.to_sparse()),
        ("not torch.int64", "all_reduce", ones.long()),
        ("would round torch.float64", "all_reduce", ones.double()),
        ("torch.float64", "reduce_scatter", torch.ones(4).double(), ones),
        ("times out's 3", "reduce_scatter", torch.ones(3), ones),
        ("shares memory", "reduce_scatter", ones[:4], ones),
        ("such rows", "all_gather", ones, [0] * size),
        ("such rows", "all_gather", ones, [0] * size + [3]),
        ("conjugate", "all_gather", ones.to(torch.complex64).conj()),
    ]
    if size > 1:
        cases += [("such rows", "all_gather", ones[1:]), ("such rows", "all_gather", ones, [0, 9, 8])]
    with record_collectives() as calls:
        for message, method, *arguments in cases:
            with pytest.raises(GradkitError, match=message):
                getattr(transport, method)(*arguments)
        with pytest.raises(GradkitError, match="Residuals"):
            transport.all_reduce(ones, residuals=torch.zeros(4))
    assert not calls
    transport.all_reduce(ones).wait()
    torch.testing.assert_close(ones, torch.full_like(ones, size))
    transport.close()
    with pytest.raises(GradkitError, match="closed"):
        transport.all_reduce(ones)


@pytest.mark.parametrize("size", [1, 2])
def test_bad_calls(ranks, size):
    ranks(size, make_bad_calls)


def disagree():
    for name, odd in [("wire", torch.float16), ("algorithm", "direct"), ("hosts", 2)]:
        with pytest.raises(GradkitError, match=f"Ranks 0 and 2 differ in `{name}`"):
            Transport(
                None, "cpu", **{"wire": torch.bfloat16, **({name: odd} if dist.get_rank() == 2 else {})}
            )
    with pytest.raises(GradkitError, match=r"equally many ranks on each node, not \[2, 1\]"):
        Transport(None, "cpu", algorithm="two_level", hosts=2)


def test_ranks_that_disagree_all_raise(ranks):
    ranks(3, disagree)
