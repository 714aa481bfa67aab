"""Decides when a job's ranks get an MPI world. The code that serves one is loaded only then."""

import contextlib
import marshal
import socket
import zlib
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, get_args

from oarlock import linux
from oarlock.env.rank_id import name_rank
from oarlock.errors import UsageError
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import EventStream
from oarlock.launcher.mpi import detection
from oarlock.launcher.mpi.detection import Findings, Library
from oarlock.launcher.ranks.monitor import RankMonitor
from oarlock.launcher.ranks.process import ProcessFactory
from oarlock.launcher.ranks.rank import Rank
from oarlock.launcher.ranks.reports import LoadsMpi
from oarlock.launcher.requests import (
    FencePassed,
    FenceReached,
    MpiCalledOff,
    MpiStarted,
    RequestRouter,
    StopRequest,
)

if TYPE_CHECKING:
    from oarlock.launcher.mpi.fences import Fences
    from oarlock.launcher.mpi.imports import ImportBarrier, Release
    from oarlock.launcher.mpi.world import World

MpiRequest = MpiStarted | MpiCalledOff | FenceReached | FencePassed
# A process finds its launcher by one of these. The bootstrap sends their values, in this order.
_ADDRESS_VARIABLES = "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE"


class MpiInbox:
    """Passes the other hosts' requests to their attempt, which may not have begun here yet."""

    def __init__(self, requests: RequestRouter) -> None:
        self._service: MpiService | None = None
        self._early: list[MpiRequest] = []
        for kind in get_args(MpiRequest):
            requests.on_command(kind, self._deliver)

    def begin(self, service: "MpiService") -> None:
        self._service = service
        early, self._early = self._early, []
        for request in early:
            self._deliver(request)

    def _deliver(self, request: MpiRequest) -> None:
        if self._service is None or request.attempt > self._service.attempt:
            self._early.append(request)
        elif request.attempt == self._service.attempt:
            self._service.handle(request)


