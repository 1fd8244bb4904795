"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.kernels.adamw.api import PreparedAdamW
from gradkit.kernels.adamw.tensors import LeanTensors
from gradkit.kernels.backend import INT8_FRAME, INT8_FRAME_BYTES
from gradkit.kernels.capture import is_capturing, refuse_capture
from gradkit.kernels.checks import FLOATS, FLOATS_AND_COMPLEX, check_dense, check_writable, tensor_list
from gradkit.kernels.column import Column, span_of
from gradkit.kernels.devices import check_device
from gradkit.kernels.elementwise.api import PreparedAccumulate
from gradkit.kernels.elementwise.packing import PreparedPack, copy_bytes_, packs_with_squares
from gradkit.kernels.errors import ArgumentError, DtypeError, StateError
from gradkit.kernels.formats import reference as formats
from gradkit.kernels.formats.definition import BLOCK, CODES, MEAN_CODE, VARIANCE_CODE, block_count
from gradkit.kernels.launches import SLICE_ELEMENTS, in_memory_order, overlap, slices
from gradkit.kernels.masters.api import join_master_, split_master_
from gradkit.kernels.muon.api import PreparedMuon
from gradkit.kernels.muon.tensors import Descent, Momenta
from gradkit.kernels.norms.pairs import merge_ragged_power_sums
from gradkit.kernels.private_names import find, has, require
from gradkit.kernels.selection import check_mode
from gradkit.kernels.step_scalars import StepScalars
from gradkit.kernels.torch_private import (
    holds_own_elements,
    is_fake,
    never_traced,
    not_compiled_alone,
    untraced,
)
from gradkit.kernels.unchanged import Unchanged, Views
