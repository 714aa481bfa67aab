"""Puts CuPy on the simulated GPUs when a process imports it.

Most of NVIDIA's libraries are found by name, so LD_LIBRARY_PATH replaces them. The CUDA runtime is
linked into one of CuPy's extension modules instead. Once that module is in memory, each of the
runtime's functions is overwritten with a jump to the function of the same name in runtime.c.
"""

import os
import sys
from importlib.machinery import PathFinder

RUNTIME_MODULE = "cupy_backends.cuda.api.runtime"


class Redirector:
    """An import hook that finds nothing itself, and leaves the import to the usual finder."""

    def find_spec(self, name, path, target=None):
        if name == RUNTIME_MODULE:
            redirect(PathFinder.find_spec(name, path).origin)


def redirect(module_file):
    import ctypes
    import json
    import mmap

    def address_of(function):
        return ctypes.cast(function, ctypes.c_void_p).value

    folder = os.environ["SIMULATED_GPU_LIBRARIES"]
    simulated = ctypes.CDLL(f"{folder}/libcuda.so.1")
    # CuPy prefers the libraries of NVIDIA's wheels, unless others are loaded already.
    for name in "libnccl.so.2", "libcublas.so.13", "libcublasLt.so.13":
        ctypes.CDLL(f"{folder}/{name}")

    with open(f"{folder}/offsets.json") as file:
        offsets = json.load(file)  # from the module's one exported function
    anchor = address_of(ctypes.CDLL(module_file).PyInit_runtime)
    mprotect = ctypes.CDLL(None).mprotect
    writable = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    for name, offset in offsets.items():
        start = anchor + offset
        mprotect(ctypes.c_void_p(start - start % mmap.PAGESIZE), 2 * mmap.PAGESIZE, writable)
        # In x86-64 this is `jmp [rip]`, followed by the address that it reads.
        jump = b"\xff\x25\0\0\0\0" + address_of(simulated[name]).to_bytes(8, "little")
        ctypes.memmove(start, jump, len(jump))


sys.meta_path.insert(0, Redirector())
