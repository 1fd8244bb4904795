"""Opening a Hugging Face model, so that whatever is wrong with its files ends in one line."""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradkit.tools.errors import CommandError, cause_of
from gradkit.tools.hugging_face.config import fields_quoted_in, local_config, read_config


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise CommandError("--model needs the `hf` extra. Run `pip install transformers`.") from None
    transformers.logging.set_verbosity(logging.CRITICAL)  # it also logs some errors it raises
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def opened_config(model: str, way_out: str = "Check the name or folder.") -> Iterator[Any]:
    """The configuration. What fails inside the block is put down to the model's files."""
    path = local_config(model)
    fields = read_config(path) if path else {}
    transformers = import_transformers()
    if path and fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise CommandError(
            f"{path}: transformers {transformers.__version__} has no model_type {fields['model_type']!r}, "
            "and a model's own code is never run. Correct it, or upgrade transformers."
        )
    try:
        with warnings.catch_warnings(), tempfile.TemporaryDirectory(prefix="gradkit-") as folder:
            warnings.simplefilter("ignore")
            Path(folder, "config.json").write_text(json.dumps(fields))  # transformers takes only plain UTF-8
            config = transformers.AutoConfig.from_pretrained(
                folder if path else model, trust_remote_code=False
            )
            config.name_or_path = model
            yield config
    except CommandError:
        raise
    except Exception as error:  # a bad value can raise anything, in any model's code
        cause = cause_of(error)
        if suspects := fields_quoted_in(cause, fields):
            way_out = f"Check {', '.join(suspects)} in {path}."
        elif path:
            way_out = "Correct the model's files, or pass another --model."
        raise CommandError(f"Cannot load {model!r} as a Hugging Face model: {cause}. {way_out}") from error
