"""A rendezvous for ranks that srun, mpirun or another launcher started on several hosts.

Rank 0 starts a small process to host it, over CURVE. A rank has left once its lifeline has closed,
and the process ends with the last.
"""

import os
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import zmq

from oarlock import linux
from oarlock.env import addresses, slurm, values
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.rendezvous import protocol, serving
from oarlock.rendezvous.keys import find_token, keys_from, new_token
from oarlock.rendezvous.sockets import Listener
from oarlock.rendezvous.standalone.local import run_helper
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.connection import ClientSocket, Connection
from oarlock.rendezvous.store.messages import RankExit
from oarlock.rendezvous.store.state import StoreState

_JOB_ID = "remote"  # the keys already tell jobs apart
_LIFELINE = "lifeline"
_FIRST_RANK_WITHIN = 60.0


def join(place: ParallelEnv, job: str) -> Connection:
    by_mpi = os.environ.keys() & {"OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"}
    if by_mpi and find_spec("mpi4py"):
        host, port, token = _meet_over_mpi(place)
    else:
        (host, port), token = _agreed_place(), find_token(os.environ) + os.fsencode(job)
        if place.rank == 0:
            _start_host(host, port, token, place.world_size)
    try:
        host = addresses.resolve(host)
    except OSError as error:
        raise Error(
            f"cannot find rank 0's host {host} ({error.strerror}); set MASTER_ADDR"
        ) from None
    address, keys = f"tcp://{values.join_endpoint(host, port)}", keys_from(token)
    lifeline = ClientSocket(address, keys)
    lifeline.ask(messages.Join(_LIFELINE, place.rank, os.getpid()))
    connection = Connection(address, _JOB_ID, place.rank, lifeline, keys)
    connection.master = host
    return connection


def _agreed_place() -> tuple[str, int]:
    environ = os.environ
    if slurm.in_step(environ) and "LOCAL_WORLD_SIZE" not in environ:
        first = slurm.nodes(environ, "SLURM_STEP_NODELIST")[0]
        return environ.get("MASTER_ADDR") or first, slurm.step_port(environ)
    if environ.get("MASTER_ADDR") and environ.get("MASTER_PORT"):
        return environ["MASTER_ADDR"], values.port(environ["MASTER_PORT"]) + 1
    raise Error(
        "the ranks are on several hosts, and have no place to meet; use oarlock launch, "
        "or under mpirun install mpi4py, or set MASTER_ADDR and MASTER_PORT"
    )


def _meet_over_mpi(place: ParallelEnv) -> tuple[str, int, bytes]:
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != place.world_size:
        raise Error("mpi4py has loaded another MPI than this mpirun's; install one that matches")
    offer = None
    if place.rank == 0:
        host, token = os.environ.get("MASTER_ADDR") or os.uname().nodename, new_token().encode()
        offer = host, _start_host(host, 0, token, place.world_size), token
    host, port, token = MPI.COMM_WORLD.bcast(offer)
    return host, port, token


def _start_host(host: str, port: int, token: bytes, size: int) -> int:
    where = host if addresses.is_numeric(host) else addresses.everywhere()
    request = protocol.encode_fields(f"tcp://{values.join_endpoint(where, port)}", token, size)
    return int(run_helper(__name__, given=request))


class _Host:
    def __init__(self, address: str, token: bytes, size: int) -> None:
        linux.allow_descriptors(4 * size + 256)
        self._listener = Listener(protocol.MAX_MESSAGE)
        try:
            self.port = self._listener.listen(address, keys_from(token)).rpartition(":")[2]
        except OSError as error:
            sys.exit(f"cannot listen on {address} ({error.strerror}); try another MASTER_PORT")
        self._state = StoreState(size, _JOB_ID, self._reply)
        self._lifelines: dict[bytes, int] = {}

    def run(self) -> None:
        listener, poller, began = self._listener, zmq.Poller(), time.monotonic()
        for socket in listener.sockets:
            poller.register(socket, zmq.POLLIN)
        while True:
            gone = listener.absent(self._lifelines)
            serving.serve(listener.socket, messages.Request, self._handle, self._refuse)
            for client in gone:
                self._state.add_exit(RankExit(self._lifelines.pop(client), None, "has exited"))
            if not self._lifelines and (gone or time.monotonic() - began > _FIRST_RANK_WITHIN):
                return
            delay = listener.until_roll_call()
            poller.poll(round(1000 * (_FIRST_RANK_WITHIN if delay is None else delay)) + 1)

    def _handle(self, client: bytes, request: messages.Request, frames: Sequence[Any]) -> None:
        requester, operation = messages.Requester(client, request.id), request.operation
        if isinstance(operation, messages.Join) and operation.job_id == _LIFELINE:
            self._lifelines[client] = operation.rank
            self._reply([requester], messages.Done())
        else:
            self._state.handle(requester, operation)

    def _refuse(self, client: bytes, reason: str) -> None:
        self._reply([messages.Requester(client, 0)], messages.Refused(reason))

    def _reply(self, requesters: Sequence[messages.Requester], answer: messages.Answer) -> None:
        for client, id, _ in requesters:
            self._listener.send(client, [protocol.encode(messages.Reply(id, answer))])


def _main() -> None:
    request = protocol.decode_fields(sys.stdin.buffer.read())
    if os.fork():  # so that it is no child of a rank
        os._exit(0)
    host = _Host(*request)
    print(host.port, flush=True)
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    host.run()
    os._exit(0)


if __name__ == "__main__":
    _main()
