"""Builds the C extensions, and carries on without any that cannot be built."""

import contextlib
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

WARNING = """
oarlock: a C kernel could not be compiled ({error}).
Everything works without it, but collectives go over TCP and optimizers use NumPy, which is slower.
To get it, install a C compiler and Python's headers (Debian: gcc python3-dev), then
reinstall with: pip install --force-reinstall --no-deps --no-cache-dir <oarlock's source>
"""


class BuildIfPossible(build_ext):
    """Turns a failure to compile into a warning that says what is lost."""

    def build_extension(self, ext: Extension) -> None:
        try:
            super().build_extension(ext)
        except (BaseError, CCompilerError) as error:
            message = WARNING.format(error=error)
            print(message, file=sys.stderr)
            # pip hides the output of a build that succeeds, so the terminal is told directly.
            with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
                terminal.write(message)


NATIVE = "oarlock/kernels/backends/native"
# Fused multiply-adds would make results depend on the instruction set.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden"]
setup(
    cmdclass={"build_ext": BuildIfPossible},
    ext_modules=[
        Extension(
            "oarlock.kernels.backends._native",
            sources=sorted(glob(f"{NATIVE}/*.c")),
            depends=sorted(glob(f"{NATIVE}/*.h")),
            extra_compile_args=FLAGS,
            optional=True,
        ),
        Extension(
            "oarlock.kernels.backends.nccl._repeater",
            sources=["oarlock/kernels/backends/nccl/repeater.c"],
            extra_compile_args=FLAGS,
            optional=True,
        ),
        Extension(
            "oarlock.kernels.fused._steps",
            sources=["oarlock/kernels/fused/steps.c"],
            depends=["oarlock/kernels/fused/formulas.h"],
            extra_compile_args=[*FLAGS, "-fno-math-errno"],
            optional=True,
        ),
        Extension(
            "oarlock.launcher.preload._exit",
            sources=["oarlock/launcher/preload/exit.c"],
            extra_compile_args=FLAGS,
            optional=True,
        ),
    ],
)
