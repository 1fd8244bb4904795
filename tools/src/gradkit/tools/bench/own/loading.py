"""Finding what a user names as `module:Name` or `path/to/file.py:Name`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gradkit.tools.errors import CommandError, cause_of


def load(target: str, kind: str) -> Any:
    """A module is also looked for in the current folder."""
    place, _, name = target.rpartition(":")
    way_out = "Pass module:Name or path/to/file.py:Name."
    if not place or not name:
        raise CommandError(f"Cannot load the {kind} {target!r}. {way_out}")
    sys.path.insert(0, os.getcwd())
    try:
        module = _module_at(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        return getattr(module, name)
    except (Exception, SystemExit) as error:  # the user's own code runs here
        cause = "it exits when it is imported" if isinstance(error, SystemExit) else cause_of(error)
        raise CommandError(f"Cannot load the {kind} {target!r}: {cause}. {way_out}") from None


def _module_at(path: Path) -> ModuleType:
    """As a script can, the file can import its neighbours."""
    path = path.resolve(strict=True)
    sys.path.insert(0, str(path.parent))
    # Numba's disk cache finds a module by its name, so it keeps the usual one unless that is taken.
    name = f"{path.stem}_of_user" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
