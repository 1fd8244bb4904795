"""A prepared call must do what the unprepared one does, whatever changed since the last call."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from gradkit import kernels
from gradkit.kernels import AdamWSettings, AdamWTensors, GradkitError, ReferenceBackend, use_backend
from gradkit.kernels.calls import checks
from gradkit.kernels.internal import Column, PreparedAccumulate, StepScalars
from testing.adamw import PreparedAdamW

from .values import BF16, FP16, FP32

# Both fused back ends take the same prepared launches, so the quick tests leave them to Numba.
pytestmark = pytest.mark.slow_when_interpreted

SETTINGS = AdamWSettings(lr=0.1)
SHAPES = [(4, 4), (2, 3, 2, 2), (19,)]
EMPTIES = {"first": [(0,), *SHAPES], "middle": [(5,), (0, 3), (0,), *SHAPES], "last": [*SHAPES, (3, 0)]}


class Call:
    """The lists of one prepared operation. `written` is one of those that it writes."""

    def __init__(self, device, shapes=SHAPES, channels_last=False):
        self.device, self.shapes, self.channels_last = device, shapes, channels_last
        self.lists = self.make()
        self.grads, self.prepared = self.random(), self.prepare()

    def random(self, dtype=FP32):
        tensors = [torch.rand(shape, device=self.device).to(dtype) for shape in self.shapes]
        last = torch.channels_last
        return [
            t.contiguous(memory_format=last) if self.channels_last and t.dim() == 4 else t for t in tensors
        ]

    @property
    def written(self):
        return self.lists[0]

    def copies(self):
        return [[tensor.detach().clone() for tensor in tensors] for tensors in self.lists]

    def run(self):
        self.run_prepared(self.lists, self.grads)

    def check(self, grads=None):
        """Runs it, and the unprepared call on copies. `grads` are those that the latter should see."""
        expected = self.copies()
        self.run_unprepared(expected, grads or [grad.clone() for grad in self.grads])
        self.run()
        torch.testing.assert_close(self.lists, expected, rtol=1e-6, atol=1e-7)

    def check_refused(self, message):
        """Twice, since a refusal must not leave the call prepared. The last entry is always whole."""
        before = [tensors[-1].clone() for tensors in self.lists]
        for _ in range(2):
            with pytest.raises(GradkitError, match=message):
                self.run()
        assert all(torch.equal(tensors[-1], old) for tensors, old in zip(self.lists, before, strict=True))

    def warm(self):
        self.check()
        self.check()
        return self


class Accumulate(Call):
    prepare = PreparedAccumulate

    def make(self):
        return [self.random()]

    def run_prepared(self, lists, grads):
        self.prepared(lists[0], grads, 0.5, False)

    def run_unprepared(self, lists, grads):
        for total, grad in zip(lists[0], grads, strict=True):
            total.copy_(total.double() + grad.double() * 0.5)


class AdamW(Call):
    prepare = PreparedAdamW

    def make(self):
        steps = [torch.tensor(float(index), device=self.device) for index in range(len(self.shapes))]
        return [self.random(), self.random(), self.random(), steps]

    def run_prepared(self, lists, grads):
        self.prepared(AdamWTensors(lists[0], grads, *lists[1:]), SETTINGS, StepScalars.of(0.5, None))

    def run_unprepared(self, lists, grads):
        kernels.adamw_(AdamWTensors(lists[0], grads, *lists[1:]), SETTINGS, factor=0.5)


@pytest.fixture(params=[Accumulate, AdamW])
def kind(request):
    return request.param


@pytest.fixture
def call(kind, device):
    return kind(device).warm()


def test_gradients_may_move(call):
    first, old = call.grads, []
    for _ in range(3):
        old.append(call.grads)  # kept, so that the new ones lie elsewhere
        call.grads = call.random()
        call.check()
    call.grads = first
    call.check()


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.bfloat16, torch.Tensor.t, torch.Tensor._neg_view, lambda grad: grad[0].expand(4, 4)],
    ids=["dtype", "transposed", "negated", "expanded"],
)
def test_a_gradient_may_change_its_form(call, change):
    call.grads[0] = change(call.grads[0])
    call.warm()


@pytest.mark.parametrize("by_data", [False, True], ids=["tensor", "data"])
def test_each_written_tensor_may_be_replaced(call, by_data):
    for tensors in call.lists:
        old = tensors[0].detach()
        before = old.clone()
        if by_data:
            tensors[0].data = old.clone()
        else:
            tensors[0] = old.clone()
        call.warm()
        assert torch.equal(old, before)


@pytest.mark.parametrize("view", [torch.Tensor.t, torch.Tensor._neg_view], ids=["transposed", "negated"])
def test_a_view_at_the_same_address_is_followed(call, view):
    call.written[0] = view(call.written[0])
    call.warm()


def test_data_of_other_strides_is_followed(call):
    call.written[0].data = call.written[0].t()
    call.warm()
    call.written[0].data = torch.rand(4, 8, device=call.device)[:, ::2]
    call.warm()


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda tensor: tensor[:2], "make them match"),
        (lambda tensor: tensor.view(2, 8), "make them match"),
        (lambda tensor: tensor.view(torch.int32), "Convert it"),
        (lambda tensor: tensor[0].expand(4, 4), "share memory"),
    ],
    ids=["shorter", "reshaped", "dtype", "expanded"],
)
def test_data_that_no_longer_fits_is_refused_though_its_address_is_the_same(call, view, message):
    whole = call.written[0].detach()
    call.written[0].data = view(whole)
    call.check_refused(message)
    call.written[0].data = whole
    call.check()


def test_data_of_another_dtype_at_the_same_address_is_read_as_that(device):
    call = Accumulate(device)
    call.lists, call.grads = [call.random(BF16)], [grad.zero_() + 2 for grad in call.grads]
    call.warm()
    for total in call.written:
        total.data = total.view(FP16)
    call.warm()


def test_the_lists_may_change_their_length(call):
    call.lists, call.grads = [tensors[:2] for tensors in call.lists], call.grads[:2]
    call.warm()
    call.grads = call.grads[:1]
    call.check_refused("equally many")


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_freed_storage_is_refused(kind, device, offset, channels_last):
    call = kind(device, channels_last=channels_last)
    for tensors in (*call.lists, call.grads):
        values = tensors[0]
        tensors[0] = values.new_empty(offset + values.numel())[offset:].view_as(values).copy_(values)
        call.warm()
        storage = tensors[0].untyped_storage()
        size = storage.size()
        storage.resize_(0)
        call.check_refused("no memory")
        storage.resize_(size)
        tensors[0].copy_(values)
        call.check()


def test_a_column_kept_from_an_earlier_call_is_not_trusted(call):
    call.lists = list(map(Column, call.lists))
    call.warm()
    old = call.written[0].detach()
    call.written[0].data = old.clone()
    call.warm()
    call.written[0].untyped_storage().resize_(0)
    call.check_refused("no memory")


@pytest.mark.parametrize("start", [0, 1, 15, 16, 17, 31, 32])
def test_a_gradient_that_comes_to_overlap_its_own_entry_is_read_first(kind, device, start):
    call, memory = kind(device), torch.rand(48, device=device)
    call.written[0] = memory[16:32].view(4, 4)
    call.warm()
    call.grads[0] = memory[start : start + 16].view(4, 4)
    call.warm()


def test_a_gradient_that_comes_to_overlap_another_entry_sees_it_in_order(kind, device):
    call = kind(device, [(40,), (5,), (40,)]).warm()
    call.grads[1], call.grads[0] = call.written[0][7:12], call.written[2]
    first = [tensors[:1] for tensors in call.copies()]
    call.run_unprepared(first, [call.grads[0].clone()])
    call.check([call.grads[0].clone(), first[0][0][7:12], call.grads[2]])


def test_one_gradient_may_serve_two_entries(kind, device):
    call = kind(device, [(5,), (5,)]).warm()
    call.grads = [call.grads[0]] * 2
    call.warm()


def test_state_that_comes_to_share_memory_is_refused(device):
    call = AdamW(device).warm()
    call.lists[1][0].data = call.lists[2][0]
    call.check_refused("share memory")


LAYOUTS = pytest.mark.parametrize(
    ("shapes", "channels_last"),
    [
        pytest.param(SHAPES, False, id="plain"),
        pytest.param(SHAPES, True, id="channels_last"),
        *(pytest.param(shapes, False, id=f"empty {where}") for where, shapes in EMPTIES.items()),
        pytest.param(EMPTIES["middle"], True, id="empty and channels_last"),
    ],
)


@LAYOUTS
def test_a_warm_call_is_right_and_checks_nothing_again(kind, device, shapes, channels_last, monkeypatch):
    call, old, checked = kind(device, shapes, channels_last).warm(), [], []
    for _ in range(2):
        old.append(call.grads)
        call.grads = call.random()
        call.check()
    old.append(call.grads)
    call.grads = call.random()
    check = checks.tensor_list
    monkeypatch.setattr(checks, "tensor_list", lambda name, *rest: checked.append(name) or check(name, *rest))
    call.run()
    assert checked == []
    call.prepared = kind.prepare()
    call.run()
    assert "grads" in checked or "src" in checked


@pytest.mark.parametrize("shapes", [[], [(0,), (2, 0)]], ids=["no tensors", "no elements"])
def test_nothing_to_do_is_no_error(kind, device, shapes):
    kind(device, shapes).warm()


def test_a_gradient_that_leaves_channels_last_is_followed(kind, device):
    call = kind(device, channels_last=True).warm()
    call.grads[1] = call.grads[1].contiguous()
    call.warm()


class Strict(ReferenceBackend):
    """A user's back end, which holds its callers to what `Backend` promises."""

    launches = 0

    def expect_plain(self, *lists):
        assert all(tensor.is_contiguous() and tensor.numel() for tensors in lists for tensor in tensors)
        self.launches += 1

    def accumulate(self, dst, src, scale, overwrite):
        self.expect_plain(dst, src)
        super().accumulate(dst, src, scale, overwrite)

    def adamw(self, tensors, settings, factor, skip):
        self.expect_plain(tensors.weights, tensors.grads, tensors.exp_avgs, tensors.steps)
        super().adamw(tensors, settings, factor, skip)


