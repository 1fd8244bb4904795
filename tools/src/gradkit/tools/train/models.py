"""The model to train, and the text as its tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.tools.errors import CommandError, cause_of
from gradkit.tools.hugging_face.opening import import_transformers, opened_config
from gradkit.tools.train.byte_gpt import ByteGPT
from gradkit.tools.train.corpus import check_length


def model_and_tokens(name: str | None, text: str, context: int) -> tuple[nn.Module, Tensor]:
    """The byte-level GPT in fp32, or the Hugging Face causal model `name`."""
    if name is None:
        tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        check_length(len(tokens), context)  # first, since the model has an embedding for each position
        return ByteGPT(context), tokens
    if Path(name).is_file():
        raise CommandError(f"{name} is a file. Pass the folder with the weights and tokenizer to --model.")
    with opened_config(name) as config:
        longest = getattr(config, "max_position_embeddings", None)
        if longest and context > longest:
            raise CommandError(f"{name} takes at most {longest} positions. Pass a smaller --context.")
        model = _pretrained(name, config)
        tokens = _tokens(name, config, text, len(model.get_input_embeddings().weight))
    return _Logits(model).train(), tokens


def _pretrained(name: str, config: Any) -> Any:
    transformers = import_transformers()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CommandError(f"{name} has the model_type {config.model_type}. Pass a causal language model.")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        generation_config=transformers.GenerationConfig(),  # or it would read config.json again
        dtype=torch.bfloat16,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,  # its own error does not name them
        output_loading_info=True,
    )
    is_decoder = getattr(model.config, "is_decoder", False)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        raise CommandError(f"{name} would see the tokens that it must predict. Pass a causal language model.")
    # transformers would give these random values.
    if unloaded := sorted({*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}):
        raise CommandError(
            f"The weights of {name} have no {unloaded[0]} of the shape that its config.json asks for. "
            "Put back the config.json that was saved with them."
        )
    return model


def _tokens(name: str, config: Any, text: str, vocabulary: int) -> Tensor:
    transformers, way_out = import_transformers(), "Save the model's own tokenizer in its folder."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    except Exception as error:  # the tokenizers library raises plain ones
        raise CommandError(f"Cannot use the tokenizer of {name}: {cause_of(error)}. {way_out}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # as transformers makes one up, if it finds no files
        raise CommandError(f"{name} has no tokenizer. {way_out}")
    if (tokens >= vocabulary).any():
        raise CommandError(
            f"The tokenizer of {name} gives the token {int(tokens.max())}, and vocab_size is {vocabulary}. "
            f"{way_out}"
        )
    return tokens


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False).logits
        return logits
