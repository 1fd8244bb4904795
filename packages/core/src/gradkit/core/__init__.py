"""Meshes, gradient layouts and a transport with fp32 sums for PyTorch."""

from gradkit.core import internal
from gradkit.core.errors import (
    CheckpointError,
    NoCheckpointError,
    NonFiniteNormError,
    OutOfStepError,
    ReplicaMismatchError,
    TooManySkipsError,
)
from gradkit.core.ranks.mesh import Mesh
from gradkit.core.tensors.layout import set_layout
from gradkit.core.transport.message import Residuals
from gradkit.core.transport.transport import Transport
from gradkit.core.transport.wires.protocol import Wire
from gradkit.kernels import GradkitError
from gradkit.kernels.internal import ArgumentError, DtypeError, StateError

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "DtypeError",
    "GradkitError",
    "Mesh",
    "NoCheckpointError",
    "NonFiniteNormError",
    "OutOfStepError",
    "ReplicaMismatchError",
    "Residuals",
    "StateError",
    "TooManySkipsError",
    "Transport",
    "Wire",
    "set_layout",
]

internal.keep_stored_names(
    {
        "gradkit.core.gradients.Values": internal.Values,
        "gradkit.core.layout.Cut": internal.Cut,
        "gradkit.core.layout.Layout": internal.Layout,
        "gradkit.core.layout.set_layout": set_layout,
        "gradkit.core.mesh.Mesh": Mesh,
        "gradkit.core.participants.Participants": internal.Participants,
        "gradkit.core.team.Team": internal.Team,
        "gradkit.core.transport.wires.Residuals": Residuals,
        "gradkit.core.transport.wires.residuals.Residuals": Residuals,
    }
)
