"""Keeps the files that MPI libraries make in /dev/shm from outliving their attempt.

They remove their files in MPI_Finalize, which a rank that fails or is stopped never reaches.
"""

import os

from oarlock import limits
from oarlock.errors import MachineError
from oarlock.launcher.base import sockets

# Open MPI 4, Open MPI 5 and Intel MPI put their shared memory where these say.
FOLDER_VARIABLES = (
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_btl_sm_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
    "OMPI_MCA_osc_ucx_backing_directory",
    "I_MPI_SHM_FILE_PREFIX_4K",
)


class Files:
    """Makes `folder`, or raises MachineError. `world` and `node` are as in a Layout."""

    def __init__(self, job_folder: str, world: str, node: int) -> None:
        name = f"oarlock-mpi-{os.urandom(6).hex()}"
        # MPICH cannot be given a folder, but its files' names follow from the world's.
        self._names = [name, *(f"mpich_{use}_{_hash(world):x}_{node}" for use in ("shm", "vci"))]
        for each in self._names:
            sockets.remove_with_folder(job_folder, each)
        for parent in sockets.SHARED_MEMORY, job_folder:
            self.folder = os.path.join(parent, name)
            try:
                sockets.make_private_folder(self.folder)
                return
            except OSError as error:
                cause = limits.explain(error) or error.strerror
        raise MachineError(f"cannot make a folder for MPI ({cause})", "make /dev/shm writable")

    def remove(self) -> None:
        for name in self._names:
            sockets.remove_shared_memory(name)


def _hash(text: str) -> int:
    """Return the 32-bit FNV-1a hash, which is the one that MPICH uses."""
    value = 0x811C9DC5
    for byte in text.encode():
        value = (value ^ byte) * 0x01000193 & 0xFFFFFFFF
    return value
