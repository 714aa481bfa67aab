"""How a rank without an agent finds its job's store, and starts the store if nobody has.

On one host, the ranks derive the address of a Unix socket from their launcher's variables, and the
first rank to bind it starts the server. On several hosts, rank 0 starts the server, and all ranks
reach it over TCP with CURVE.
"""

import errno
import hashlib
import os
import socket
import subprocess
import time
import weakref
from importlib.util import find_spec
from typing import NamedTuple

import msgpack
import zmq

from oarlock import interrupts, limits, linux, paths
from oarlock.env import addresses, values
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.rendezvous import protocol
from oarlock.rendezvous.keys import find_token, keys_from, new_token
from oarlock.rendezvous.standalone import messages
from oarlock.rendezvous.store.connection import ClientSocket, Connection
from oarlock.rendezvous.store.messages import Refused

# The ranks of one job agree on these variables, and two jobs on one host do not.
_JOB_VARIABLES = (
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
_SERVER_MODULE = "oarlock.rendezvous.standalone.server"
_TRIES = 20

_joining = interrupts.OneAtATime()
_own_connection: Connection | None = None
_unix_lifelines: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class _MeetingPoint(NamedTuple):
    """Where the ranks of several hosts find the server, and the token that it asks for."""

    host: str
    port: int
    token: bytes


def join_own_job(env: ParallelEnv) -> Connection:
    """Join the job that started this process. Later calls, even after a fork, get the same one."""

    def join_once() -> Connection:
        global _own_connection
        if _own_connection is None:
            _own_connection = _join(env)
        return _own_connection

    return _joining.run("joining the job", join_once)


def join_on_one_host(job_name: str, rank: int, size: int) -> Connection:
    """Join the processes of this user on this host that give the same `job_name`."""
    linux.fill_standard_descriptors()
    identity = os.fsencode(f"{os.geteuid()} {job_name}")
    digest = hashlib.blake2b(identity, digest_size=16).hexdigest()
    address = linux.fileless_address(f"oarlock-job-{digest}")
    for _ in range(_TRIES):
        lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            _connect_or_start_server(lifeline, address, size)
            admitted = _ask_for_admission(lifeline, rank, size)
        except ConnectionError:  # The server is just starting, or an earlier job's is just ending.
            lifeline.close()
            time.sleep(0.01)
            continue
        except BaseException:
            lifeline.close()
            raise
        _unix_lifelines.add(lifeline)
        return Connection(admitted.address, admitted.job_id, rank, lifeline)
    raise Error("the job's rendezvous does not start; start the job with oarlock launch")


def _join(env: ParallelEnv) -> Connection:
    if env.local_size != env.world_size:
        return _join_on_several_hosts(env)
    if env.world_size == 1:
        return join_on_one_host(os.urandom(16).hex(), 0, 1)
    job_name = _job_name(env)
    if not job_name:
        raise Error(
            f"rank {env.rank} of {env.world_size} has no rendezvous to meet the others "
            f"at; start the job with: oarlock launch -n {env.world_size} SCRIPT"
        )
    return join_on_one_host(job_name, env.rank, env.world_size)


def _job_name(env: ParallelEnv) -> str:
    """Return a text that identifies the job that started this process, or "" if nothing does."""
    parts = [f"{name}={os.environ[name]}" for name in _JOB_VARIABLES if os.environ.get(name)]
    # MPICH's and Intel's mpiexec name no job, but they run one proxy process on each host.
    if "MPI_LOCALRANKID" in os.environ and env.local_size == env.world_size:
        parts.append(f"proxy={_mpi_proxy_pid()}")
    return " ".join(parts)


def _mpi_proxy_pid() -> int:
    try:
        with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as proxy:
            pid, _ = linux.peer_of(proxy)
            return pid
    except (KeyError, ValueError, OSError):
        return os.getppid()


def _connect_or_start_server(lifeline: socket.socket, address: str, size: int) -> None:
    """Connect a lifeline. The one rank that manages to bind the address starts the server."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            lifeline.connect(address)
            return
        listener.listen(socket.SOMAXCONN)
        lifeline.connect(address)
        _start_server(messages.ServeOneHost(size, listener.fileno()))


def _ask_for_admission(lifeline: socket.socket, rank: int, size: int) -> messages.Admitted:
    """Introduce a rank on its lifeline. Raises ConnectionError if the server goes away."""
    if not linux.is_own_user(lifeline):
        raise Error("another user holds this job's address; start it with oarlock launch")
    lifeline.send(protocol.encode(messages.Admit(rank, size)), socket.MSG_NOSIGNAL)
    data = lifeline.recv(messages.MAX_LIFELINE_MESSAGE)
    if not data:
        raise ConnectionResetError
    answer: messages.Admitted | Refused = protocol.decode(data, messages.Admitted | Refused)
    if isinstance(answer, Refused):
        raise Error(answer.reason)
    return answer


def _join_on_several_hosts(env: ParallelEnv) -> Connection:
    linux.fill_standard_descriptors()
    started_by_mpi = "OMPI_COMM_WORLD_RANK" in os.environ or "MPI_LOCALRANKID" in os.environ
    if started_by_mpi and find_spec("mpi4py"):
        point = _meet_over_mpi(env)
    else:
        point = _meet_by_variables(env)
    try:
        host = addresses.resolve(point.host)
    except OSError as error:
        raise Error(
            f"cannot find rank 0's host {point.host} ({error.strerror}); set MASTER_ADDR"
        ) from None
    address = f"tcp://{values.join_endpoint(host, point.port)}"
    keys = keys_from(point.token)

    lifeline = ClientSocket(address, keys)
    id = lifeline.new_id()
    lifeline.socket.send(protocol.encode(messages.HoldLifeline(id, env.rank)))
    lifeline.await_value(id)

    connection = Connection(address, messages.SEVERAL_HOSTS_JOB_ID, env.rank, lifeline, keys)
    connection.master = host
    return connection


def _meet_over_mpi(env: ParallelEnv) -> _MeetingPoint:
    """Have rank 0 start the server on any port with a new token, and tell the others over MPI."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != env.world_size:
        raise Error("mpi4py has loaded another MPI than this mpirun's; install one that matches")
    point = None
    if env.rank == 0:
        host = os.environ.get("MASTER_ADDR") or os.uname().nodename
        any_port = _MeetingPoint(host, 0, new_token().encode())
        point = _start_tcp_server(any_port, env.world_size)
    return _MeetingPoint(*MPI.COMM_WORLD.bcast(point))


def _meet_by_variables(env: ParallelEnv) -> _MeetingPoint:
    """Work the meeting point out from what all ranks know. Rank 0 also starts the server there."""
    host, port = _agreed_endpoint()
    token = find_token(os.environ) + os.fsencode(_job_name(env))
    point = _MeetingPoint(host, port, token)
    if env.rank == 0:
        _start_tcp_server(point, env.world_size)
    return point


def _agreed_endpoint() -> tuple[str, int]:
    from oarlock.env import slurm

    environ = os.environ
    # With LOCAL_WORLD_SIZE set, srun has only started another launcher, whose variables count.
    if slurm.in_step(environ) and "LOCAL_WORLD_SIZE" not in environ:
        first_node = slurm.nodes(environ, "SLURM_STEP_NODELIST")[0]
        return environ.get("MASTER_ADDR") or first_node, slurm.step_port(environ)
    if environ.get("MASTER_ADDR") and environ.get("MASTER_PORT"):
        # MASTER_PORT itself is left to the script's framework.
        return environ["MASTER_ADDR"], values.port(environ["MASTER_PORT"]) + 1
    raise Error(
        "the ranks are on several hosts, and have no place to meet; use oarlock launch, "
        "or under mpirun install mpi4py, or set MASTER_ADDR and MASTER_PORT"
    )


def _start_tcp_server(point: _MeetingPoint, size: int) -> _MeetingPoint:
    """Start the server, and return the meeting point with the port that the server has taken."""
    interface = point.host
    if not addresses.is_numeric(interface):  # A name may mean another address on other hosts.
        interface = addresses.everywhere()
    address = f"tcp://{values.join_endpoint(interface, point.port)}"
    output = _start_server(messages.ServeSeveralHosts(size, address, point.token))
    listening = protocol.decode(output, messages.Listening)
    _, _, port = listening.address.rpartition(":")
    return point._replace(port=int(port))


def _start_server(request: messages.ServeOneHost | messages.ServeSeveralHosts) -> bytes:
    """Start the server process, and return its output once it listens and has detached itself."""
    descriptors = []
    if isinstance(request, messages.ServeOneHost):
        descriptors.append(request.descriptor)
    try:
        started = subprocess.run(
            paths.python_command(_SERVER_MODULE),
            env=os.environ | {"PYTHONPATH": _path_of_server()},
            cwd="/",
            input=protocol.encode(request),
            capture_output=True,
            pass_fds=descriptors,
            start_new_session=True,
        )
    except OSError as error:
        reason = str(limits.explain(error) or error)
        raise Error(f"the job's rendezvous does not start: {reason}") from None
    if started.returncode != 0 or not started.stdout:
        reason = started.stderr.decode(errors="replace").strip()
        raise Error(
            f"the job's rendezvous does not start: {limits.explain_output(reason) or reason}"
        )
    return started.stdout


def _path_of_server() -> str:
    """Return a PYTHONPATH with the packages that this rank has loaded, and not the user's files."""
    folders = [os.path.dirname(os.__file__), paths.INSTALL_FOLDER]
    folders += [os.path.dirname(package.__path__[0]) for package in (zmq, msgpack)]
    return os.pathsep.join(map(os.path.abspath, folders))


def _drop_lifelines() -> None:
    """Close a forked child's copies of the lifelines, which would hide its parent's exit."""
    for lifeline in _unix_lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)
