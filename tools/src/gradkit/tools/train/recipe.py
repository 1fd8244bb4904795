"""What decides the loss curve of a given model. The other flags only change its rounding."""

import hashlib
from typing import Any

import torch.distributed as dist

from gradkit.tools.errors import CommandError
from gradkit.tools.train.options import Options

Recipe = dict[str, Any]  # by flag


def agreed_recipe(options: Options, text: str) -> Recipe:
    """The same on every rank, so that a checkpoint that holds it loads on any number of them."""
    recipe: Recipe = {
        "--text": hashlib.sha256(text.encode()).hexdigest(),
        "--seed": options.seed,
        "--lr": options.learning_rate,
        "--batch": options.batch,
        "--context": options.context,
    }
    of_ranks = [recipe] * dist.get_world_size()
    dist.all_gather_object(of_ranks, recipe)
    for rank, theirs in enumerate(of_ranks):
        if flags := changed_flags(of_ranks[0], theirs):
            raise CommandError(
                f"Ranks 0 and {rank} differ in {', '.join(flags)}. Give every node the same flags, and a "
                "copy of one file as --text."
            )
    return recipe


def changed_flags(before: Recipe, now: Recipe) -> list[str]:
    return [flag for flag, value in before.items() if now.get(flag) != value]


def as_typed(recipe: Recipe, flags: list[str]) -> str:
    """Of the text, only a digest is kept."""
    return ", ".join("another --text" if flag == "--text" else f"{flag} {recipe[flag]}" for flag in flags)
