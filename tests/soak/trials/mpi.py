"""A job of mpi4py on Open MPI or MPICH, which `make soak` installs inside the environment."""

import os
import sys
from pathlib import Path

import pytest

from soak.faults import fault, is_stepping
from soak.records import Loss
from soak.stepping import PROGRAMS, SteppingTrial

# These keep the MPIs on the loopback interface.
_VARIABLES = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
}


@fault(only_if=is_stepping, can_be_fatal=True)
def call_mpi_abort(trial):
    rank, _ = trial.order("abort")
    return [Loss("exit", rank, 7)]


class MpiTrial(SteppingTrial):
    program = PROGRAMS / "with_mpi.py"
    sizes = 2, 2, 3
    restart_counts = 0, 3, 10
    preloaded = "json"
    preload_chance = 0.3
    uses_own_groups = False

    def choose_options(self):
        super().choose_options()
        self.faults[call_mpi_abort] = 4
        self.home = Path(sys.prefix) / self.random.choice(["openmpi", "mpich"])
        self.has(self.home.name)
        libraries = list(self.home.glob("lib/libmpi.so.??"))
        if not libraries:
            pytest.skip(f"needs {self.home.name}; make soak installs it")
        self.sandbox.environ |= _VARIABLES | {"MPI4PY_LIBMPI": str(libraries[0])}

    def search_path(self):
        return map(str, self.home.glob("lib/*/site-packages"))

    def check_files(self):
        mapped = self.folder / "mapped"
        if mapped.exists():
            left = list(filter(os.path.exists, mapped.read_text().split()))
            assert not left, f"shared memory was left: {left}"
