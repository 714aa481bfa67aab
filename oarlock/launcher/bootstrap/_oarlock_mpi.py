"""Connects mpi4py to the job at the moment when a script imports it.

MPI's variables make other frameworks think that mpirun has started them. So a Python gets them
only now, when it is also known which MPI it has loaded. The other end is `agent/mpi_service.py`.
"""

import atexit
import contextlib
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection

_ADDRESS_VARIABLES = "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE"
_SHARED_MEMORY = "/dev/shm/sm_segment.", "/dev/shm/vader_segment.", "/dev/shm/mpich_shm_"
# Each of these modules connects the ranks without MPI.
_FRAMEWORKS = "torch", "paddle", "oarlock.kernels.world"


def find_spec(
    name: str, path: "Any", agent: "AgentConnection", exit_code: "Callable[[], int]"
) -> "Any":
    """Return the spec of mpi4py's extension, with a loader that first asks for the variables."""
    # mpi4py has a finder of its own, which chooses among its builds for several MPIs.
    finders = [each for each in sys.meta_path if getattr(each, "agent", None) is not agent]
    specs = (each.find_spec(name, path) for each in finders if hasattr(each, "find_spec"))
    spec: Any = next(filter(None, specs), None)
    if spec is None or not spec.origin.endswith(".so"):
        return spec
    loader = spec.loader
    connection: dict[str, str | None] = {}

    def create_module(spec: "Any") -> "Any":
        del loader.create_module
        connection.update(_connect(agent, spec.origin))
        return loader.create_module(spec)

    def exec_module(module: "Any") -> None:
        del loader.exec_module
        has_launcher = any(name in os.environ for name in _ADDRESS_VARIABLES)
        mapped_before = _mapped_files()
        loader.exec_module(module)
        if "PMI_FD" in os.environ:
            _report_finalize(module, agent)
        if module.Is_initialized():
            _forget_launcher(connection)
        if has_launcher:
            _abort_after_failure(module, exit_code)
        elif module.Is_initialized() and module.COMM_WORLD.Get_size() == 1:
            _unlink_shared_memory(set(_mapped_files()).difference(mapped_before))

    loader.create_module = create_module
    loader.exec_module = exec_module
    return spec


def _connect(agent: "AgentConnection", extension: str) -> "dict[str, str | None]":
    """Set the variables with which MPI will find the agent, and return them."""
    try:
        addresses = [os.environ.get(name, "") for name in _ADDRESS_VARIABLES]
        libraries = _libraries_of(extension)
        lists = "\n".join(addresses), "\n".join(libraries)
        line = agent.open_line("mpi", *lists, _bystander(), _import_starts_mpi())
        text = b""
        while not text.endswith(b"\n"):
            data = line.recv(1 << 16)
            if not data:
                raise ConnectionResetError
            text += data
    except (OSError, ImportError):  # The job is over, or the import is about to fail by itself.
        return {}
    changes: dict[str, str | None] | str = marshal.loads(bytes.fromhex(text.decode()))
    if isinstance(changes, str):
        line.close()
        raise RuntimeError(f"oarlock cannot connect MPI: {changes}")
    if changes.get("PMI_FD") == "":
        changes["PMI_FD"] = str(line.detach())
    line.close()
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        elif name == "FI_PROVIDER_PATH" and name in os.environ:  # mpi4py makes a guess of its own.
            os.environ[name] = value + os.pathsep + os.environ[name]
        elif name not in os.environ or not name.startswith(("OMPI_MCA_", "I_MPI_SHM_")):
            os.environ[name] = value  # The script may have made such a setting itself by now.
    return changes


def _import_starts_mpi() -> bool:
    setting = getattr(getattr(sys.modules["mpi4py"], "rc", None), "initialize", True)
    text = os.environ.get("MPI4PY_RC_INITIALIZE") or str(setting)
    return text.lower() not in ("0", "false", "no", "off", "n", "f")


def _unlink_shared_memory(mapped: "set[str]") -> None:
    """A lone rank shares these files with nobody, and its MPI may never remove them."""
    for path in mapped:
        if path.startswith(_SHARED_MEMORY):
            with contextlib.suppress(OSError):
                os.unlink(path)


def _bystander() -> str:
    """Name the importer if it is an installed library in a job that has other collectives.

    Such a library often imports mpi4py only to see whether mpirun has started it, and may do so on
    some ranks only. MPI_Init would then wait for the rest.
    """
    if not any(name in sys.modules for name in _FRAMEWORKS):
        return ""
    frame: Any = sys._getframe()
    while frame.f_back and _package_of(frame) in (__name__, "importlib", "mpi4py"):
        frame = frame.f_back
    package = _package_of(frame)
    main = getattr(sys.modules["__main__"], "__package__", None) or ""
    if package in ("__main__", main.partition(".")[0], "oarlock"):
        return ""
    if "-packages/" not in frame.f_code.co_filename:
        return ""
    return package


def _package_of(frame: "Any") -> str:
    name: str = frame.f_globals.get("__name__", "")
    if name.startswith("_frozen_importlib"):  # It has this name until a script imports importlib.
        return "importlib"
    return name.partition(".")[0]


def _libraries_of(extension: str) -> "list[str]":
    """Load the extension without running it, and return the libraries that this process has."""
    import _ctypes

    _ctypes.dlopen(extension, sys.getdlopenflags())
    return [path for path in _mapped_files() if ".so" in path]


def _mapped_files() -> "list[str]":
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        paths = [os.fsdecode(line.split(None, 5)[-1].rstrip(b"\n")) for line in maps]
        return list(dict.fromkeys(paths))
    return []


def _forget_launcher(connection: "dict[str, str | None]") -> None:
    """Let a child that imports mpi4py run on its own. It would otherwise claim to be this rank."""
    for name in connection:
        if name.startswith(("PMI_FD", "PMIX_", "OMPI_MCA_ess", "OMPI_MCA_schizo")):
            os.environ.pop(name, None)


def _report_finalize(mpi: "Any", agent: "AgentConnection") -> None:
    """MPICH tells of MPI_Finalize only from an exit hook, which `os._exit` skips."""
    finalize = mpi.Finalize

    def Finalize() -> None:
        finalize()
        agent.send("finalized")

    Finalize.__doc__ = finalize.__doc__
    Finalize.__module__, Finalize.__qualname__ = mpi.__name__, "Finalize"
    mpi.Finalize = Finalize


def _abort_after_failure(mpi: "Any", exit_code: "Callable[[], int]") -> None:
    """Have a failed script end in MPI_Abort. MPI_Finalize would wait for ranks that wait for it."""
    pid = os.getpid()

    def choose_ending() -> None:
        if exit_code() and os.getpid() == pid:
            mpi._set_abort_status(exit_code())

    atexit.register(choose_ending)
