"""Start, watch and connect the processes of a multi-process job."""

__version__ = "0.2.0"

# Defining this here spares every rank the import of `typing`.
TYPE_CHECKING = False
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
    from oarlock.kernels.p2p import MessageInfo
    from oarlock.kernels.tasks import Task
    from oarlock.kernels.world import init
    from oarlock.launcher.spawn.api import spawn
    from oarlock.launcher.spawn.job import Job
    from oarlock.pool.api import Pool
    from oarlock.pool.variables import namespace
    from oarlock.recovery.api import recover
    from oarlock.rendezvous.api import Store

__all__ = [
    "CollectiveMismatch",
    "CollectiveTimeout",
    "Error",
    "Group",
    "Job",
    "JobTimeout",
    "MessageInfo",
    "ParallelEnv",
    "PeerLost",
    "Pool",
    "RankFailed",
    "Store",
    "Task",
    "init",
    "namespace",
    "recover",
    "spawn",
]

# A public name's module is imported when the name is first used, so `import oarlock` stays fast.
_MODULE_OF = {
    "CollectiveMismatch": "errors",
    "CollectiveTimeout": "errors",
    "Error": "errors",
    "Group": "kernels.group",
    "Job": "launcher.spawn.job",
    "JobTimeout": "errors",
    "MessageInfo": "kernels.p2p",
    "ParallelEnv": "env.parallel",
    "PeerLost": "errors",
    "Pool": "pool.api",
    "RankFailed": "errors",
    "Store": "rendezvous.api",
    "Task": "kernels.tasks",
    "init": "kernels.world",
    "recover": "recovery.api",
    "namespace": "pool.variables",
    "spawn": "launcher.spawn.api",
}

# Type checkers must not see `__getattr__`, or they would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        path = f"oarlock.{_MODULE_OF[name]}"
        try:
            if name in ("init", "Pool", "Store", "spawn"):
                # These look like a part of the call, and some imports do not survive an interrupt.
                from oarlock.interrupts import defer

                module = defer(__import__)(path, fromlist=[name])
            else:
                module = __import__(path, fromlist=[name])
        except Exception as error:
            from oarlock.paths import blame_shadowing_file

            blame_shadowing_file(error)
            raise
        value = getattr(module, name)
        globals()[name] = value
        return value


def load_ipython_extension(shell: object) -> None:
    """IPython calls this for `%load_ext oarlock`."""
    from oarlock.notebook.magics import magics_of

    magics_of(shell).load()


def unload_ipython_extension(shell: object) -> None:
    from oarlock.notebook.magics import magics_of

    magics_of(shell).unload()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
