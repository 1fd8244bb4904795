"""What gradkit's other packages may import beyond the public names. It may change in any release."""

from gradkit.core.errors import warn_caller
from gradkit.core.profiling import profiled
from gradkit.core.ranks.exchanges import (
    any_rank,
    background_exchange,
    fingerprint,
    gather_integers,
    gather_large_objects,
    gather_objects,
    gather_values,
    merge_objects,
    sum_in_place_,
)
from gradkit.core.ranks.mesh import DATA_AXIS, PIPELINE_AXIS, Axes, MeshLike, as_mesh, spanned_by, team_along
from gradkit.core.ranks.neighbours import LONGEST_MESSAGE, Neighbours
from gradkit.core.ranks.store_exchange import StoreTree, any_of
from gradkit.core.ranks.team import CPU, Team, are_orthogonal, explaining_gloo, world_cache, world_rank
from gradkit.core.stored_names import keep_stored_names
from gradkit.core.streams import check_whole_step_captured, streams_of
from gradkit.core.tensors.boxes import Box, boxes_of, copy_overlap, memory_order, view_in_order
from gradkit.core.tensors.gradients import (
    Gradient,
    GradientStore,
    KeptSquares,
    Parameters,
    PlainGradients,
    RecurringGradients,
    StandsForGradient,
    V,
    Values,
    check_each,
    check_floating,
    column_of,
    distinct_tensors,
    finished_gradients,
    gradient_of,
    layouts_of,
    plain_gradients,
    set_store,
    store_of,
    stores_of,
    values_of,
    values_of_each,
)
from gradkit.core.tensors.layout import (
    REPLICATED,
    Cut,
    Layout,
    attach_layout,
    declared_layout,
    layout_changes,
    layout_of,
    placed_like,
    whole_tensor,
    wrapped_like,
)
from gradkit.core.tensors.naming import (
    blamed,
    named_modules,
    named_parameters,
    names_blamed_parameters,
    unwrapped_key,
)
from gradkit.core.tensors.partial_sums import sum_copies
from gradkit.core.tensors.participants import Participants, Pipeline
from gradkit.core.torch_private import (
    COUNTS_LAUNCHES,
    all_gather_single,
    all_groups,
    assert_on_device,
    default_store,
    dtensor_over,
    is_dtensor,
    launch_counter,
    local_tensor,
    local_tensors,
    reduce_scatter_single,
    sharded_dimension,
    write_count,
)
from gradkit.core.transport.algorithms import ALGORITHMS, check_algorithm, default_algorithm
from gradkit.core.transport.channel import Channel, all_channels, open_channel
from gradkit.core.transport.lanes import Finished, Pending
from gradkit.core.transport.memory import BUCKETS_IN_FLIGHT, Pool
from gradkit.core.transport.message import ROW_ALIGNMENT, Bounds, clear_residuals_if, even_bounds
from gradkit.core.transport.transport import Hosts, ranks_by_node
from gradkit.core.transport.wires import WireLike, as_wire, identity_of
from gradkit.core.transport.wires.cast import CastWire
from gradkit.core.transport.wires.protocol import payload_bytes
from gradkit.kernels.internal import leaves_of, map_leaves
