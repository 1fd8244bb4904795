"""A back end as a user would write one, from the released protocol and plain torch alone.

It asserts all that the protocol lets a back end assume. Never adapt it to a later protocol.
"""

import itertools
import math

import torch

FRAME, BLOCK, FRAME_BYTES = 1024, 256, 1040


class StrictBackend:
    name = "strict"

    def __init__(self):
        self.used = set()

    def serves(self, device):
        return device.type == "cpu"

    def accumulate(self, dst, src, scale, overwrite):
        self._check("accumulate", [dst], [src], [scale])
        for target, source in zip(dst, src, strict=True):
            _store(target, source.view(-1).to(_wide(target, source)) * float(scale), overwrite)

    def add_cast(self, dst, first, second, scale):
        self._check("add_cast", [dst], [first, second], [scale])
        for target, left, right in zip(dst, first, second, strict=True):
            wide = _wide(target, left, right)
            _store(target, (left.view(-1).to(wide) + right.view(-1).to(wide)) * float(scale), True)

    def scale(self, tensors, factor):
        self._check("scale", [tensors], [], [factor])
        for tensor in tensors if factor != 1 else ():
            _store(tensor, tensor.view(-1).to(_wide(tensor)) * float(factor), True)

    def power_sums(self, groups, p):
        assert all(groups), "an empty group"
        self._check("power_sums", [], [[tensor for group in groups for tensor in group]], [p])
        sizes = [torch.cat([tensor.view(-1) for tensor in group]).double().abs() for group in groups]
        return torch.tensor([_power_sum(each, p) for each in sizes], dtype=torch.float64)

    def sum_rows(self, dst, rows, own, scale, overwrite):
        rows = _rows(rows, own)
        self._check("sum_rows", [[dst]], [[row] for row in rows], [scale])
        return _store(dst, sum(row.to(_wide(dst, row)) for row in rows) * scale, overwrite)

    def pack_int8(self, payload, values, scale, residual):
        self._check("pack_int8", [] if residual is None else [[residual]], [[values]], [scale])
        self._check("pack_int8", [[payload]], [], [])
        wanted = torch.zeros(len(payload) // FRAME_BYTES * FRAME)
        wanted[: len(values)] = values.float() * scale + (0 if residual is None else residual)
        blocks = wanted.view(-1, BLOCK)
        steps = blocks.abs().amax(1, keepdim=True) / 127
        levels = (blocks / steps).nan_to_num(0).round().clamp(-127, 127).where(steps.isfinite(), 1)
        frames = payload.view(-1, FRAME_BYTES)
        frames[:, :FRAME] = levels.to(torch.int8).view(torch.uint8).view(-1, FRAME)
        frames[:, FRAME:] = steps.view(len(frames), -1).view(torch.uint8)
        if residual is not None:
            residual.copy_((blocks - levels * steps).nan_to_num(0, 0, 0).view(-1)[: len(values)])

    def sum_int8(self, dst, rows, own, scale, overwrite):
        rows = _rows(rows, own)
        self._check("sum_int8", [[dst]], [], [scale])
        self._check("sum_int8", [], [[row] for row in rows], [])
        return _store(dst, sum(map(_unpack, rows))[: dst.numel()] * scale, overwrite)

    def adamw(self, tensors, settings, factor, skip):
        written = [tensors.weights, tensors.exp_avgs, tensors.exp_avg_sqs]
        written += [each for each in (tensors.masters, tensors.max_exp_avg_sqs) if each is not None]
        self._check("adamw", written, [tensors.grads], [factor, settings.lr])
        assert all(step.shape == () and step.dtype == torch.float32 for step in tensors.steps)
        assert skip is None or (skip.shape == () and skip.dtype == torch.bool)
        if skip is not None and skip:
            return
        lr, beta1, beta2 = float(settings.lr), settings.beta1, settings.beta2
        for at, step in enumerate(tensors.steps):
            weight, master = tensors.weights[at].view(-1), (tensors.masters or tensors.weights)[at].view(-1)
            grad = tensors.grads[at].view(-1).to(master.dtype) * float(factor)
            mean = tensors.exp_avgs[at].view(-1).lerp_(-grad if settings.maximize else grad, 1 - beta1)
            square = tensors.exp_avg_sqs[at].view(-1).lerp_(grad * grad, 1 - beta2)
            if tensors.max_exp_avg_sqs is not None:
                square = tensors.max_exp_avg_sqs[at].view(-1).clamp_(min=square)
            count, start = step.item() + 1, master.where(master.to(weight.dtype) == weight, weight)
            move = mean / (1 - beta1**count) / ((square / (1 - beta2**count)).sqrt() + settings.eps)
            master.copy_(start * (1 - lr * settings.weight_decay) - lr * move)
            weight.copy_(master)

    def _check(self, kernel, written, read, scalars):
        self.used.add(kernel)
        for column in (columns := [*written, *read]):
            assert len({tensor.dtype for tensor in column}) == 1, f"{kernel}: not one dtype in a list"
            assert [t.numel() for t in column] == [t.numel() for t in columns[0]], f"{kernel}: unequal sizes"
            for tensor in column:
                assert tensor.is_contiguous(), f"{kernel}: strides {tensor.stride()}"
                assert tensor.numel(), f"{kernel}: an empty tensor"
                assert tensor.is_cpu, f"{kernel}: a tensor on {tensor.device}"
        for scalar in scalars:
            if isinstance(scalar, torch.Tensor):
                assert (scalar.shape, scalar.dtype) in [((), torch.float32), ((), torch.float64)], kernel
            else:
                assert isinstance(scalar, float | int), f"{kernel}: a scalar of {type(scalar)}"
        targets, sources = _spans(written), _spans(read)
        for (entry, start, stop), (other, first, last) in itertools.product(targets, sources):
            is_own_operand = (entry, start, stop) == (other, first, last)
            assert is_own_operand or stop <= first or last <= start, f"{kernel}: a target overlaps a source"
        for (_, start, stop), (_, first, last) in itertools.combinations(targets, 2):
            assert stop <= first or last <= start, f"{kernel}: targets overlap"


def _spans(columns):
    return [(at, t.data_ptr(), t.data_ptr() + t.nbytes) for column in columns for at, t in enumerate(column)]


def _wide(*tensors):
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def _rows(rows, own):
    return [*([] if own is None else [own]), *rows]


def _store(dst, values, overwrite):
    flat = dst.view(-1)
    flat.copy_(values if overwrite else flat + values)
    return flat.double().square().sum()


def _unpack(payload):
    frames = payload.view(-1, FRAME_BYTES)
    steps = frames[:, FRAME:].clone().view(torch.float32).reshape(-1, 1)
    return (frames[:, :FRAME].view(torch.int8).reshape(-1, BLOCK) * steps).view(-1)


def _power_sum(sizes, p):
    if p in (0, -math.inf) and not sizes.isfinite().all():
        return (1.0, math.nan) if p == 0 else (math.nan, 1.0)
    if math.isinf(p):
        return (sizes.max() if p > 0 else sizes.min()).item(), 1.0
    return 1.0, (sizes.count_nonzero() if p == 0 else (sizes**p).sum()).item()