class MpiService:
    """Serves one attempt. `instance` tells the job apart from all others, on any host."""

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        stop: StopRequest,
        peers: Peers,
        monitor: RankMonitor,
        processes: ProcessFactory,
        instance: str,
    ) -> None:
        self.attempt = peers.round.number
        self._loop = loop
        self._events = events
        self._requests = requests
        self._stop = stop
        self._peers = peers
        self._monitor = monitor
        self._processes = processes
        self._instance = f"{zlib.crc32(instance.encode(errors='replace')):08x}"
        self._spec = spec = peers.round.spec
        self._size = sum(host.nprocs for host in peers.round.hosts if host.size)
        # A single rank needs no launcher, and MPI can then spawn others by its own means.
        self._is_off = spec.mpi == "none" or (spec.mpi == "auto" and self._size == 1)
        self._findings = Findings()
        self._world: World | None = None
        self._warnings: set[str] = set()
        self._is_watching = False
        self._has_told_leader = False
        self._is_closed = False

    @property
    def helper_pid(self) -> int | None:
        if self._world is None:
            return None
        return self._world.helper_pid

    def prepare(self, environ: Mapping[str, str]) -> None:
        """Get ready for ranks that need MPI's variables from the start. Raises UsageError."""
        if self._is_off or not self._spec.host.nprocs:
            return
        self._findings = detection.examine(self._spec.command, environ)
        library = self._findings.library
        for protocol in "pmi", "pmix":
            if self._spec.mpi == protocol and (library is None or library.protocol != protocol):
                library = Library(protocol)
        self._findings = self._findings._replace(library=library)
        if library is None:
            if self._findings.hides_mpi4py:
                self._warn_of_lone_ranks(
                    "the command keeps oarlock out of Python, by -I, -E, -S or a new PYTHONPATH",
                    "pass --mpi pmi or --mpi pmix",
                )
            return
        ready: list[bool] = []
        try:
            self._get_world().prepare(library, environ, self._processes, lambda: ready.append(True))
            self._loop.run_until(lambda: ready or self._stop.signal)
            if ready:
                self._get_world().check()
        except UsageError as error:
            if self._spec.mpi != "auto":
                raise
            # A program may link to MPI and never start it.
            self._warn_of_lone_ranks(error.problem, error.fix)
            self._findings = self._findings._replace(library=None)

    def admit(
        self, rank: Rank, local_rank: int, environ: Mapping[str, str]
    ) -> tuple[dict[str, str | None], socket.socket | None]:
        library, names = self._findings.library, self._findings.variables
        changes: dict[str, str | None] = {}
        if rank.id.is_server or not (library or names):
            return changes, None
        places = detection.place_of(rank.number, self._size, local_rank, self._spec.host.nprocs)
        if library:
            changes |= self._get_world().variables(rank.number, library, environ)
        changes |= {name: places[name] for name in names}
        if library is None or library.protocol == "pmix":
            return changes, None
        ours, theirs = socket.socketpair()
        self._get_world().serve_pmi(rank.number, ours)
        return changes, theirs

    def on_loads_mpi(self, rank: Rank, line: socket.socket, report: LoadsMpi) -> None:
        """Answer a Python that is about to import mpi4py. `line` becomes its PMI_FD, if need be."""
        inherited = {**self._spec.environ, **self._spec.env}
        addresses = [inherited.get(name, "") for name in _ADDRESS_VARIABLES]
        # It has been served from the start, or by an mpirun inside its wrapper.
        has_launcher = any(report.addresses) and report.addresses != addresses
        library = detection.identify(report.libraries)
        if self._is_off or has_launcher or library is None or rank.id.is_server:
            _answer(line, {}).close()
            return
        if report.bystander and self._spec.mpi == "auto" and not self._findings.names_mpi4py:
            self._warn_of_lone_ranks(
                f"mpi4py was imported by {report.bystander}, and not by the script",
                f"--mpi {library.protocol} connects them, and --mpi none hides this warning",
            )
            _answer(line, {}).close()
            return
        # A wrapper may have set up the MPI's paths, as `module load` does.
        environ = inherited | linux.variables_of(linux.peer_of(line)[0])
        environ.pop("", None)
        release = partial(self._release_python, rank, line, library, environ)
        hold = partial(self._hold_python, rank, line, report.starts_mpi, release)
        try:
            self._get_world().prepare(library, environ, self._processes, hold)
        except UsageError as error:
            self._refuse_python(line, error)

    def catch_up(self, rank: int) -> None:
        if self._world:
            self._world.catch_up(rank)

    def handle(self, request: MpiRequest) -> None:
        if self._is_closed:
            return
        if isinstance(request, FenceReached):
            self._fences.on_reached(request)
        elif isinstance(request, FencePassed):
            self._fences.on_passed(request)
        elif isinstance(request, MpiCalledOff):
            self._imports.leave_alone(request.rank)
        elif not self._is_watching:
            from oarlock.launcher.mpi.absences import AbsenceWatch

            self._is_watching = True
            own = self._monitor.ranks.values()
            AbsenceWatch(
                self._loop,
                self._requests,
                self._peers,
                lambda: self._peers.evidence(rank.evidence for rank in own),
                self._call_off,
            )

    def close(self) -> None:
        self._is_closed = self._is_off = True
        if self._world:
            self._world.close()
            self._world = None

    @cached_property
    def _fences(self) -> "Fences":
        from oarlock.launcher.mpi.fences import Fences

        return Fences(self._peers)

    @cached_property
    def _imports(self) -> "ImportBarrier":
        from oarlock.launcher.mpi.imports import ImportBarrier

        return ImportBarrier(self._fences, self._spec.host.nprocs)

    def _tell_leader_of_start(self) -> None:
        if not self._has_told_leader:
            self._has_told_leader = True
            self._peers.tell_leader(MpiStarted(self.attempt))

    def _call_off(self, rank: int, cause: str) -> None:
        self._warn_of_lone_ranks(cause, "--mpi none hides this warning", who=name_rank(rank))
        self._peers.tell_all(MpiCalledOff(self.attempt, rank))

    def _get_world(self) -> "World":
        if self._world is None:
            from oarlock.launcher.mpi.world import World

            self._world = World(
                self._loop,
                self._peers.round,
                self._instance,
                self._monitor,
                self._fences,
                self._events.say,
                self._tell_leader_of_start,
            )
        return self._world

    def _hold_python(
        self, rank: Rank, line: socket.socket, starts_mpi: bool, release: "Release"
    ) -> None:
        try:
            self._get_world().check()
        except UsageError as error:
            self._refuse_python(line, error)
            return
        if starts_mpi:
            self._monitor.on_mpi_state(rank, "importing")
            self._tell_leader_of_start()
            self._imports.arrive(rank.number, release)
        else:  # Such an import waits for nobody under mpirun either.
            self._imports.arrive(rank.number, lambda has_world: None)
            release(rank.number != self._imports.lone_rank)

    def _release_python(
        self,
        rank: Rank,
        line: socket.socket,
        library: Library,
        environ: Mapping[str, str],
        has_world: bool,
    ) -> None:
        if not has_world:
            self._monitor.on_mpi_state(rank, "")
            _answer(line, {}).close()
            return
        world = self._get_world()
        changes = world.variables(rank.number, library, environ)
        if library.protocol == "pmi":
            world.serve_pmi(rank.number, _answer(line, changes | {"PMI_FD": ""}))
        else:
            _answer(line, changes).close()

    def _refuse_python(self, line: socket.socket, error: UsageError) -> None:
        """Fail the import only if MPI was asked for, as the script may have no need of a world."""
        if self._spec.mpi == "auto":
            self._warn_of_lone_ranks(error.problem, error.fix)
            _answer(line, {}).close()
        else:
            _answer(line, str(error)).close()

    def _warn_of_lone_ranks(self, cause: str, fix: str, who: str = "each rank") -> None:
        if self.attempt == 0 and cause not in self._warnings:
            self._warnings.add(cause)
            self._events.say(f"warning: {cause}, so {who} is alone in MPI's world; {fix}")


def _answer(line: socket.socket, answer: dict[str, str | None] | str) -> socket.socket:
    """Send the changes to a Python's variables, or else an error, for `_oarlock_mpi.py`."""
    with contextlib.suppress(OSError):
        line.sendall(marshal.dumps(answer, 2).hex().encode() + b"\n")  # Any Python reads this.
    return line
