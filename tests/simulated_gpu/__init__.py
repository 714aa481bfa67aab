"""Four simulated GPUs, on which the real CuPy wheel runs. docs/gpu.md says what that shows.

CuPy, its NCCL binding and NVRTC are NVIDIA's and CuPy's own. The libraries under them are replaced:

    native/device.c    streams, memory and each context's lock
    native/runtime.c   the CUDA runtime, to which startup/sitecustomize.py redirects CuPy
    native/driver.c    the driver, which runs each kernel after ptx.py has turned it into C
    native/nccl.c      NCCL, over the sockets of native/network.c
    native/cublas.c    matrix products
    native/nvml.c      the list of devices, for the launcher

To run any command on them: python tests/simulated_gpu COMMAND...
"""

import ctypes
import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
NATIVE = HERE / "native"
BUILDS = HERE.parent.parent / "build" / "simulated-gpu"

# The redirection of CuPy's runtime is written in this processor's instructions.
IS_SUPPORTED = platform.machine() == "x86_64"
# These only look up text, and work without a driver.
KEPT_FROM_THE_REAL_RUNTIME = {"cudaGetErrorName", "cudaGetErrorString"}


def environment(cupy_folder=None):
    """Return the variables that put a process on the simulated GPUs, and build them if need be.

    `cupy_folder` is where pip has put another CuPy than this Python's own.
    """
    site = cupy_folder or _installed("cupy-cuda13x")
    bindings = Path(site, "cupy_backends", "cuda")
    folder = BUILDS / _fingerprint(bindings)
    if not folder.exists():
        _build(folder, bindings)
    paths = [HERE / "startup", HERE.parent, cupy_folder]
    return {
        "LD_LIBRARY_PATH": f"{folder}:{_toolkit() / 'lib'}",  # The second has NVRTC.
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "SIMULATED_GPU_LIBRARIES": str(folder),
        "SIMULATED_GPU_KERNELS": str(folder / "kernels"),
        "SIMULATED_GPU_PYTHON": sys.executable,
        "SIMULATED_GPU_TRANSLATOR": str(HERE / "ptx.py"),
        "CUDA_PATH": str(_toolkit()),
        "CUPY_CACHE_DIR": str(BUILDS / "ptx"),
        "CUPY_COMPILE_WITH_PTX": "1",
        "CUPY_ACCELERATORS": "",  # CUB's kernels come as machine code for real GPUs.
    }


class Counts(ctypes.Structure):
    """What one thread has asked of the simulated GPUs. native/device.h explains the fields."""

    _fields_ = [(name, ctypes.c_long) for name in ("launches", "uploads", "waits")]


def count(work):
    """Call `work` in a process that runs on the simulated GPUs, and return its counts by name."""
    function = ctypes.CDLL("libcuda.so.1").simulated_counts
    function.restype = ctypes.POINTER(Counts)
    counts = function().contents
    before = Counts.from_buffer_copy(counts)
    work()
    return {name: getattr(counts, name) - getattr(before, name) for name, _ in Counts._fields_}


def compile_library(target, *arguments):
    flags = "-shared", "-fPIC", "-O2", "-Wall", "-D_GNU_SOURCE", f"-Wl,-soname,{target.name}"
    subprocess.run(["cc", *flags, "-o", target, *arguments], check=True)


def _installed(name):
    return Path(importlib.metadata.distribution(name).locate_file(""))


def _toolkit():
    return _installed("nvidia-cuda-runtime") / "nvidia" / "cu13"


def _fingerprint(bindings):
    """A build, with its translated kernels, serves until a source or CuPy changes."""
    (runtime,) = bindings.glob("api/runtime.*.so")
    digest = hashlib.sha256(f"{runtime} {runtime.stat().st_mtime}".encode())
    for source in sorted([*HERE.glob("*.py"), *NATIVE.iterdir()]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _symbols(library, *flags):
    """Return the address of each symbol that `nm` lists, or None where it has none."""
    listing = subprocess.check_output(["nm", "--portability", *flags, library], text=True)
    symbols = {}
    for name, _, *numbers in map(str.split, listing.splitlines()):
        symbols[name.partition("@")[0]] = int(numbers[0], 16) if numbers else None
    return symbols


def _with_prefix(symbols, prefix):
    return [name for name in symbols if name.startswith(prefix) and name.isidentifier()]


def _build(folder, bindings):
    BUILDS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
        staged = Path(scratch, "build")
        (staged / "kernels").mkdir(parents=True)
        _build_libraries(staged, bindings)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.exists():  # If it does, a test that ran beside this one has built it.
                raise


def _build_libraries(folder, bindings):
    (runtime,) = bindings.glob("api/runtime.*.so")
    addresses = _symbols(runtime, "--defined-only")
    redirected = set(_with_prefix(addresses, "cuda")) - KEPT_FROM_THE_REAL_RUNTIME
    offsets = {name: addresses[name] - addresses["PyInit_runtime"] for name in redirected}
    (folder / "offsets.json").write_text(json.dumps(offsets))

    driver = folder / "libcuda.so.1"
    sources = [NATIVE / name for name in ("device.c", "runtime.c", "driver.c")]
    include = f"-I{_toolkit() / 'include'}"
    # Other packages bring real runtimes, whose functions must not stand in for these.
    own_symbols_first = "-Wl,-Bsymbolic"
    compile_library(driver, include, own_symbols_first, *sources, _stubs(driver, redirected))

    for name, file, sources in [
        ("nccl", "libnccl.so.2", ["nccl.c", "network.c"]),
        ("cublas", "libcublas.so.13", ["cublas.c"]),
    ]:
        (binding,) = bindings.glob(f"libs/{name}.*.so")
        needed = _with_prefix(_symbols(binding, "--dynamic", "--undefined-only"), name)
        paths = [*(NATIVE / source for source in sources), _stubs(folder / file, needed)]
        versioned = "-Wl,--default-symver"  # CuPy asks for cuBLAS's symbols by version.
        compile_library(folder / file, include, versioned, *paths, driver, "-lm")
    compile_library(folder / "libcublasLt.so.13", "-xc", os.devnull)  # CuPy only loads it.
    compile_library(folder / "libnvidia-ml.so.1", NATIVE / "nvml.c")


def _stubs(library, names):
    """Write a C file that refuses each call by name. The linker prefers any real definition."""
    lines = [f'#include "{NATIVE / "device.h"}"']
    for name in sorted(names):
        lines.append(f'__attribute__((weak)) void {name}(void) {{ refuse("it lacks {name}"); }}')
    path = library.with_name(f"{library.name}.stubs.c")
    path.write_text("\n".join(lines))
    return path
