"""Stand-ins for NVIDIA's libraries, on which PyPI's CUDA build of torch runs without a GPU.

Device memory is host memory, and each stream is a thread. Kernels are launched but do nothing. Behind each
one, its stream gets work that computes the same on the CPU, from the same bytes.
docs/internals/hardware.md says what that shows.

    __main__.py   sets a folder up, and runs a command in it
    build.py      installs torch and Triton there, and compiles native/
    native/       the runtime, the driver, NCCL, and the values of torch's operations
    kernels.py    the values of gradkit's Triton kernels
    startup/      joins these in every Python process
"""
