"""From a model's name to the parameters that one rank holds."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from gradkit.tools.errors import CommandError, cause_of
from gradkit.tools.hugging_face.opening import import_transformers, opened_config
from gradkit.tools.shapes import MODELS, TIED, layers_of


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    is_linear: bool = False  # a matrix inside a block, to which LoRA adds an adapter
    experts: int = 0  # how many its layer has, if it belongs to them
    is_trained: bool = True
    is_tied: bool = False  # used by the first layer and the last, as an embedding that is also the head

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


Layer = list[Parameter]


def model_layers(model: str) -> list[Layer]:
    if model not in MODELS:
        return _hugging_face_layers(model)
    layers = []
    for number, shapes in enumerate(layers_of(model)):
        is_block, layer = len(shapes) > 2, []
        for index, shape in enumerate(shapes):
            experts = shape[0] if len(shape) == 3 else 0
            layer.append(Parameter(f"{number}.{index}", shape, is_block and len(shape) == 2, experts))
        layers.append(layer)
    layers[0][0] = layers[0][0]._replace(is_tied=model in TIED)
    return layers


def backward_order(layer: Layer) -> list[Parameter]:
    """The last comes first. But Llama and its kin list a block's norms at its end, and begin with one."""
    order = layer[::-1]
    norms = list(takewhile(lambda p: len(p.shape) == 1, order))
    if len(norms) > 1 and len(layer[0].shape) > 1:
        order.append(order.pop(len(norms) - 1))
    return order


def with_frozen(layers: list[Layer], pattern: str | None, lora: int | None) -> list[Layer]:
    """LoRA freezes the whole model, and adds two matrices for each linear one that is not named as frozen."""
    expression = _compiled(pattern) if pattern else None
    named = {p.name for layer in layers for p in layer if expression and expression.search(p.name)}
    if pattern and not named:
        raise CommandError(f"--frozen matches no parameter. Their names are like {layers[-1][0].name!r}.")
    result = []
    for layer in layers:
        held = [p._replace(is_trained=not lora and p.name not in named) for p in layer]
        for p in layer:
            if lora and p.is_linear and p.name not in named:
                held += [
                    Parameter(f"{p.name}.lora", shape) for shape in ((lora, p.shape[1]), (p.shape[0], lora))
                ]
        result.append(held)
    if not any(p.is_trained for layer in result for p in layer):
        raise CommandError("Nothing is left to train. Change --frozen or --lora.")
    return result


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # as for [[:digit:]], which Python reads otherwise than grep does
            return re.compile(pattern)
    except Exception as error:  # re raises several kinds beside its own
        raise CommandError(
            f"--frozen is not a regular expression: {cause_of(error)}. "
            "Pass one like 'embed|lm_head', with .* for any text."
        ) from None


def local_layers(layers: list[Layer], mesh: Mapping[str, int], expert_ranks: int) -> list[Layer]:
    """The largest pipeline stage, with matrices cut by tensor parallelism and experts shared out."""
    counts = {p.experts for layer in layers for p in layer} - {0}
    if expert_ranks > 1 and not counts:
        raise CommandError("That model has no experts. Leave --expert-ranks out.")
    if mesh["dp"] % expert_ranks or any(count % expert_ranks for count in counts):
        raise CommandError(
            f"--expert-ranks must divide the {mesh['dp']} data-parallel ranks and the {max(counts)} experts."
        )
    if mesh["pp"] > len(layers):
        raise CommandError(
            f"The model has {len(layers)} layers, too few for {mesh['pp']} pipeline stages. Change --mesh."
        )

    def local(p: Parameter) -> Parameter:
        rows, *rest = p.shape or (1,)
        rows = -(-rows // expert_ranks) if p.experts else rows
        shape = (rows, -(-math.prod(rest) // mesh["tp"])) if rest else (rows,)
        if rest and math.prod(rest) % mesh["tp"]:  # then the rows are cut
            shape = (-(-rows * math.prod(rest) // mesh["tp"]),)
        experts, is_tied = p.experts if expert_ranks > 1 else 0, p.is_tied and mesh["pp"] == 1
        return p._replace(shape=shape, experts=experts, is_tied=is_tied)

    cuts = [len(layers) * stage // mesh["pp"] for stage in range(mesh["pp"] + 1)]
    stages = [[list(map(local, layer)) for layer in layers[start:stop]] for start, stop in pairwise(cuts)]
    return max(stages, key=lambda stage: sum(p.numel for layer in stage for p in layer))


def _hugging_face_layers(name: str) -> list[Layer]:
    import torch

    way_out = f"Check the name. Built in are: {', '.join(MODELS)}."
    with opened_config(name, way_out) as config, torch.device("meta"):
        model = _model_class(config).from_config(config, trust_remote_code=False)
    parameters, layers = dict(model.named_parameters()), dict[str, Layer]()
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for path, parameter in parameters.items():
        shape, numbered = tuple(parameter.shape), re.match(r".*?\.\d+\.", path)
        expert = re.match(r"(.*\.experts)\.(?:expert_)?(\d+)?", path)
        if expert and expert[2] is not None:  # a module each: the first stands for the stack of all
            if int(expert[2]):
                continue
            shape = len(model.get_submodule(expert[1])), *shape
        is_embedding = isinstance(model.get_submodule(path.rpartition(".")[0]), torch.nn.Embedding)
        is_linear = bool(numbered) and len(shape) == 2 and not (expert or is_embedding)
        layer = layers.setdefault(numbered[0] if numbered else path, [])
        experts, is_tied = shape[0] if expert else 0, uses[id(parameter)] > 1
        layer.append(Parameter(path, shape, is_linear, experts, is_tied=is_tied))
    return list(layers.values())


def _model_class(config: Any) -> Any:
    """As a causal model, an encoder-decoder one would lose its encoder."""
    transformers = import_transformers()
    if not getattr(config, "is_encoder_decoder", False):
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise CommandError(
                f"Cannot plan for the model_type {config.model_type}. Pass a causal or encoder-decoder model."
            )
        return transformers.AutoModelForCausalLM
    takes_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return transformers.AutoModelForSeq2SeqLM if takes_text else transformers.AutoModel
