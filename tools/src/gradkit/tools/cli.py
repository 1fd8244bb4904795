"""The `gradkit` command. Commands import torch only when they run, so help and bad flags are quick."""

import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import typer

from gradkit.tools.bench.command import app as bench
from gradkit.tools.doctor.command import doctor
from gradkit.tools.errors import CommandError, refusal_of
from gradkit.tools.plan.command import plan
from gradkit.tools.train.command import train

# Typer exports only this subclass, and newer releases no longer take it from click.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command()(plan)
app.command()(doctor)
app.add_typer(bench, name="bench")


@app.callback()
def _about() -> None:
    """Everything between loss.backward() and the updated weights in PyTorch training."""


def main() -> None:
    try:
        try:
            status = app(prog_name="gradkit", standalone_mode=False)
        finally:
            sys.stdout.flush()
    except UsageError as error:
        _fail_for_usage(error)
    except CommandError as error:
        _fail(error)
    except OSError as error:
        _fail(refusal_of(error))
    except RuntimeError:
        if (mark := _mark_of_refusal()) and mark.exists():  # this rank only lost the one that said why
            sys.exit(1)
        raise
    sys.exit(status or 0)


def _fail_for_usage(error: Any) -> NoReturn:
    if type(error).__name__ == "NoArgsIsHelpError":  # Typer does not export it either
        error.show()
        sys.exit(error.exit_code)
    cause, command = error.format_message(), error.ctx.command_path if error.ctx else "gradkit"
    stop = "" if cause.endswith((".", "?")) else "."
    _fail(CommandError(f"{cause}{stop} See `{command} --help`."), error.exit_code)


def _fail(error: CommandError, status: int = 1) -> NoReturn:
    if _is_first_to_refuse():
        print(f"gradkit: {error}", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # or Python would try again as it exits, and complain at length
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _is_first_to_refuse() -> bool:
    """The first rank to fail speaks for its node. Rank 0 may be ended before it meets the fault."""
    if mark := _mark_of_refusal():
        try:
            mark.touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True


def _mark_of_refusal() -> Path | None:
    """A file in the folder that torchrun makes for each attempt, where it names `RANK/error.json`."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    attempt = error_file.parent.parent
    return attempt / "gradkit-refused" if attempt.name.startswith("attempt_") else None
