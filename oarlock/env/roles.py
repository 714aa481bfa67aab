"""How many trainers and parameter servers a host runs, and at which endpoints."""

from typing import NamedTuple

from oarlock.env.cluster import Cluster
from oarlock.env.settings import Settings
from oarlock.env.values import MAX_RANKS
from oarlock.text import counted

Listed = tuple[tuple[str, int | None], ...]  # an address, and a port unless any will do


class Roles(NamedTuple):
    servers: int = 0
    listed_trainers: Listed = ()
    listed_servers: Listed = ()


def read_roles(settings: Settings, cluster: Cluster | None) -> Roles:
    """As in Paddle, a count or a list of either role asks for servers: by default, one."""
    asking = [name for name in ("server_num", "servers", "trainers") if name in settings.sources]
    if asking and settings.get("run_mode") == "collective":
        raise ValueError(
            f"{settings.sources[asking[0]]} disagrees with {settings.sources['run_mode']}; drop one"
        )
    if not asking and settings.get("run_mode") != "ps":
        return Roles()
    for count in "server_num", "nprocs":
        if settings.get(count) == 0 and not cluster:
            raise ValueError(f"{settings.sources[count]}: a lone host needs from 1 to {MAX_RANKS}")
    trainers, servers = settings.get("trainers", ()), settings.get("servers", ())
    if shared := [f"{host}:{port}" for host, port in {*trainers} & {*servers} if port]:
        raise ValueError(f"{shared[0]} is both a trainer and a server; give each its own port")
    own = cluster.own_address if cluster else ""
    roles = Roles(
        settings.get("server_num", 1),
        _listed(settings, "trainers", "nprocs", own),
        _listed(settings, "servers", "server_num", own),
    )
    if servers:
        return roles._replace(servers=len(roles.listed_servers))
    return roles._replace(servers=0) if _pod_has_only(settings, cluster, "TRAINER") else roles


def trainer_count(settings: Settings, cluster: Cluster | None, roles: Roles) -> int | None:
    """None unless the roles decide it."""
    if settings.get("trainers"):
        return len(roles.listed_trainers)
    return 0 if _pod_has_only(settings, cluster, "SERVER") else None


def _pod_has_only(settings: Settings, cluster: Cluster | None, role: str) -> bool:
    """A PaddleJob gives each pod the count of one role."""
    sources = [settings.sources[n] for n in ("server_num", "nprocs") if n in settings.sources]
    return bool(cluster) and [s.partition("=")[0] for s in sources] == [f"PADDLE_{role}_NUM"]


def _listed(settings: Settings, name: str, count: str, own: str) -> Listed:
    """Those at this host's address, where the job has several."""
    listed = tuple(each for each in settings.get(name, ()) if own in ("", each[0]))
    if len(listed) > MAX_RANKS:
        raise ValueError(f"--{name} lists more than a host's limit of {MAX_RANKS}")
    if settings.get(name) and settings.get(count, len(listed)) != len(listed):
        raise ValueError(
            f"{settings.sources[count]} disagrees with --{name}, which lists "
            f"{counted(len(listed), 'endpoint')} here; give only one"
        )
    return listed
