"""A Lightning strategy that trains on gradient buffers and the composed step."""

try:
    import lightning.pytorch  # noqa: F401
except ImportError as error:
    raise ImportError(
        "gradkit.step.lightning needs Lightning. Install the extra `lightning`: pip install "
        "'gradkit[lightning]', or 'gradkit-step[lightning]' for the package alone."
    ) from error

from gradkit.step.integrations.lightning import ComposedStrategy

__all__ = ["ComposedStrategy"]
