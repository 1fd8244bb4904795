"""Python imports this in every process on the stand-ins, ranks and other children too."""

import atexit
import ctypes
import os
import sys
import traceback

try:
    import torch

    from testing.cuda import kernels, sparse

    ctypes.CDLL("values.so").stand_in_give_values()
    kernels.give_values()
    sparse.give_values()
except Exception:  # Python would print it and go on, with kernels that compute nothing
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)

atexit.register(kernels.runtime.stand_in_drain, 5)

# These have no form for the CPU to take values from.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)
