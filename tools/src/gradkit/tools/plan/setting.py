"""From a model's name and a mesh to what one rank holds."""

import math
import re
from itertools import pairwise

from gradkit.tools.errors import CommandError
from gradkit.tools.shapes import MODELS, Layer, layers_of

AXES = ("dp", "tp", "pp")
MAX_RANKS = 2**17


def parse_mesh(text: str) -> dict[str, int]:
    """Sizes by axis, from the slowest in rank order to the fastest."""
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([1-9]\d{0,17})\s*", item) for item in text.split(",")]
    mesh = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(mesh) < len(pairs) or not mesh.keys() <= set(AXES):
        raise CommandError(
            f"Cannot read the mesh {text!r}. Pass one like pp=2,dp=64,tp=8, each axis at most once."
        )
    if math.prod(mesh.values()) > MAX_RANKS:
        raise CommandError(
            f"The mesh has {math.prod(mesh.values()):,} ranks, and the limit is {MAX_RANKS:,}."
        )
    return {**{axis: 1 for axis in AXES if axis not in mesh}, **mesh}


def data_parallel_per_node(mesh: dict[str, int], ranks_per_node: int) -> int:
    """How many ranks of one data-parallel group share a node."""
    stride = math.prod(list(mesh.values())[list(mesh).index("dp") + 1 :])
    per_node = min(mesh["dp"], max(1, ranks_per_node // stride))
    spans = (stride, stride * mesh["dp"])
    if math.prod(mesh.values()) > ranks_per_node and any(
        max(n, ranks_per_node) % min(n, ranks_per_node) for n in spans
    ):
        raise CommandError(f"That mesh lies unevenly on nodes of {ranks_per_node} ranks. Change one of them.")
    return per_node


def local_numels(model: str, mesh: dict[str, int]) -> list[int]:
    """The parameters of the largest pipeline stage, with matrices cut by tensor parallelism."""
    layers = layers_of(model) if model in MODELS else _hugging_face_layers(model)
    if mesh["pp"] > len(layers):
        raise CommandError(f"{model} has {len(layers)} layers, too few for {mesh['pp']} pipeline stages.")
    cuts = [len(layers) * stage // mesh["pp"] for stage in range(mesh["pp"] + 1)]
    stages = [
        [
            -(-math.prod(shape) // (mesh["tp"] if len(shape) > 1 else 1))
            for layer in layers[start:stop]
            for shape in layer
        ]
        for start, stop in pairwise(cuts)
    ]
    return max(stages, key=sum)


def _hugging_face_layers(name: str) -> list[Layer]:
    import torch

    from gradkit.tools.train.models import cannot_load, import_transformers

    transformers = import_transformers()
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(name)
            )
    except (OSError, ValueError) as error:
        raise CommandError(f"{cannot_load(name, error)} Built in are: {', '.join(MODELS)}.") from error
    layers: dict[str, Layer] = {}
    for path, parameter in model.named_parameters():
        numbered = re.match(r".*?\.\d+\.", path)
        layers.setdefault(numbered[0] if numbered else path, []).append(tuple(parameter.shape))
    return list(layers.values())
