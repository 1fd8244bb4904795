"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.step.checkpoint.save import check_can_save
from gradkit.step.engine.plan import DEVICE_BATCH_ELEMENTS
from gradkit.step.engine.sequence import Stage
from gradkit.step.optimizers.fused import formula_of
from gradkit.step.rules.adam import AdamW
from gradkit.step.shards.description import bytes_per_element
from gradkit.step.shards.ring import SLOTS, staging_bytes
