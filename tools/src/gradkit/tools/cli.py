"""The `gradkit` command. Commands import torch only when they run, so help and bad flags are quick."""

import os
import sys

import typer

from gradkit.tools.bench.command import app as bench
from gradkit.tools.doctor import doctor
from gradkit.tools.errors import CommandError, refusal_of
from gradkit.tools.plan.command import plan
from gradkit.tools.train.command import train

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
            app(prog_name="gradkit")
        finally:
            sys.stdout.flush()
    except CommandError as error:
        _fail(str(error))
    except OSError as error:
        _fail(str(refusal_of(error)))


def _fail(message: str) -> None:
    print(f"gradkit: {message}", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # or Python would try again as it exits, and complain at length
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(1)
