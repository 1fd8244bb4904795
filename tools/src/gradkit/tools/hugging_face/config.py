"""Reading a Hugging Face `config.json`, and naming the field that is wrong in it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradkit.tools.errors import CommandError
from gradkit.tools.limits import MOST

Fields = dict[str, Any]

_MOST_BYTES = 16 << 20  # so that a file of weights is not read whole
_MOST_LAYERS = 10_000  # each is built, one by one

# transformers builds a model of no layers, or of no width, without a word.
_LAYERS = re.compile(r"n_layers?|num_(hidden_|decoder_)?layers|(en|de)coder_layers")
_OTHER_SIZES = re.compile(
    r"(vocab|hidden|intermediate)_size|n_(embd|inner|heads?|positions)|d_(model|ff|kv)|head_dim"
    r"|((en|de)coder_)?ffn_dim|(num|encoder|decoder)_(attention_|key_value_)?heads"
)
_WIDTH_OF_A_HEAD = re.compile(r"head_(dim|size)|kv_channels")


def local_config(model: str) -> Path | None:
    """The file that `--model` stands for, or None for a name on the Hub."""
    path = Path(model)
    if not model or not path.exists():
        if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) and path.suffix != ".json":
            return None
        raise CommandError(f"There is no file or folder {model!r}. Pass one, or a model's name, to --model.")
    if not path.is_dir():
        return path
    if not (path / "config.json").exists():
        raise CommandError(f"{path} has no config.json. Pass the folder that has the model's to --model.")
    return path / "config.json"


def read_config(path: Path) -> Fields:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES)
    if not content.strip():
        raise CommandError(f"{path} is empty. Copy or download the model's config.json again.")
    try:
        fields = json.loads(content)  # from bytes, it takes UTF-8, UTF-16 and UTF-32, with or without a mark
    except UnicodeDecodeError:
        raise CommandError(f"{path} is not UTF-8 text. Pass a model's config.json, saved as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not JSON: {error}. Correct it there.") from None
    if not isinstance(fields, dict):
        raise CommandError(f"{path} holds no JSON object. Pass a config.json, which begins with {{.")
    if not isinstance(fields.get("model_type"), str):
        raise CommandError(f'{path} names no model_type. Add one, as in "model_type": "llama".')
    _check_sizes(path, fields)
    _check_heads(path, fields)
    return fields


def fields_quoted_in(message: str, fields: Fields) -> list[str]:
    """transformers' errors often give a value, but under another name than the file's, or under none."""
    if named := [name for name in fields if f"'{name}'" in message]:
        return named
    words = set(re.findall(r"-?\w+(?:[.-]\w+)*", message))
    return [name for name, value in _flat(fields) if type(value) in (int, float, str) and str(value) in words]


def _check_sizes(path: Path, fields: Fields) -> None:
    for name, value in _flat(fields):
        key = name.rpartition(".")[2]
        if not (_LAYERS.fullmatch(key) or _OTHER_SIZES.fullmatch(key)):
            continue
        if value is None or isinstance(value, list):  # some models take null, or one a layer
            continue
        most = _MOST_LAYERS if _LAYERS.fullmatch(key) else MOST
        if type(value) is not int or not 0 < value <= most:
            raise CommandError(
                f"{path}: {name} is {json.dumps(value)}. "
                f"Write a whole number from 1 to {most:,}, with no point or quotes."
            )


def _check_heads(path: Path, fields: Fields) -> None:
    """Many of transformers' models round these quotients down, and so become another model."""
    quotients = [("num_attention_heads", "num_key_value_heads")]
    if not any(_WIDTH_OF_A_HEAD.search(name) and value for name, value in fields.items()):
        quotients.append(("hidden_size", "num_attention_heads"))
    for whole, parts in quotients:
        are_given = type(fields.get(whole)) is int and type(fields.get(parts)) is int
        if are_given and fields[whole] % fields[parts]:
            raise CommandError(
                f"{path}: {parts} is {fields[parts]}, which does not divide the {fields[whole]} of {whole}. "
                "Change one of them."
            )


def _flat(fields: Fields, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
