"""Kept free of torch, so that a bad argument is reported at once."""


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line, with no traceback."""
