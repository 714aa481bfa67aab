"""What a process is in its job: a trainer or a server, and which."""

import enum
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.env import values
from oarlock.env.parallel import ParallelEnv

_LIST = "PADDLE_PSERVERS_IP_PORT_LIST"


class Role(enum.IntEnum):
    WORKER = 1
    SERVER = 2


class RoleInfo(NamedTuple):
    role: Role
    number: int  # among those of its role
    workers: int
    worker_endpoints: list[str]
    server_endpoints: list[str]


class PaddleCloudRoleMaker:
    """It reads the variables of `oarlock launch` or of Paddle's launcher, when first asked."""

    def __init__(
        self,
        is_collective: bool = False,
        *,
        init_gloo: bool = False,  # these two have no effect, as trainers can always meet
        path: str | None = None,
    ) -> None:
        self._is_collective = is_collective

    @functools.cached_property
    def _seat(self) -> RoleInfo:
        listed = _endpoints(_LIST, os.environ.get(_LIST, ""))
        if listed and not self._is_collective:
            return _seat_among_servers(listed)
        place = ParallelEnv()
        if place.server_index is not None:
            raise ValueError("is_collective=True needs no servers; launch with -n alone")
        if not self._is_collective and place.world_size > 1:
            raise ValueError(
                f"the job has {place.world_size} ranks and no parameter server; "
                "launch it with --server-num, or pass is_collective=True"
            )
        return RoleInfo(Role.WORKER, place.rank, place.world_size, place.trainer_endpoints, [])

    def to_string(self) -> str:
        seat = self._seat
        return (
            f"role: {seat.role.name}, current_id: {seat.number}, "
            f"worker_endpoints: {seat.worker_endpoints}, server_endpoints: {seat.server_endpoints}"
        )

    # Paddle keeps these private, and scripts use them all the same.

    def _is_worker(self) -> bool:
        return self._seat.role == Role.WORKER

    def _is_server(self) -> bool:
        return self._seat.role == Role.SERVER

    def _is_first_worker(self) -> bool:
        return self._is_worker() and self._seat.number == 0

    def _worker_index(self) -> int:
        return self._seat.number

    _server_index = _worker_index

    def _worker_num(self) -> int:
        return self._seat.workers

    def _server_num(self) -> int:
        return len(self._seat.server_endpoints)

    def _get_trainer_endpoints(self) -> list[str]:
        return list(self._seat.worker_endpoints)

    def _get_pserver_endpoints(self) -> list[str]:
        return list(self._seat.server_endpoints)


class UserDefinedRoleMaker(PaddleCloudRoleMaker):
    """For processes that no launcher has told about each other."""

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
        path: str | None = None,  # Gloo's in Paddle
    ) -> None:
        super().__init__(is_collective)
        workers = _endpoints("worker_endpoints", worker_endpoints)
        servers = [] if is_collective else _endpoints("server_endpoints", server_endpoints)
        if role not in set(Role):
            raise ValueError(f"role must be Role.WORKER or Role.SERVER, not {role!r}")
        if not isinstance(worker_num, int) or (count := worker_num or len(workers)) < 1:
            raise ValueError("give worker_num, a whole number from 1, or worker_endpoints")
        if not (is_collective or servers or count == 1):
            raise ValueError("several workers need server_endpoints, or is_collective=True")
        self._seat = _checked(
            RoleInfo(Role(role), current_id, count, workers, servers), "current_id"
        )


def _seat_among_servers(servers: list[str]) -> RoleInfo:
    def read(name: str, parse: Any = str) -> Any:
        if not (text := os.environ.get(name)):
            raise ValueError(f"{_LIST} is set and {name} is not; set it, or use oarlock launch")
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{name}={text!r}: {error}") from None

    count, role = read("PADDLE_TRAINERS_NUM", values.integer(1, 999_999)), read("TRAINING_ROLE")
    name = "PADDLE_TRAINER_ENDPOINTS"
    workers = _endpoints(name, os.environ.get(name, ""))
    if role == "TRAINER":
        number = read("PADDLE_TRAINER_ID", values.integer(0, 999_999))
        return _checked(RoleInfo(Role.WORKER, number, count, workers, servers), "PADDLE_TRAINER_ID")
    if role != "PSERVER":
        raise ValueError(f"TRAINING_ROLE={role!r}: expected TRAINER or PSERVER")
    own = read("POD_IP", values.host), read("PADDLE_PORT", values.port)
    places = [values.endpoint(each) for each in servers]
    if own not in places:
        raise ValueError(
            f"POD_IP and PADDLE_PORT make this server {values.join_endpoint(*own)}, "
            f"which {_LIST} lacks; correct one of them"
        )
    return RoleInfo(Role.SERVER, places.index(own), count, workers, servers)


def _endpoints(source: str, given: Sequence[str] | str) -> list[str]:
    text = given if isinstance(given, str) else ",".join(given)
    try:
        if text.strip() and not all(port for _, port in values.endpoints(text)):
            raise ValueError("expected HOST:PORT")
    except ValueError as error:
        raise ValueError(f"{source} has {text!r}: {error}") from None
    return list(values.words(text)) if text.strip() else []


def _checked(seat: RoleInfo, source: str) -> RoleInfo:
    count = seat.workers if seat.role == Role.WORKER else len(seat.server_endpoints)
    if not isinstance(seat.number, int) or not 0 <= seat.number < count:
        raise ValueError(
            f"{source} is {seat.number!r}, and the job has {count} of the role {seat.role.name}; "
            "they count from 0"
        )
    return seat
