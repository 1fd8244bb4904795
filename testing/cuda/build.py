"""Installs a CUDA build of torch without NVIDIA's libraries, and compiles the stand-ins for those."""

import hashlib
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

NATIVE = Path(__file__).with_name("native")
HEADERS = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"]

# By library: its own sources. It gets every other function that torch or Triton names as a stub.
SOURCES = {
    "cudart": ["streams.cpp", "memory.cpp", "device.cpp"],
    "cuda": ["driver.cpp"],
    "nccl": ["nccl.cpp"],
    "cublas": ["blas.cpp"],
    "cublasLt": ["blas.cpp"],
}
# A function's library, where the function's version does not name it.
PREFIXES = {
    "nccl": "nccl",
    "cuFile": "cufile",
    "cusparseLt": "cusparseLt",
    "cu[A-Z]": "cuda",
    "curand": "curand",
    ".*@NVSHMEM": "nvshmem_host",
}
# These stubs succeed. Any other ends the process with its name, since its caller expects something of it.
HARMLESS = re.compile(
    r"cublas.*|cupti.*|cudnnGetVersion|__cuda(Register|Unregister|InitModule).*|cuInit|cuLogs.*|cuModuleUnload|cuFuncSet.*"
    r"|cuda(FuncSetAttribute|StreamDestroy|Graph(Exec)?Destroy|.*UserObject.*)"
    r"|ncclComm(Destroy|Finalize|Register|Deregister)"
)


def set_up(folder: Path, version: str) -> None:
    """Does only what an earlier call has not."""
    if not (folder / "installed").exists():
        print(f"Installing torch {version} in {folder}", flush=True)
        _install(folder / "site", f"torch=={version}")
        if not (folder / "site/torch/lib/libtorch_cuda.so").exists():
            sys.exit(f"pip found a CPU build of torch {version}. Name another version, or use PyPI alone.")
        _install(folder / "site", _requirement(folder, "triton"))
        _install(folder / "headers", *HEADERS)
        (folder / "installed").touch()
    sources = b"".join(path.read_bytes() for path in [*sorted(NATIVE.iterdir()), Path(__file__)])
    stamp = folder / "lib" / hashlib.sha256(sources).hexdigest()
    if not stamp.exists():
        print("Compiling the stand-ins", flush=True)
        stamp.parent.mkdir(exist_ok=True)
        for old in stamp.parent.iterdir():
            old.unlink()
        _build(folder)
        stamp.touch()


def _install(target: Path, *requirements: str) -> None:
    options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", str(target)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements], check=True)


def _requirement(folder: Path, name: str) -> str:
    (torch,) = metadata.distributions(name="torch", path=[str(folder / "site")])
    return next(line.partition(";")[0] for line in torch.requires or () if line.startswith(name))


def _build(folder: Path) -> None:
    site, lib = folder / "site", folder / "lib"
    binaries = sorted((site / "torch/lib").glob("*.so"))
    needed = re.findall(r"NEEDED.*\[(lib((?:cu|nccl|nv)[^.]*)\S+)\]", _run("readelf", "-d", *binaries))
    files = {name: file for file, name in needed}
    functions, versions = defaultdict[str, set[str]](set), {}
    for symbol in re.findall(r" U (\S+)", _run("nm", "-D", *binaries)):
        function, _, version = symbol.partition("@")
        by_prefix = (name for prefix, name in PREFIXES.items() if re.match(prefix, symbol))
        if name := next((name for name, file in files.items() if file == version), next(by_prefix, None)):
            functions[name].add(function)
            versions[name] = version
    tritons_header = (site / "triton/backends/nvidia/include/cuda.h").read_text()
    functions["cuda"].update(re.findall(r"\bcu[A-Z]\w+", tritons_header))

    major, minor, patch = map(int, _requirement(folder, "nvidia-nccl").rpartition("=")[2].split("."))
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-w", "-fPIC", "-shared"]
    compiler += [f"-I{path}" for path in (*folder.glob("headers/nvidia/*/include"), site / "torch/include")]
    compiler += [f"-DNCCL_VERSION={major * 10000 + minor * 100 + patch}"]
    runtime = [f"-L{lib}", f"-l:{files['cudart']}"]

    def library(name: str) -> None:
        stubs, script = lib / f"{name}.cpp", lib / f"{name}.map"
        stubs.write_text("\n".join(["#include <cstdio>\n#include <cstdlib>", *map(_stub, functions[name])]))
        script.write_text(f"{versions.get(name, '')} {{ global: *; }};")
        sources = [stubs, *(NATIVE / source for source in SOURCES.get(name, ()))]
        linking = [f"-Wl,--version-script={script},-soname,{files[name]}", *runtime * (name != "cudart")]
        _run(*compiler, *sources, *linking, "-o", lib / files[name])

    library("cudart")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        torch = [f"-L{site / 'torch/lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
        values = pool.submit(
            _run, *compiler, NATIVE / "values.cpp", *runtime, *torch, "-o", lib / "values.so"
        )
        list(pool.map(library, files.keys() - {"cudart"}))
        values.result()


def _stub(function: str) -> str:
    """It is weak, so that a function of that name in native/ takes its place."""
    complaint = f'fputs("CUDA stand-in: {function} is not implemented\\n", stderr); abort();'
    body = "return 0;" if HARMLESS.fullmatch(function) else complaint
    return f'extern "C" __attribute__((weak)) int {function}() {{ {body} }}'


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
