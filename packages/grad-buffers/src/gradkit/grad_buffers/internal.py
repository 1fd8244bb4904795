"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.grad_buffers.buffers import reduce_for, serve_ddp, store_behind, sync_in_place_of
from gradkit.grad_buffers.interop.ddp import check_can_take_over, ddps_in
from gradkit.grad_buffers.layout.members import Chosen, aliased_parameters, is_cut_along
from gradkit.grad_buffers.layout.placement import Footprint, Spread, default_bucket_bytes, plan_buckets
from gradkit.grad_buffers.reduce.intake import EARLY_BUCKETS
from gradkit.grad_buffers.store import Buffers, Place, buffers_of, buffers_of_table
from gradkit.grad_buffers.weights.broadcasts import BROADCAST_BYTES