class Declines(Strict):
    uses_only_addresses = False


@LAYOUTS
@pytest.mark.parametrize("other", [Strict, Declines])
def test_the_back_end_may_change_between_calls(kind, device, shapes, channels_last, other):
    call = kind(device, shapes, channels_last).warm()
    with use_backend(other()) as backend:
        call.run()
        assert backend.launches
        call.check()
    call.check()


def test_a_back_end_that_does_not_serve_the_device_is_refused_when_warm(call):
    class Elsewhere(ReferenceBackend):
        def serves(self, device):
            return False

    with use_backend(Elsewhere()):
        call.check_refused("cannot run on")


def test_a_call_on_fake_tensors_leaves_nothing_behind(kind, device):
    with FakeTensorMode():
        fake = kind(device)
        fake.run()
    call = kind(device)
    call.prepared = fake.prepared
    call.warm()


def test_no_tensor_is_kept_alive(call):
    tensors = [tensor for tensors in (*call.lists, call.grads) for tensor in tensors]
    alive = [*map(weakref.ref, tensors), *(weakref.ref(tensor.untyped_storage()) for tensor in tensors)]
    del tensors, call.lists, call.grads
    gc.collect()  # Triton's interpreter leaves cycles
    assert [reference() for reference in alive] == [None] * len(alive)


