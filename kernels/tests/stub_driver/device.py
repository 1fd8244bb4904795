"""Makes this whole process believe that its tensors lie on a GPU. There is no way back.

Only torch's side of CUDA is replaced: devices, streams and copies to the device. gradkit and Triton run as
they are, down to the calls into libcuda.
"""

import contextlib
import ctypes
import json
import os
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.nvidia.driver import CudaDriver

import gradkit.kernels

SOURCES = {"gradkit": str(Path(gradkit.kernels.__file__).parent), "triton": str(Path(triton.__file__).parent)}


class StubGpus:
    """Two of them. The first is current, and tensors lie on the second."""

    def __init__(self):
        folder = Path(os.environ["TRITON_LIBCUDA_PATH"])
        self._library, self._log = ctypes.CDLL(str(folder / "libcuda.so.1")), folder / "calls.jsonl"
        self.current, self.streams, self.uploads = 0, [0x7A00_0000_0A00, 0x7B00_0000_0B00], []
        self._temporaries = Temporaries()
        self.move_tensors_to(1)
        self._replace_torch()
        sys.setdlopenflags(os.RTLD_LAZY)  # the stub lacks what no launch of ours needs
        driver = CudaDriver()
        driver.get_current_device = lambda: self.current
        driver.get_current_stream = self.streams.__getitem__
        driver.get_device_capability = lambda device: (8, 0)
        triton.runtime.driver.set_active(driver)

    def move_tensors_to(self, index):
        torch.Tensor.device, torch.Tensor.is_cpu = torch.device("cuda", index), False

    def change_streams(self):
        self.streams[:] = [stream + 16 for stream in self.streams]

    def _replace_torch(self):
        def on_host(make):
            return lambda *args, device=None, pin_memory=False, **options: make(*args, **options)

        def to(tensor, *args, convert=torch.Tensor.to, **options):
            if not (args and isinstance(args[0], torch.device)):
                return convert(tensor, *args, **options)
            assert options == {"non_blocking": True}, "the host would wait for this copy"
            self.uploads.append(tensor)
            return tensor

        torch.empty, torch.empty_like, torch.Tensor.to = on_host(torch.empty), on_host(torch.empty_like), to
        torch.cuda.device = self._switched_to
        torch.cuda.current_device = lambda: self.current
        torch.cuda.current_stream = lambda: SimpleNamespace(cuda_stream=self.streams[self.current])
        torch.cuda.is_current_stream_capturing = lambda: False

    @contextlib.contextmanager
    def _switched_to(self, index):
        previous, self.current = self.current, index
        yield
        self.current = previous

    def driver_calls(self, run):
        """All that `run()` asks of libcuda."""
        self._library.stub_log_to(bytes(self._log))
        run()
        self._library.stub_log_to(None)
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def launches(self, run):
        """With a table's words in place of its address, and a description in place of a temporary's."""
        with self._temporaries as temporaries:
            calls = self.driver_calls(run)
        meanings = dict(temporaries.names)
        for table in self.uploads:
            meanings[table.data_ptr()] = [temporaries.names.get(word, word) for word in table.tolist()]
        launches = [call for call in calls if call["call"] == "cuLaunchKernelEx"]
        return [{**each, "parameters": [meanings.get(p, p) for p in each["parameters"]]} for each in launches]

    def cost(self, run):
        before, frames = len(self.uploads), Counter()

        def count(frame, event, _):
            for name, folder in SOURCES.items():
                frames[name] += event == "call" and frame.f_code.co_filename.startswith(folder)

        def counted():
            sys.setprofile(count)
            run()
            sys.setprofile(None)

        calls = Counter(call["call"] for call in self.driver_calls(counted))
        return {"driver": calls, "uploads": len(self.uploads) - before, "python": frames}


class Temporaries(TorchFunctionMode):
    """Names new tensors, as "float64[2, 2]" or "float32(0.5)". It keeps them, so no address is used twice."""

    def __init__(self):
        super().__init__()
        self.names, self._kept = {}, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [each.untyped_storage().data_ptr() for each in args if torch.is_tensor(each)]
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() not in given:
            holds = (
                list(result.shape) if "empty" in function.__name__ or result.dim() else f"({result.item()})"
            )
            self.names[result.data_ptr()] = f"{result.dtype}{holds}".removeprefix("torch.")
            self._kept.append(result)
        return result
