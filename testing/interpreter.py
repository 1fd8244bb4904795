"""Triton's interpreter spends most of its time patching `tl` again, for each function that a kernel calls."""

import functools
from contextlib import contextmanager
from unittest import mock


@contextmanager
def patching_once_a_launch():
    import triton.language as tl
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def modules_seen_by(function):
        return frozenset(id(each) for each in function.__globals__.values() if each is tl or each is tl.core)

    def patch_if_new(function):
        if (modules := modules_seen_by(function)) in patched:
            return None
        patched.add(modules)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()  # the last launch has undone its patches
        return launch(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_if_new),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
    ):
        yield
