"""How many trainers and parameter servers a host runs, and at which endpoints."""

from typing import NamedTuple

from oarlock.env.settings import Settings
from oarlock.env.values import MAX_RANKS
from oarlock.text import counted

Listed = tuple[tuple[str, int | None], ...]  # an address, and a port unless any will do


class Roles(NamedTuple):
    servers: int = 0
    listed_trainers: Listed = ()
    listed_servers: Listed = ()


def read_roles(settings: Settings) -> Roles:
    """As in Paddle, a count or a list of either role asks for servers: by default, one."""
    asking = [name for name in ("server_num", "servers", "trainers") if settings.get(name)]
    if asking and settings.get("run_mode") == "collective":
        raise ValueError(
            f"{settings.sources[asking[0]]} disagrees with {settings.sources['run_mode']}; drop one"
        )
    if not asking and settings.get("run_mode") != "ps":
        return Roles()
    trainers, servers = (
        _listed(settings, *names) for names in [("trainers", "nprocs"), ("servers", "server_num")]
    )
    if shared := [f"{host}:{port}" for host, port in {*trainers} & {*servers} if port]:
        raise ValueError(f"{shared[0]} is both a trainer and a server; give each its own port")
    return Roles(len(servers) or settings.get("server_num", 1), trainers, servers)


def _listed(settings: Settings, name: str, count: str) -> Listed:
    listed: Listed = settings.get(name, ())
    if len(listed) > MAX_RANKS:
        raise ValueError(f"--{name} lists more than a host's limit of {MAX_RANKS}")
    if listed and settings.get(count, len(listed)) != len(listed):
        raise ValueError(
            f"{settings.sources[count]} disagrees with --{name}, which lists "
            f"{counted(len(listed), 'endpoint')}; give only one"
        )
    return listed
