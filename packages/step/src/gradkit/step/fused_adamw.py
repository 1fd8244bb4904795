"""Where pickles of a whole `FusedAdamW` from the first release look for its class."""

from gradkit.step.rules.adamw import FusedAdamW as FusedAdamW
