"""The errors that kernels raise, and the base of all others. `gradkit.core` exports them all."""


class GradkitError(Exception):
    """Base of the library's own errors."""


class ArgumentError(GradkitError, ValueError):
    """An argument cannot work. Nothing was changed."""


class DtypeError(ArgumentError, TypeError):
    """A tensor is of a type that the call cannot take. Nothing was changed."""


class StateError(GradkitError, RuntimeError):
    """The call is out of order, or something changed since set-up."""
