"""The lines of Python that give a script a set-up."""

from collections.abc import Iterable

from gradkit.tools.plan.job import FSDP2, Job, SetUp

_IMPORTS = {
    "torch.": "import torch",
    "init_device_mesh(": "from torch.distributed.device_mesh import init_device_mesh",
    "fully_shard(": "from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard",
    "Mesh.create(": "from gradkit.core import Mesh",
    "WeightEMA(": "from gradkit.step import WeightEMA",
    "compose(": "from gradkit.step import compose",
}


def imports_for(lines: Iterable[str]) -> list[str]:
    code = "\n".join(lines)
    return [line for use, line in _IMPORTS.items() if use in code]


def code_for(job: Job, set_up: SetUp) -> list[str]:
    """It takes the script's `model` and `optimizer`, and under FSDP2 its `layers`."""
    lines, options = _sharding(job) if set_up.path == FSDP2 else _buffers(job, set_up.path)
    for name in ("master_dtype", "moment_dtype"):
        if getattr(set_up, name) is not getattr(SetUp(), name):
            options.append(f"{name}={getattr(set_up, name).dtype}")
    options += [f"{name}=True" for name in ("compact_sums", "offload_state") if getattr(set_up, name)]
    if job.has_average:
        options.append("stages=[WeightEMA(0.999)]")
    return [*lines, f"optimizer = compose({', '.join(['model', 'optimizer', *options])})"]


def _buffers(job: Job, path: str) -> tuple[list[str], list[str]]:
    lines, options = [], {"replicate": [], "zero1": ["zero_stage=1"], "zero2": ["zero_stage=2"]}[path]
    if len(axes := _axes(job)) > 1:
        lines.append(f"mesh = Mesh.create({axes})".replace("'", '"'))
        options.append("mesh=mesh")
    if job.bucket_bytes:
        options.append(f"bucket_bytes={job.bucket_bytes}")
    return lines, options


def _sharding(job: Job) -> tuple[list[str], list[str]]:
    axes, policy = _axes(job), "mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32)"
    loop = "for unit in (*layers, model):"
    if len(axes) == 1:
        return [loop, f"    fully_shard(unit, {policy})"], []
    mesh = (
        f"mesh = init_device_mesh({job.device_type!r}, {tuple(axes.values())}, mesh_dim_names={tuple(axes)})"
    )
    return [mesh.replace("'", '"'), loop, f'    fully_shard(unit, mesh=mesh["dp"], {policy})'], ["mesh=mesh"]


def _axes(job: Job) -> dict[str, int]:
    return {axis: size for axis, size in job.mesh.items() if size > 1 or axis == "dp"}
