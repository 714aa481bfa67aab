"""A rendezvous for ranks that another launcher started on one host.

The first rank to claim the job's address starts a small process to host it, so that it outlives
whichever rank ends first. Each rank holds a lifeline to that process, which ends with the last.
"""

import contextlib
import errno
import hashlib
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

from oarlock import linux
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.rendezvous import protocol
from oarlock.rendezvous.store.connection import Connection
from oarlock.rendezvous.store.messages import RankExit
from oarlock.rendezvous.store.server import StoreServer
from oarlock.rendezvous.store.state import StoreState

# The ranks of one job agree on these, and two jobs on one host do not.
_IDENTITY = (
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "PADDLE_MASTER",
    "PADDLE_TRAINER_ENDPOINTS",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
)
_TRIES = 20

_lock = threading.Lock()
_own: list[Connection] = []
_lifelines: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def join_own_job(place: ParallelEnv) -> Connection:
    """Once for a process and the children that it forks."""
    with _lock:
        if _own:
            return _own[0]
        if place.local_size != place.world_size:
            from oarlock.rendezvous.standalone import remote

            _own.append(remote.join(place, _job_name(place)))
        elif place.world_size == 1:
            _own.append(join(os.urandom(16).hex(), 0, 1))
        elif job := _job_name(place):
            _own.append(join(job, place.rank, place.world_size))
        else:
            raise Error(
                f"rank {place.rank} of {place.world_size} has no rendezvous to meet the others "
                f"at; start the job with: oarlock launch -n {place.world_size} SCRIPT"
            )
        return _own[0]


def _job_name(place: ParallelEnv) -> str:
    """What identifies the job that started this process; empty if nothing does."""
    parts = [f"{name}={os.environ[name]}" for name in _IDENTITY if os.environ.get(name)]
    # MPICH's and Intel's mpiexec name no job, but have one proxy on each host.
    if "MPI_LOCALRANKID" in os.environ and place.local_size == place.world_size:
        try:
            with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as proxy:
                parts.append(f"proxy={linux.peer_of(proxy)[0]}")
        except (KeyError, ValueError, OSError):
            parts.append(f"proxy={os.getppid()}")
    return " ".join(parts)


def join(job: str, rank: int, size: int) -> Connection:
    digest = hashlib.blake2b(os.fsencode(f"{os.geteuid()} {job}"), digest_size=16).hexdigest()
    place = linux.fileless_address(f"oarlock-job-{digest}")
    for _ in range(_TRIES):
        lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            _connect_or_host(lifeline, place, size)
            if linux.peer_of(lifeline)[1] != os.geteuid():
                raise Error("another user holds this job's address; start it with oarlock launch")
            lifeline.send(protocol.encode_fields(rank, size), socket.MSG_NOSIGNAL)
            if answer := lifeline.recv(4096):
                problem, address, job_id = protocol.decode_fields(answer)
                if problem:
                    raise Error(problem)
                _lifelines.add(lifeline)
                return Connection(address, job_id, rank, lifeline)
        except ConnectionError:  # its host is just starting, or an earlier job's is just ending
            time.sleep(0.01)
        except BaseException:
            lifeline.close()
            raise
        lifeline.close()
    raise Error("the job's rendezvous does not start; start the job with oarlock launch")


def _connect_or_host(lifeline: socket.socket, place: str, size: int) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(place)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            lifeline.connect(place)
            return
        listener.listen(socket.SOMAXCONN)
        lifeline.connect(place)
        run_helper(__name__, str(listener.fileno()), str(size), descriptor=listener.fileno())


def run_helper(module: str, *arguments: str, descriptor: int = 0, given: bytes = b"") -> bytes:
    """Returns what it prints, once it has left the rank's process behind."""
    started = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        cwd="/",
        input=given,
        capture_output=True,
        pass_fds=[descriptor] if descriptor else [],
        start_new_session=True,
    )
    if started.returncode or (given and not started.stdout):
        raise Error(
            f"the job's rendezvous does not start:\n{started.stderr.decode(errors='replace')}"
        )
    return started.stdout


class _Host:
    def __init__(self, listener: socket.socket, size: int) -> None:
        self._listener = listener
        self._size = size
        self._joined: set[int] = set()
        self._ranks: dict[socket.socket, int | None] = {}
        # Any user can reach such an address, so the job's id is a secret.
        self._address, self._job_id = f"ipc://@oarlock-{os.urandom(16).hex()}", os.urandom(16).hex()
        self._server = StoreServer(self._address)
        self._server.state = StoreState(size, self._job_id, self._server.respond)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._server, selectors.EVENT_READ, lambda _: self._server.serve())

    def run(self) -> None:
        self._accept(self._listener)  # the rank that started this process
        while self._ranks:
            self._server.serve()
            for key, _ in self._selector.select():
                key.data(key.fileobj)

    def _accept(self, listener: Any) -> None:
        if listener.fileno() < 0:
            return
        lifeline = listener.accept()[0]
        if linux.peer_of(lifeline)[1] != os.geteuid():
            lifeline.close()
            return
        self._ranks[lifeline] = None
        self._selector.register(lifeline, selectors.EVENT_READ, self._hear)

    def _hear(self, lifeline: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError):
            if message := lifeline.recv(4096):
                problem = self._admit(lifeline, *protocol.decode_fields(message))
                lifeline.send(protocol.encode_fields(problem, self._address, self._job_id))
                return
        self._selector.unregister(lifeline)
        lifeline.close()
        if (rank := self._ranks.pop(lifeline)) is not None:
            self._server.add_exit(RankExit(rank, None, "has exited"))

    def _admit(self, lifeline: socket.socket, rank: int, size: int) -> str:
        if size != self._size or rank in self._joined:
            return (
                f"rank {rank} of {size} met another job, or a process that has its rank already; "
                "give each job its own MASTER_PORT, or start it with oarlock launch"
            )
        self._ranks[lifeline] = rank
        self._joined.add(rank)
        if len(self._joined) == size:  # a later job may now have the same name
            self._selector.unregister(self._listener)
            self._listener.close()
        return ""


def _drop_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


def _main() -> None:
    if os.fork():  # so that it is no child of a rank
        os._exit(0)
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    linux.allow_descriptors(8 * int(sys.argv[2]) + 256)
    _Host(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])).run()
    os._exit(0)


os.register_at_fork(after_in_child=_drop_lifelines)
if __name__ == "__main__":
    _main()
