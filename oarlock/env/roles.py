"""Decides how many trainers and parameter servers this host runs, and at which endpoints."""

from typing import NamedTuple

from oarlock.env.cluster import Cluster
from oarlock.env.settings import Settings
from oarlock.env.values import MAX_RANKS, Endpoint
from oarlock.errors import SettingError
from oarlock.text import counted

_COUNTS = ("server_num", "nprocs")


class Roles(NamedTuple):
    """A host's number of parameter servers, and the endpoints that the user listed for it."""

    servers: int = 0
    listed_trainers: tuple[Endpoint, ...] = ()
    listed_servers: tuple[Endpoint, ...] = ()


def read_roles(settings: Settings, cluster: Cluster | None) -> Roles:
    """Return this host's roles. The host of a parameter-server job has one server by default."""
    if not _wants_servers(settings):
        return Roles()
    for count in _COUNTS:
        if settings.get(count) == 0 and not cluster:
            raise settings.sources[count].error(f"a lone host needs from 1 to {MAX_RANKS}")
    all_servers = set(settings.get("servers", ()))
    for host, port in settings.get("trainers", ()):
        if port and (host, port) in all_servers:
            problem = f"{host}:{port} is both a trainer and a server"
            raise SettingError(problem, "give each its own port", option="trainers")

    listed_trainers = _listed_here(settings, cluster, "trainers", count="nprocs")
    listed_servers = _listed_here(settings, cluster, "servers", count="server_num")
    if all_servers:
        servers = len(listed_servers)
    elif _is_pod_with_only("PADDLE_TRAINER_NUM", settings, cluster):
        servers = 0
    else:
        servers = settings.get("server_num", 1)
    return Roles(servers, listed_trainers, listed_servers)


def trainer_count(settings: Settings, cluster: Cluster | None, roles: Roles) -> int | None:
    """Return this host's number of trainers if its roles decide that, and otherwise None."""
    if settings.get("trainers"):
        return len(roles.listed_trainers)
    if _is_pod_with_only("PADDLE_SERVER_NUM", settings, cluster):
        return 0
    return None


def _wants_servers(settings: Settings) -> bool:
    """Say whether the job has servers. As in Paddle, a count or a list of either role asks so."""
    for setting in ("server_num", "servers", "trainers"):
        if setting in settings.sources:
            if settings.get("run_mode") == "collective":
                raise settings.sources[setting].conflict(settings.sources["run_mode"], "drop one")
            return True
    return bool(settings.get("run_mode") == "ps")


def _is_pod_with_only(variable: str, settings: Settings, cluster: Cluster | None) -> bool:
    """Say whether `variable` is the only count given. A PaddleJob gives each pod only one role."""
    given = [settings.sources[count].name for count in _COUNTS if count in settings.sources]
    return cluster is not None and given == [variable]


def _listed_here(
    settings: Settings, cluster: Cluster | None, role: str, count: str
) -> tuple[Endpoint, ...]:
    """Return this host's endpoints from the setting `role`, which the setting `count` must fit."""
    listed: tuple[Endpoint, ...] = settings.get(role, ())
    if not listed:
        return ()
    if cluster and cluster.own_address:
        listed = tuple((host, port) for host, port in listed if host == cluster.own_address)
    flag = f"--{role}"
    if len(listed) > MAX_RANKS:
        problem = f"{flag} lists more than a host's limit of {MAX_RANKS}"
        raise SettingError(problem, option=role, flags=(flag,))
    if settings.get(count, len(listed)) != len(listed):
        source = settings.sources[count]
        raise SettingError(
            f"{source} disagrees with {flag}, which lists {counted(len(listed), 'endpoint')} here",
            "give only one",
            source.option,
            (*source.flags, flag),
        )
    return listed
