"""The template's own side: it imports the modules, and then forks a rank whenever the agent asks.

The bootstrap calls `serve` before Python has looked at the script. So a new rank only has to return
from it, and the interpreter runs the script, and later exits, exactly as it always does.

The agent's side is in `ranks/template.py`. They exchange marshalled values, one in each packet:

1. The agent sends a dict with the keys "modules", "varying", "caller" and "restart_can_follow".
   The template answers "" once it has imported the modules, or else its reason for refusing.
2. For each rank, the agent sends `(variables, address, restart_can_follow)`, along with the rank's
   stdin, stdout and stderr and the pipe that lets it start, and its socket for MPI if it has one.
   The template answers with the pid, or else with the reason why it cannot fork.
"""

import atexit
import contextlib
import gc
import importlib
import io
import marshal
import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from oarlock import limits
from oarlock.launcher.preload.audit import Audit, script_before_import

MAX_MESSAGE = 1 << 20
_DESCRIPTORS_PER_RANK = 5
_LONGEST_REFUSAL = 1000  # characters
_NO_COLLECTIONS = 1 << 30  # a threshold that the garbage collector never reaches
# oarlock.init() would import these in every rank.
_COLLECTIVE_MODULES = ("oarlock.kernels.world", "oarlock.kernels.backends.shm.backend")


class _ForkRequest(NamedTuple):
    """What the agent sends for each rank."""

    variables: dict[str, str | None]  # the varying ones; None stands for a variable that is unset
    address: str  # for the rank's bootstrap
    restart_can_follow: bool  # whether the job has a restart left


def serve(descriptor: int, exit_code: Callable[[], int]) -> str:
    """Act as the template. Each new rank returns from here, with the address for its bootstrap.

    In a rank, `exit_code` must return the code that a failed script exits with, or else 0.
    """
    exit_hook = _LastExitHook(exit_code)
    atexit.register(exit_hook.run)  # The first hook to be registered is the last to run.
    with socket.socket(fileno=descriptor) as agent, _refusing_on_errors(agent):
        agent.set_inheritable(False)
        settings: dict[str, Any] = marshal.loads(agent.recv(MAX_MESSAGE))
        before_imports = {name: os.environ.get(name) for name in settings["varying"]}
        audit = Audit(before_imports.keys(), partial(_refuse, agent))
        with _script_path_and_argv(settings["caller"]), _collector_paused():
            audit.load(settings["modules"])
            _import_collectives_if_needed()
        if settings["restart_can_follow"]:
            exit_hook.remember_open_files()
        exit_hook.prepare_quick_exit()
        # Collections in a rank would otherwise copy every page that holds one of these objects.
        gc.freeze()
        _answer(agent, refusal="")
        request, descriptors = _fork_ranks(agent)

    # Only a new rank gets here.
    _take_over_descriptors(descriptors[:4])
    _set_variables(request.variables, before_imports)
    if descriptors[4:]:
        os.environ["PMI_FD"] = str(descriptors[4])
    exit_hook.restart_can_follow = request.restart_can_follow
    audit.adapt_to_rank()
    return request.address


def _answer(agent: socket.socket, refusal: str) -> None:
    # Each rank would print again whatever the imports have left in these buffers.
    sys.stdout.flush()
    sys.stderr.flush()
    agent.send(marshal.dumps(refusal))


def _refuse(agent: socket.socket, reason: str) -> NoReturn:
    with contextlib.suppress(OSError):  # The agent may have stopped waiting.
        _answer(agent, reason[:_LONGEST_REFUSAL])
    os._exit(1)


@contextlib.contextmanager
def _refusing_on_errors(agent: socket.socket) -> Iterator[None]:
    """Tell the agent why the machine does not let the template work, as when it cannot fork."""
    try:
        yield
    except OSError as error:
        _refuse(agent, str(limits.explain(error) or error))


@contextlib.contextmanager
def _script_path_and_argv(caller: tuple[list[str], list[str]] | None) -> Iterator[None]:
    """Let the imports see the sys.path and sys.argv that they would see in the script.

    `caller` holds those of the program that called spawn(), and its sys.path stays in place.
    Otherwise the script's folder is added only for now, because Python adds it itself later.
    """
    argv = sys.argv[:]
    folder = None
    if caller:
        sys.path[:], sys.argv[:] = caller
    elif not getattr(sys.flags, "safe_path", False):
        folder = _script_folder()
        sys.path.insert(0, folder)
    yield
    if folder is not None and folder in sys.path:
        sys.path.remove(folder)
    sys.argv[:] = argv


