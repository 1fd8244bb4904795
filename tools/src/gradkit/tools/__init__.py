"""The `gradkit` command, and what takes a rule or a kernel of your own into its benchmarks."""

from gradkit.tools.bench.own.kernel import Kernel
from gradkit.tools.bench.under_pytest import speed_test

__all__ = ["Kernel", "speed_test"]
