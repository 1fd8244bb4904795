"""A wire as a user would write one, from the public protocol and plain torch alone."""

import torch


class Fp24Wire:
    """The top three bytes of each fp32 value, in blocks of an awkward size."""

    block = 5
    block_bytes = 15
    divides_first = False
    error_feedback = True

    def pack(self, payload, values, scale, residual):
        wanted = torch.zeros(len(payload) // 3, device=values.device)
        wanted[: len(values)] = values.float() * scale + (0 if residual is None else residual)
        payload.view(-1, 3).copy_(wanted.view(torch.uint8).view(-1, 4)[:, 1:])
        if residual is not None:
            residual.copy_((wanted - self._unpack(payload))[: len(values)].nan_to_num(0, 0, 0))

    def unpack_sum(self, out, rows, own, scale, overwrite):
        total = sum(self._unpack(row)[: len(out)] for row in [*rows, *([] if own is None else [own])]) * scale
        out.copy_(total if overwrite else out + total)
        return out.double().square().sum()

    @staticmethod
    def _unpack(payload):
        return torch.nn.functional.pad(payload.view(-1, 3), (1, 0)).view(torch.float32).flatten()
