"""Start, watch and connect the processes of a multi-process job."""

__version__ = "0.1.0"

TYPE_CHECKING = False  # spares every rank the import of `typing`
if TYPE_CHECKING:
    from oarlock.env.parallel import ParallelEnv
    from oarlock.errors import (
        CollectiveMismatch,
        CollectiveTimeout,
        Error,
        JobTimeout,
        PeerLost,
        RankFailed,
    )
    from oarlock.kernels.group import Group
    from oarlock.kernels.tasks import Task
    from oarlock.kernels.world import init
    from oarlock.launcher.spawn.api import spawn
    from oarlock.launcher.spawn.job import Job
    from oarlock.rendezvous.api import Store

__all__ = [
    "CollectiveMismatch",
    "CollectiveTimeout",
    "Error",
    "Group",
    "Job",
    "JobTimeout",
    "ParallelEnv",
    "PeerLost",
    "RankFailed",
    "Store",
    "Task",
    "init",
    "spawn",
]

_HOMES = {
    "CollectiveMismatch": "errors",
    "CollectiveTimeout": "errors",
    "Error": "errors",
    "Group": "kernels.group",
    "Job": "launcher.spawn.job",
    "JobTimeout": "errors",
    "ParallelEnv": "env.parallel",
    "PeerLost": "errors",
    "RankFailed": "errors",
    "Store": "rendezvous.api",
    "Task": "kernels.tasks",
    "init": "kernels.world",
    "spawn": "launcher.spawn.api",
}

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        globals()[name] = getattr(__import__(f"oarlock.{_HOMES[name]}", fromlist=[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
