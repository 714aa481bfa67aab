"""Finds out whether a process is a trainer or a server, and which one.

Paddle's names call a trainer a worker.
"""

import enum
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from oarlock.env import values
from oarlock.env.parallel import ParallelEnv

SERVERS_VARIABLE = "PADDLE_PSERVERS_IP_PORT_LIST"

T = TypeVar("T")


class Role(enum.IntEnum):
    WORKER = 1
    SERVER = 2


class RoleInfo(NamedTuple):
    """A process's role, and the job's other processes."""

    role: Role
    number: int  # the process's index among those of its role
    workers: int  # how many trainers the job has
    worker_endpoints: list[str]
    server_endpoints: list[str]


class PaddleCloudRoleMaker:
    """Reads the role from the variables of `oarlock launch` or Paddle's launcher, on first use.

    `init_gloo` and `path` have no effect, because trainers can always meet.
    """

    def __init__(
        self, is_collective: bool = False, *, init_gloo: bool = False, path: str | None = None
    ) -> None:
        self._is_collective = is_collective

    @functools.cached_property
    def _role_info(self) -> RoleInfo:
        servers = _endpoints_in_variable(SERVERS_VARIABLE)
        if servers and not self._is_collective:
            return _read_role_with_servers(servers)
        env = ParallelEnv()
        if env.server_index is not None:
            raise ValueError("is_collective=True needs no servers; launch with -n alone")
        if not self._is_collective and env.world_size > 1:
            raise ValueError(
                f"the job has {env.world_size} ranks and no parameter server; "
                "launch it with --server-num, or pass is_collective=True"
            )
        return RoleInfo(Role.WORKER, env.rank, env.world_size, env.trainer_endpoints, [])

    def to_string(self) -> str:
        info = self._role_info
        return (
            f"role: {info.role.name}, current_id: {info.number}, "
            f"worker_endpoints: {info.worker_endpoints}, server_endpoints: {info.server_endpoints}"
        )

    # Paddle keeps the following methods private, but scripts use them all the same.

    def _is_worker(self) -> bool:
        return self._role_info.role == Role.WORKER

    def _is_server(self) -> bool:
        return self._role_info.role == Role.SERVER

    def _is_first_worker(self) -> bool:
        return self._is_worker() and self._role_info.number == 0

    def _worker_index(self) -> int:
        return self._role_info.number

    _server_index = _worker_index

    def _worker_num(self) -> int:
        return self._role_info.workers

    def _server_num(self) -> int:
        return len(self._role_info.server_endpoints)

    def _get_trainer_endpoints(self) -> list[str]:
        return list(self._role_info.worker_endpoints)

    def _get_pserver_endpoints(self) -> list[str]:
        return list(self._role_info.server_endpoints)


class UserDefinedRoleMaker(PaddleCloudRoleMaker):
    """Takes the role from its arguments, for processes that no launcher has started.

    `init_gloo` and `path`, which are Gloo's settings in Paddle, have no effect.
    """

    def __init__(
        self,
        is_collective: bool = False,
        init_gloo: bool = False,
        *,
        current_id: int = 0,
        role: int = Role.WORKER,
        worker_num: int = 0,
        worker_endpoints: Sequence[str] | str = (),
        server_endpoints: Sequence[str] | str = (),
        path: str | None = None,
    ) -> None:
        super().__init__(is_collective)
        workers = _parse_endpoints("worker_endpoints", worker_endpoints)
        servers = []
        if not is_collective:
            servers = _parse_endpoints("server_endpoints", server_endpoints)
        if role not in set(Role):
            raise ValueError(f"role must be Role.WORKER or Role.SERVER, not {role!r}")
        if isinstance(worker_num, int) and worker_num == 0:
            worker_num = len(workers)
        if not isinstance(worker_num, int) or worker_num < 1:
            raise ValueError("give worker_num, a whole number from 1, or worker_endpoints")
        if worker_num > 1 and not servers and not is_collective:
            raise ValueError("several workers need server_endpoints, or is_collective=True")
        self._role_info = RoleInfo(Role(role), current_id, worker_num, workers, servers)
        _check_number(self._role_info, "current_id")


def _read_role_with_servers(servers: list[str]) -> RoleInfo:
    """Read the role of a process in a job that has these parameter servers."""
    worker_num = _read_variable("PADDLE_TRAINERS_NUM", values.integer(1, 999_999))
    role = _read_variable("TRAINING_ROLE", str)
    workers = _endpoints_in_variable("PADDLE_TRAINER_ENDPOINTS")
    if role == "TRAINER":
        number = _read_variable("PADDLE_TRAINER_ID", values.integer(0, 999_999))
        info = RoleInfo(Role.WORKER, number, worker_num, workers, servers)
        _check_number(info, "PADDLE_TRAINER_ID")
        return info
    if role == "PSERVER":
        return RoleInfo(Role.SERVER, _find_own_server(servers), worker_num, workers, servers)
    raise ValueError(f"TRAINING_ROLE={role!r}: expected TRAINER or PSERVER")


def _find_own_server(servers: list[str]) -> int:
    """Return the index of the server whose host and port are this process's."""
    host = _read_variable("POD_IP", values.host)
    port = _read_variable("PADDLE_PORT", values.port)
    for index, server in enumerate(servers):
        if values.endpoint(server) == (host, port):
            return index
    raise ValueError(
        f"POD_IP and PADDLE_PORT make this server {values.join_endpoint(host, port)}, "
        f"which {SERVERS_VARIABLE} lacks; correct one of them"
    )


def _read_variable(name: str, parse: Callable[[str], T]) -> T:
    """Read a variable that every job with servers must have."""
    text = os.environ.get(name)
    if not text:
        raise ValueError(
            f"{SERVERS_VARIABLE} is set and {name} is not; set it, or use oarlock launch"
        )
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{name}={text!r}: {error}") from None


def _endpoints_in_variable(name: str) -> list[str]:
    return _parse_endpoints(name, os.environ.get(name, ""))


def _parse_endpoints(source: str, given: Sequence[str] | str) -> list[str]:
    """Check endpoints, which come as a list or with commas between. Errors name the `source`."""
    if isinstance(given, str):
        text = given
    else:
        text = ",".join(given)
    if not text.strip():
        return []
    try:
        if not all(port for _, port in values.endpoints(text)):
            raise ValueError("expected HOST:PORT")
    except ValueError as error:
        raise ValueError(f"{source} has {text!r}: {error}") from None
    return list(values.words(text))


def _check_number(info: RoleInfo, source: str) -> None:
    """Raise ValueError unless the job has a process of this role and number."""
    if info.role == Role.WORKER:
        count = info.workers
    else:
        count = len(info.server_endpoints)
    if not isinstance(info.number, int) or not 0 <= info.number < count:
        raise ValueError(
            f"{source} is {info.number!r}, and the job has {count} of the role {info.role.name}; "
            "they count from 0"
        )
