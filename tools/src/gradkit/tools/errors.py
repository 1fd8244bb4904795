"""Kept free of torch, so that a bad argument is reported at once."""

_LONGEST_CAUSE = 300


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line, with no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: object) -> str:
    """With line breaks and a terminal's control codes spelled out, since a name can hold any of them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


def cause_of(error: BaseException) -> str:
    """The first paragraph of another library's error, to be quoted inside a sentence."""
    words = " ".join(str(error).strip().partition("\n\n")[0].split()).rstrip(".!")
    if isinstance(error, KeyError) or not words:  # then the words alone say too little
        words = f"{type(error).__name__} {words}".strip()
    return words if len(words) <= _LONGEST_CAUSE else f"{words[:_LONGEST_CAUSE]}..."


def refusal_of(error: OSError) -> CommandError:
    """For what the system refuses anywhere, such as output to a full disk."""
    where = f"use {error.filename}" if error.filename else "go on"
    return CommandError(f"Cannot {where}: {error.strerror or error}. Check the paths, and where output goes.")
