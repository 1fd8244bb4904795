"""Pickles name a class or a function by its module, so one that has moved must be found at its old name."""

import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType


def keep_stored_names(table: Mapping[str, object]) -> None:
    """Makes pickle find each object under the dotted name that a release stored for it.

    Call it in the package's `__init__.py`, which Python runs before it looks for the old module.
    """
    for stored, value in table.items():
        path, _, name = stored.rpartition(".")
        found = vars(_module_at(path)).setdefault(name, value)
        assert found is value, f"{stored} now means something else."


def _module_at(path: str) -> ModuleType:
    """The real module, or an empty one in place of one that is gone."""
    if path not in sys.modules:
        parent = _module_at(path.rpartition(".")[0])
        if not (hasattr(parent, "__path__") and importlib.util.find_spec(path)):
            sys.modules[path] = importlib.util.module_from_spec(ModuleSpec(path, None))
    return importlib.import_module(path)
