"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.clip.by_value import check_real, clamp_
from gradkit.clip.history import HistoryRule, take_back_if
from gradkit.clip.scaling import ClipDetector, checked_limit, clip_factor, scale_gradients_
from gradkit.clip.unitwise import clip_units_
