"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.grad_buffers.aliases import sharing_memory
from gradkit.grad_buffers.buffers import is_closed
from gradkit.grad_buffers.ddp_hook import serve_ddp, sync_in_place_of
from gradkit.grad_buffers.optimizer_watch import mark_as_inner
from gradkit.grad_buffers.plan import Entry, default_bucket_bytes, plan_buckets
from gradkit.grad_buffers.shards import Buffers, Place, buffers_of
