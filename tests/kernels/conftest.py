"""Fixtures that run a script on both CPU backends, and a program under a real MPI."""

import sys
import textwrap

import pytest


@pytest.fixture
def on_both(sandbox):
    """Run a script with `group` on `shm` and then on `tcp`, and return the lines of each rank.

    The two runs must print the same. They share one job, which costs half as much as two. So the
    script must leave its ranks alive, and use no gates. It starts at `FIRST_LINE + 2`.
    """

    def run(source, n=2):
        start = "import numpy as np, oarlock\nfor group in map(oarlock.init, ['shm', 'tcp']):\n"
        body = textwrap.indent(textwrap.dedent(source).strip("\n"), "    ")
        job = sandbox.run(f"{start}{body}\n    print('on', group.backend)", n=n)
        by_rank = []
        for rank in range(n):
            lines = job.lines(rank)
            on_shm = lines[: lines.index("on shm")]
            assert lines == [*on_shm, "on shm", *on_shm, "on tcp"]
            by_rank.append(on_shm)
        return by_rank

    return run


@pytest.fixture
def mpiexec(sandbox, mpi_home):
    """Run a Python program on so many ranks, and return its job, which must succeed."""
    (packages,) = mpi_home.glob("lib/*/site-packages")
    (library,) = mpi_home.glob("lib/libmpi.so.??")
    variables = {
        "PATH": f"{mpi_home / 'bin'}:{sandbox.environ['PATH']}",
        "PYTHONPATH": str(packages),
        "MPI4PY_LIBMPI": str(library),
    }
    command = [mpi_home / "bin/mpiexec"]
    if mpi_home.name == "openmpi":
        command += ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,sm"]

    def run(ranks, *program):
        job = sandbox.popen([*command, "-n", ranks, sys.executable, *program], env=variables)
        return job.finish(0)

    return run
