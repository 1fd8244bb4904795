"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.norms.functions import listed_groups
from gradkit.norms.local import checked_order, local_power_sums
from gradkit.norms.measurement import (
    DOUBLE,
    TOTAL,
    Sums,
    agreed_names,
    check_declared,
    measure,
    merge_across_ranks,
    sending_order,
)
