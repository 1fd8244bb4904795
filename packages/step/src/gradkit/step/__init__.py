"""A composed, sharded optimizer step for PyTorch."""

from gradkit.core import CheckpointError, TooManySkipsError
from gradkit.core.internal import keep_stored_names as _keep_stored_names
from gradkit.step.checkpoint import async_save_checkpoint, load_checkpoint, save_checkpoint
from gradkit.step.composing import compose
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.views import ShardView
from gradkit.step.engine.weights import Weights
from gradkit.step.optimizers.adamw import FusedAdamW
from gradkit.step.optimizers.composed import ComposedOptimizer
from gradkit.step.optimizers.fused import fused_optimizer
from gradkit.step.optimizers.muon import Muon, muon_groups
from gradkit.step.optimizers.schedulers import OwnClassGroup as _OwnClassGroup
from gradkit.step.stages.check_replicas import CheckReplicas
from gradkit.step.stages.clipping import ClipAdaptive, ClipNorm, ClipUnitwise, ClipValue
from gradkit.step.stages.loss_scale import LossScale
from gradkit.step.stages.noise_scale import NoiseScale
from gradkit.step.stages.report_norms import ReportNorms
from gradkit.step.stages.skip import SkipNonFinite
from gradkit.step.stages.skip_spikes import SkipSpikes
from gradkit.step.stages.token_mean import TokenMean
from gradkit.step.stages.weight_ema import WeightEMA

__all__ = [
    "CheckReplicas",
    "CheckpointError",
    "ClipAdaptive",
    "ClipNorm",
    "ClipUnitwise",
    "ClipValue",
    "ComposedOptimizer",
    "FusedAdamW",
    "Gradients",
    "LossScale",
    "Muon",
    "NoiseScale",
    "ReportNorms",
    "ShardView",
    "SkipNonFinite",
    "SkipSpikes",
    "TokenMean",
    "TooManySkipsError",
    "WeightEMA",
    "Weights",
    "async_save_checkpoint",
    "compose",
    "fused_optimizer",
    "load_checkpoint",
    "muon_groups",
    "save_checkpoint",
]

_keep_stored_names(
    {
        "gradkit.step.fused_adamw.FusedAdamW": FusedAdamW,
        "gradkit.step.momentum.OwnClassGroup": _OwnClassGroup,
        "gradkit.step.rules.adamw.FusedAdamW": FusedAdamW,
        "gradkit.step.rules.muon.rule.Muon": Muon,
    }
)
