"""This host's part of one attempt's `MPI_COMM_WORLD`: the ranks' variables, and their server."""

import os
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from oarlock import limits
from oarlock.env.rank_id import name_rank
from oarlock.errors import MachineError
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.mpi import detection, files
from oarlock.launcher.mpi.detection import Library
from oarlock.launcher.mpi.fences import Fences, OnPassed
from oarlock.launcher.mpi.pmi import PmiServer
from oarlock.launcher.mpi.pmix import PmixServer
from oarlock.launcher.mpi.server import Layout
from oarlock.launcher.ranks.connections import BOOTSTRAP_VARIABLE
from oarlock.launcher.ranks.monitor import RankMonitor
from oarlock.launcher.ranks.process import ProcessFactory
from oarlock.launcher.round import Round

# These settings of PMIx are the user's. Any other variable of PMI's or PMIx's that a rank inherits
# belongs to the launcher that has started oarlock.
_SETTINGS = ("PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX", "PMI_DEBUG")
# When a peer's socket closes, Open MPI logs this text and aborts with MPI_ERR_UNKNOWN. It drops
# repeated messages, so a host's later victims are known only by that error code.
_OPEN_MPI_CLOSED_SOCKET = b"*** An error occurred in Socket closed"
_OPEN_MPI_ERR_UNKNOWN = 14