def _script_folder() -> str:
    if sys.argv[0] == "-m":
        return os.getcwd()
    return os.path.dirname(os.path.realpath(sys.argv[0]))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause garbage collection, because imports make little garbage and the search is slow."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_NO_COLLECTIONS)
    yield
    if gc.get_threshold()[0] == _NO_COLLECTIONS:  # Otherwise a module has chosen its own.
        gc.set_threshold(*thresholds)


def _import_collectives_if_needed() -> None:
    """Preload oarlock's collectives, if the script uses oarlock and NumPy is loaded anyway."""
    if "numpy" in sys.modules and script_before_import("oarlock") is not None:
        with contextlib.suppress(Exception):  # Each rank will meet the error again, and report it.
            for name in _COLLECTIVE_MODULES:
                importlib.import_module(name)


def _fork_ranks(agent: socket.socket) -> tuple[_ForkRequest, list[int]]:
    """Fork a rank for each request. Each rank returns its request and the descriptors with it.

    The template never returns. It exits when the agent closes the socket.
    """
    while True:
        message, descriptors, _, _ = socket.recv_fds(agent, MAX_MESSAGE, _DESCRIPTORS_PER_RANK)
        if not message:
            os._exit(0)
        is_rank = _fork_child_of_agent(agent)
        if is_rank:
            return _ForkRequest(*marshal.loads(message)), descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_child_of_agent(agent: socket.socket) -> bool:
    """Fork a rank and send its pid to the agent. Return True in the rank, False in the template.

    The rank is forked by an intermediate process that exits at once. The agent is a subreaper, so
    the orphaned rank becomes its child, like a rank that it has started itself.
    """
    pid_reader, pid_writer = os.pipe()
    intermediate = os.fork()
    if intermediate:
        os.waitpid(intermediate, 0)
        os.close(pid_writer)
        agent.send(os.read(pid_reader, 64))
        os.close(pid_reader)
        return False

    rank = os.fork()
    if rank:
        os.setpgid(rank, rank)
        os.write(pid_writer, marshal.dumps(rank))
        os._exit(0)

    os.close(pid_writer)
    os.close(pid_reader)
    return True


def _take_over_descriptors(descriptors: Sequence[int]) -> None:
    """Wait until the agent knows of this rank, and then switch to the rank's standard streams."""
    *streams, agent_pipe = descriptors
    # The pipe stays open: through it, the kernel kills the rank if the agent dies.
    if not os.read(agent_pipe, 1):
        os._exit(1)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)


def _set_variables(
    variables: Mapping[str, str | None], before_imports: Mapping[str, str | None]
) -> None:
    for name, value in variables.items():
        if name in before_imports and os.environ.get(name) != before_imports[name]:
            continue  # An import has set this variable, and would have in a fresh rank too.
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class _LastExitHook:
    """Ends a failed rank at once if a restart is waiting for it, and lets any other shut down."""

    def __init__(self, exit_code: Callable[[], int]) -> None:
        self.restart_can_follow = False
        self._exit_code = exit_code
        # A hook that is older than this one runs after it. Coverage.py has such a hook.
        self._is_last = atexit._ncallbacks() == 0
        self._frozen_files: weakref.WeakSet[io.IOBase] = weakref.WeakSet()
        # Frozen objects are never finalised, and neither are the files that they refer to.
        self._begin_exit: Callable[[], None] = gc.unfreeze
        self._flush_c_streams: Callable[[], None] = lambda: None

    def prepare_quick_exit(self) -> None:
        with contextlib.suppress(ImportError):  # Its C part was not built for this Python.
            from oarlock.launcher.preload import _exit
            from oarlock.launcher.preload.ending import QuickExit

            self._begin_exit = QuickExit().begin
            self._flush_c_streams = _exit.flush_streams

    def remember_open_files(self) -> None:
        """Note the files that exist before gc.freeze(), which hides them from the collector."""
        self._frozen_files.update(_file_objects())

    def run(self) -> None:
        code = self._exit_code()
        if code and self.restart_can_follow and self._is_last:
            # Taking a framework's modules apart would be most of the time that the restart takes.
            for file in *_file_objects(), *self._frozen_files, sys.stdout, sys.stderr:
                with contextlib.suppress(Exception):
                    file.flush()
            self._flush_c_streams()
            os._exit(code)
        self._begin_exit()


def _file_objects() -> list[io.IOBase]:
    base = io.IOBase.__mro__[1]  # The class written in C is much quicker to test for than the ABC.
    return [item for item in gc.get_objects() if issubclass(type(item), base)]
