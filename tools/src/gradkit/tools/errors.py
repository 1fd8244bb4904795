"""Kept free of torch, so that a bad argument is reported at once."""


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line, with no traceback."""


def refusal_of(error: OSError) -> CommandError:
    """For what the system refuses anywhere, such as output to a full disk."""
    where = f"use {error.filename}" if error.filename else "go on"
    return CommandError(f"Cannot {where}: {error.strerror or error}. Check the paths, and where output goes.")
