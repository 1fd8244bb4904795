import itertools
import math

import pytest
import torch

from gradkit.core.tensors.boxes import boxes_of, memory_order, view_in_order


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((), ()),
        ((5,), (0,)),
        ((3, 4), (0, 1)),
        ((3, 4), (1, 0)),
        ((2, 3, 1, 3), (0, 2, 3, 1)),
        ((0, 2), (0, 1)),
    ],
)
def test_boxes_cover_any_run_of_memory_once_and_in_place(shape, order):
    memory = torch.arange(math.prod(shape))
    whole = view_in_order(memory, shape, order)
    assert whole.shape == shape
    assert whole.permute(memory_order(whole)).is_contiguous()
    for start, stop in itertools.combinations_with_replacement(range(len(memory) + 1), 2):
        part = memory[start:stop].clone()
        boxes = boxes_of(part, whole, start)
        assert len(boxes) <= max(1, 2 * len(shape) - 1)
        for offsets, values in boxes:
            index = tuple(slice(at, at + size) for at, size in zip(offsets, values.shape, strict=True))
            assert torch.equal(values, whole[index])
            values += 100
        assert torch.equal(part, memory[start:stop] + 100)


def test_a_whole_tensor_is_one_box():
    whole = torch.ones(2, 3)
    assert [(box.offsets, box.values is whole) for box in boxes_of(whole, whole, None)] == [((0, 0), True)]
