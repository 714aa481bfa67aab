"""Ways to hold up a GPU, which work on a real one and on the simulated one."""

import functools
import threading

import cupy


def hold_stream():
    """Keep the current stream from going on, until the returned event is set."""
    release = threading.Event()
    cupy.cuda.get_current_stream().launch_host_func(lambda _: release.wait(), None)
    return release


@functools.cache
def compiled_kernel():
    source = 'extern "C" __global__ void nothing() {}'
    return cupy.cuda.compiler.compile_using_nvrtc(source)[0]


_modules = []  # Unloading one would be another CUDA call, at a moment that nobody chose.


def load_a_kernel():
    """Do what CuPy does at a script's first use of any operation."""
    _modules.append(module := cupy.cuda.function.Module())
    module.load(compiled_kernel())
    module.get_function("nothing")
