"""Recording the driver's calls, and telling what each address in them stands for."""

import ctypes
import json
import sys
from collections import Counter
from pathlib import Path

import torch
import triton
from torch.overrides import TorchFunctionMode

import gradkit.kernels
from gradkit.kernels.internal import memory_of
from gradkit.kernels.triton import tables

SOURCES = {"gradkit": str(Path(gradkit.kernels.__file__).parent), "triton": str(Path(triton.__file__).parent)}


class Driver:
    def __init__(self, log):
        self._library, self._log = ctypes.CDLL("libcuda.so.1"), log
        self._temporaries = Temporaries()

    def calls(self, run):
        """All that `run()` asks of libcuda."""
        self._library.stand_in_log_to(bytes(self._log))
        run()
        self._library.stand_in_log_to(None)
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def launches(self, run):
        """Also counts the uploads. A table's words and a temporary's name stand in place of addresses."""
        before = len(self._temporaries.uploads)
        with self._temporaries as temporaries:
            calls = self.calls(run)
        meanings = dict(temporaries.names)
        for table in temporaries.uploads:
            words = [temporaries.names.get(word, word) for word in table.tolist()]
            meanings[table.data_ptr()] = words
            for at in range(1, len(words)):  # a kernel gets the table from after its exponents
                meanings[table.data_ptr() + 8 * at] = words, at
        launches = [call for call in calls if call["call"] == "cuLaunchKernelEx"]
        found = [
            {**each, "parameters": [meanings.get(p, p) for p in each["parameters"]]} for each in launches
        ]
        return found, len(temporaries.uploads) - before

    def cost(self, run):
        """Of a warm call."""
        frames = Counter()

        def count(frame, event, _):
            for name, folder in SOURCES.items():
                frames[name] += event == "call" and frame.f_code.co_filename.startswith(folder)

        def counted():
            sys.setprofile(count)
            run()
            sys.setprofile(None)

        run()
        before = tables._upload_once.cache_info().misses
        calls = Counter(call["call"] for call in self.calls(counted))
        return {
            "driver": calls,
            "uploads": tables._upload_once.cache_info().misses - before,
            "python": frames,
        }


class Temporaries(TorchFunctionMode):
    """Names new tensors, as "float64[2, 2]" or "float32(0.5)". It keeps them, so no address is used twice."""

    def __init__(self):
        super().__init__()
        self.names, self.uploads, self._kept = {}, [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [memory_of(each).untyped_storage().data_ptr() for each in args if torch.is_tensor(each)]
        if (
            not (torch.is_tensor(result) and result.is_cuda)
            or memory_of(result).untyped_storage().data_ptr() in given
        ):
            return result
        if function.__name__ == "to" and args[0].is_cpu:
            assert args[0].is_pinned() and kwargs == {"non_blocking": True}, "the host would wait"  # noqa: PT018
            self.uploads.append(result)
        else:
            holds = (
                list(result.shape) if "empty" in function.__name__ or result.dim() else f"({result.item()})"
            )
            self.names[result.data_ptr()] = f"{result.dtype}{holds}".removeprefix("torch.")
            self._kept.append(result)
        return result
