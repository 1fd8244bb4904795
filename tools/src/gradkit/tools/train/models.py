"""The model to train, and the text as its tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from gradkit.tools.errors import CommandError
from gradkit.tools.train.byte_gpt import ByteGPT
from gradkit.tools.train.corpus import check_length


def model_and_tokens(name: str | None, text: str, context: int) -> tuple[nn.Module, Tensor]:
    """The byte-level GPT in fp32, or the Hugging Face causal model `name`."""
    if name is None:
        tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        check_length(len(tokens), context)  # first, since the model has an embedding for each position
        return ByteGPT(context), tokens
    transformers = import_transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from error
    if context > (longest := getattr(model.config, "max_position_embeddings", context)):
        raise CommandError(f"{name} takes at most {longest} positions. Pass a smaller --context.")
    return _Logits(model).train(), torch.tensor(tokenizer(text, verbose=False)["input_ids"])


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise CommandError("--model needs the `hf` extra. Run `pip install transformers`.") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def cannot_load(name: str, error: Exception) -> CommandError:
    reason = str(error).strip().partition("\n")[0]
    return CommandError(
        f"Cannot load {name!r} as a Hugging Face language model. Check the name or folder. ({reason})"
    )


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False).logits
        return logits
