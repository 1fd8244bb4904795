"""Hiding an attribute from gradkit alone, since torch's own code would follow a renaming."""

import inspect
import sys

_ABSENT = object()


def hide(owner, name):
    """Of a module, of a class and its instances, or of any other one object."""
    if isinstance(owner, type):
        setattr(owner, name, _Hidden(name, inspect.getattr_static(owner, name, _ABSENT)))
        return
    getattr(owner, name)  # it must be there to begin with
    kind = type(owner)

    def __getattribute__(self, wanted):
        _refuse_gradkit(name, wanted)
        return kind.__getattribute__(self, wanted)

    def __getattr__(self, wanted):
        _refuse_gradkit(name, wanted)
        return kind.__getattr__(self, wanted)

    members = {"__getattribute__": __getattribute__}
    if hasattr(kind, "__getattr__"):
        members["__getattr__"] = __getattr__
    owner.__class__ = type(kind.__name__, (kind,), members)


def _refuse_gradkit(name, wanted):
    if wanted == name and sys._getframe(2).f_globals.get("__name__", "").startswith("gradkit."):
        raise AttributeError(name)


class _Hidden:
    def __init__(self, name, original):
        self._name, self._original = name, original

    def __get__(self, instance, kind):
        _refuse_gradkit(self._name, self._name)
        original = self._original
        if not hasattr(original, "__set__") and self._name in getattr(instance, "__dict__", ()):
            return vars(instance)[self._name]
        if original is _ABSENT:
            raise AttributeError(self._name)
        return original.__get__(instance, kind) if hasattr(original, "__get__") else original

    def __set__(self, instance, value):
        if hasattr(self._original, "__set__"):
            self._original.__set__(instance, value)
        else:
            vars(instance)[self._name] = value
