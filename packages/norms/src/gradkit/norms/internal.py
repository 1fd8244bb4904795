"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.norms.across_ranks import (
    DOUBLE,
    Sums,
    agreed_names,
    check_declared,
    merge_across_ranks,
    wire_order,
)
from gradkit.norms.functions import listed_groups
from gradkit.norms.local import checked_order, local_power_sums
from gradkit.norms.measurement import TOTAL, measure
