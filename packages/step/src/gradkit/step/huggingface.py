"""The Hugging Face `Trainer`, on gradient buffers and the composed step."""

_INSTALL = "Install the extra `hf`: pip install 'gradkit[hf]', or 'gradkit-step[hf]' for the package alone."

try:
    import accelerate  # noqa: F401
    from transformers import Trainer
except ImportError as error:
    raise ImportError(f"gradkit.step.huggingface needs transformers and accelerate. {_INSTALL}") from error

from gradkit.step.integrations.huggingface import OVERRIDES, ComposedTrainer  # noqa: E402

__all__ = ["ComposedTrainer"]

# A private method that the Trainer no longer has would go uncalled, and silently not clip or save.
if _missing := [name for name in OVERRIDES if not hasattr(Trainer, name)]:
    raise ImportError(f"The Trainer of this transformers has no {_missing}. Use version 5.27. {_INSTALL}")