class World:
    """Raises MachineError if it cannot be served. `on_start` hears of each rank's MPI_Init."""

    def __init__(
        self,
        loop: Loop,
        round: Round,
        instance: str,
        monitor: RankMonitor,
        fences: Fences,
        say: Callable[[str], None],
        on_start: Callable[[], None],
    ) -> None:
        self._fences = fences
        self._loop = loop
        self._spec = round.spec
        self._monitor = monitor
        self._say = say
        self._on_start = on_start
        self._refused: set[str] = set()
        self._has_closed_socket = False
        self._waiting: list[Callable[[], None]] = []
        self._pmix: PmixServer | None = None

        hosts = [host for host in round.hosts if host.size and host.nprocs]
        node = len([host for host in round.hosts[: round.position] if host.size and host.nprocs])
        name = f"oarlock-{instance}-{round.number}"
        self._files = files.Files(self._spec.folder, name, node)
        names = _distinct([host.name for host in hosts])
        sizes = [host.nprocs for host in hosts]
        self._layout = Layout(name, names, sizes, node, self._files.folder)
        self._first_rank = self._layout.own_ranks[0]
        self._size = self._layout.size
        self._pmi = PmiServer(loop, self._layout, self)

    @property
    def helper_pid(self) -> int | None:
        if self._pmix and self._pmix.process.running:
            return self._pmix.process.pid
        return None

    def prepare(
        self,
        library: Library,
        environ: Mapping[str, str],
        processes: ProcessFactory,
        then: Callable[[], None],
    ) -> None:
        """Start the server for a library. Call `then` once `variables` will not have to wait."""
        if library.protocol == "pmi" or (self._pmix and self._pmix.is_ready):
            then()
            return
        if self._pmix is None:
            path = detection.find_pmix(library, environ)
            process = processes.new(self._spec, self._first_rank, local_rank=0)
            self._pmix = PmixServer(self._loop, self, process, self._on_pmix_ready)
            try:
                self._pmix.start(path, self._layout, _for_helper(environ))
            except OSError as error:
                cause = limits.explain(error) or error.strerror
                self._pmix.problem = f"cannot start a server for Open MPI ({cause})"
                then()
                return
        self._waiting.append(then)

    def check(self) -> None:
        if self._pmix and self._pmix.problem:
            raise MachineError(self._pmix.problem, "use the MPI's own mpirun, or --mpi none")

    def variables(
        self, rank: int, library: Library, environ: Mapping[str, str]
    ) -> dict[str, str | None]:
        """Return the changes to a rank's variables, but for PMI_FD. None removes a variable."""
        defaults = dict.fromkeys(files.FOLDER_VARIABLES, self._layout.folder)
        if library.protocol == "pmi":
            own = self._pmi_variables()
            prefixes: tuple[str, ...] = "PMI_", "MPI_"
            if len(self._layout.hosts) > 1 and (folder := detection.libfabric_providers(library)):
                defaults["FI_PROVIDER_PATH"] = folder
        else:
            assert self._pmix
            own = self._pmix.variables[rank] | self._open_mpi_variables()
            prefixes = ("OMPI_",)
            if prefix := detection.open_mpi_prefix(library):
                defaults["OPAL_PREFIX"] = prefix
            if self._spec.host.size > self._spec.host.usable_cores:
                defaults["OMPI_MCA_mpi_oversubscribe"] = "1"  # A rank that waits then yields.
        changes: dict[str, str | None] = dict.fromkeys(filter(_is_inherited, environ))
        changes |= {name: value for name, value in defaults.items() if name not in environ}
        local_rank = rank - self._first_rank
        places = detection.place_of(rank, self._size, local_rank, self._spec.host.nprocs)
        changes |= {name: value for name, value in places.items() if name.startswith(prefixes)}
        self._monitor.ranks[rank].evidence.mpi_offered()
        return changes | own

    def serve_pmi(self, rank: int, connection: socket.socket) -> None:
        self._pmi.add(rank, connection)

    def catch_up(self, rank: int) -> None:
        self._pmi.catch_up(rank)
        if self._pmix:
            self._pmix.catch_up()

    def close(self) -> None:
        self._pmi.close()
        if self._pmix:
            self._pmix.close()
        self._files.remove()

    # The servers call the next six methods.

    def fence(self, name: str, ranks: Sequence[int], data: bytes, then: OnPassed) -> None:
        self._fences.enter(name, ranks, data, then)

    def on_started(self, rank: int) -> None:
        self._monitor.on_mpi_state(self._monitor.ranks[rank], "active")
        self._on_start()

    def on_finalized(self, rank: int) -> None:
        self._monitor.on_mpi_state(self._monitor.ranks[rank], "finalized")

    def on_aborted(self, rank: int, code: int, must_kill: bool) -> None:
        lost_a_peer = self._has_closed_socket and code == _OPEN_MPI_ERR_UNKNOWN
        self._monitor.on_mpi_aborted(self._monitor.ranks[rank], code, must_kill, lost_a_peer)

    def on_logged(self, rank: int, text: bytes) -> None:
        if _OPEN_MPI_CLOSED_SOCKET in text:
            self._has_closed_socket = True
        process = self._monitor.ranks[rank].process
        process.drain()
        process.stderr.add(text.rstrip(b"\n") + b"\n", console=True)

    def on_refused(self, rank: int | None, what: str) -> None:
        if what not in self._refused:
            self._refused.add(what)
            who = "the ranks"
            if rank is not None:
                who = name_rank(rank)
            self._say(
                f"{who} asked for {what}, which oarlock does not serve; use the MPI's own mpirun"
            )

    def _on_pmix_ready(self) -> None:
        assert self._pmix
        if self._pmix.problem and not self._waiting:
            self._say(self._pmix.problem)
        while self._waiting:
            self._waiting.pop(0)()

    def _pmi_variables(self) -> dict[str, str]:
        """Under SLURM, Intel MPI would take the protocol and the ranks' hosts from srun."""
        source = "pmi_alltoall"
        if self._pmi.has_mapping:
            source = "pmi_process_mapping"
        return {
            "MPIR_CVAR_PMI_VERSION": "1",
            "I_MPI_PMI": "pmi1",
            "I_MPI_NODEMAP_ALGORITHM": source,
        }

    def _open_mpi_variables(self) -> dict[str, str]:
        import hashlib

        # Omni-Path's driver admits only the processes that have the same key.
        key = hashlib.blake2b(self._layout.name.encode(), digest_size=16).hexdigest()
        return {
            "OMPI_MCA_orte_precondition_transports": f"{key[:16]}-{key[16:]}",
            # Open MPI 4 would run alone, as it knows only a few launchers by their variables.
            "OMPI_MCA_ess": "pmi",
            "OMPI_MCA_schizo": "ompi",
        }


def _is_inherited(name: str) -> bool:
    if name == "I_MPI_PMI_LIBRARY":  # Intel MPI would reach srun through this.
        return True
    return name.startswith(("PMI_", "PMIX_")) and not name.startswith(_SETTINGS)


def _for_helper(environ: Mapping[str, str]) -> dict[str, str]:
    """The helper loads libraries as a rank does, but runs on the agent's Python, and is no rank."""
    of_python = "PYTHON", BOOTSTRAP_VARIABLE
    own = {name: os.environ[name] for name in os.environ if name.startswith("PYTHON")}
    names = [name for name in environ if not name.startswith(of_python) and not _is_inherited(name)]
    return {name: environ[name] for name in names} | own


def _distinct(names: list[str]) -> list[str]:
    """Several agents may run on one machine, and PMIx tells hosts apart by their names."""
    counts = Counter(names)
    distinct = []
    for index, name in enumerate(names):
        if counts[name] > 1:
            name = f"{name}-{index}"
        distinct.append(name)
    return distinct
