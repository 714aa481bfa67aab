"""Start, watch and connect the processes of a multi-process job."""

__version__ = "0.1.0"

TYPE_CHECKING = False  # spares every rank the import of `typing`
if TYPE_CHECKING:
    from oarlock.env.parallel import ParallelEnv
    from oarlock.errors import CollectiveMismatch, CollectiveTimeout, Error, PeerLost
    from oarlock.kernels.group import Group
    from oarlock.kernels.world import init
    from oarlock.rendezvous.store import Store

__all__ = [
    "CollectiveMismatch",
    "CollectiveTimeout",
    "Error",
    "Group",
    "ParallelEnv",
    "PeerLost",
    "Store",
    "init",
]

_HOMES = {
    "CollectiveMismatch": "errors",
    "CollectiveTimeout": "errors",
    "Error": "errors",
    "Group": "kernels.group",
    "ParallelEnv": "env.parallel",
    "PeerLost": "errors",
    "Store": "rendezvous.store",
    "init": "kernels.world",
}

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        globals()[name] = getattr(__import__(f"oarlock.{_HOMES[name]}", fromlist=[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
