"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.kernels.backend import INT8_FRAME, INT8_FRAME_BYTES
from gradkit.kernels.calls.checks import FLOATS, FLOATS_AND_COMPLEX, check_dense, check_writable, tensor_list
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.launches import SLICE_ELEMENTS, slices
from gradkit.kernels.calls.overlap import Shared, overlap, sharing_memory, span_of
from gradkit.kernels.calls.prepared import StepScalars
from gradkit.kernels.calls.unchanged import Unchanged, Views
from gradkit.kernels.compact import Compact, compact_bytes, memory_of
from gradkit.kernels.compact_tensor import as_plain, compact_over, compact_zeros
from gradkit.kernels.devices import check_device, is_capturing, refuse_capture
from gradkit.kernels.errors import ArgumentError, DtypeError, StateError
from gradkit.kernels.formats import reference as formats
from gradkit.kernels.formats.definition import BLOCK, CODES, MEAN_CODE, VARIANCE_CODE, block_count
from gradkit.kernels.nested import leaves_of, map_leaves
from gradkit.kernels.ops.elementwise.api import PreparedAccumulate
from gradkit.kernels.ops.elementwise.packing import PreparedOne, PreparedPack, copy_bytes_, packs_with_squares
from gradkit.kernels.ops.masters.api import join_master_, split_master_
from gradkit.kernels.ops.muon.api import Momenta, PreparedMomenta
from gradkit.kernels.ops.norms.each import PreparedPowerSums
from gradkit.kernels.ops.norms.pairs import merge_ragged_power_sums
from gradkit.kernels.ops.update.adamw import ADAMW, AMSGRAD, adamw, adamw_kernel
from gradkit.kernels.ops.update.api import (
    Kernel,
    PreparedUpdate,
    UpdateTensors,
    checked_option,
    traced_kernel,
)
from gradkit.kernels.ops.update.trial import check_trace
from gradkit.kernels.private_names import find, has, require
from gradkit.kernels.selection import check_mode
from gradkit.kernels.torch_private import (
    NO_OVERRIDES,
    Dispatched,
    form_check,
    holds_own_elements,
    is_fake,
    is_view_operation,
    never_traced,
    not_compiled_alone,
    untraced,
    wait_if_collective,
    without_memory,
    written_by,
)
from gradkit.kernels.tracing.formula import Formula
