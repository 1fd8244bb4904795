"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.grad_buffers.buffers import store_behind
from gradkit.grad_buffers.plan import Entry, default_bucket_bytes, plan_buckets
from gradkit.grad_buffers.store import Store
