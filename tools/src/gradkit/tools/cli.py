"""The `gradkit` command. Commands import torch only when they run, so help and bad flags are quick."""

import sys

import typer

from gradkit.tools.bench.command import app as bench
from gradkit.tools.doctor import doctor
from gradkit.tools.errors import CommandError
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
        app(prog_name="gradkit")
    except CommandError as error:
        print(f"gradkit: {error}", file=sys.stderr)
        sys.exit(1)
