"""A fixture that runs a program under a real MPI."""

import sys

import pytest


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