def test_settings_scalars_and_optional_lists_may_change_between_calls(device):
    call, prepared = AdamW(device), PreparedAdamW()
    masters, means, variances, steps = call.lists
    found = AdamWTensors([m.bfloat16() for m in masters], call.grads, means, variances, steps, masters)
    found = replace(found, max_exp_avg_sqs=call.random())
    expected = AdamWTensors(**{name: [t.clone() for t in tensors] for name, tensors in vars(found).items()})
    rate = torch.tensor(0.3, device=device)
    for amsgrad, lr, skipped in [
        (0, 0.1, False),
        (0, rate, False),
        (0, 1, True),
        (1, 0.1, False),
        (0, 0.2, False),
    ]:
        settings, skip = AdamWSettings(lr), torch.tensor(skipped, device=device)
        without = {} if amsgrad else {"max_exp_avg_sqs": None}
        prepared(replace(found, **without), settings, StepScalars.of(rate, skip))
        kernels.adamw_(replace(expected, **without), settings, factor=rate, skip=skip)
        torch.testing.assert_close(vars(found), vars(expected), rtol=0, atol=0)
    with pytest.raises(GradkitError, match="beta1"):
        prepared(replace(found, max_exp_avg_sqs=None), AdamWSettings(beta1=1.0), StepScalars.of(1.0, None))


def test_adamw_without_gradients_is_refused():
    weights, *state = AdamW("cpu").lists
    with pytest.raises(GradkitError, match="grads must be"):
        kernels.adamw_(AdamWTensors(weights, None, *state), SETTINGS)
