"""The changes that the bootstrap makes to a rank's interpreter.

Each `_patch_*` function makes one change. Some rely on details of CPython, and any of them can be
blocked by the user's own start-up code, so each is installed separately. A patch that fails, at
installation or later, is skipped silently and never changes how the script runs or exits. The agent
then knows less, and at worst has only the rank's exit code and the end of its stderr.

`oarlock doctor` tries each patch out; see `launcher/patch_checks.py`. Under `python -v`, a patch
that fails prints its error.
"""

import _io
import _signal  # type: ignore[import-not-found]
import faulthandler
import gc
import os
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection

_FOLDER = os.path.dirname(__file__)
_SPAWN_FOLDER = os.path.join(os.path.dirname(_FOLDER), "spawn", "")
# While the script runs, the main thread's outermost frame has one of these names.
_MAIN_FRAME_NAMES = ("<module>", "_run_module_as_main")


class _State:
    """What the patches need to know about each other and about the script."""

    handles_forks = False  # a forked child lets go of the connection
    reports_crashes = False  # faulthandler writes to the connection on a fatal signal
    sees_exits = False  # a script that ends with SystemExit is noticed
    script_has_ended = False  # so nothing that is raised later is the script's failure
    has_patched_torch = False
    watches_torch = False
    watcher: "Any" = None  # see _watcher()
    exit_code = 0  # see exit_code()
    children: "Any" = None  # the module _oarlock_children


_state = _State()


def install_all(agent: "AgentConnection", children: "Any") -> None:
    """Install every patch that can be installed."""
    _state.children = children
    for patch in (
        _patch_fork,
        _patch_fatal_signals,
        _patch_sigurg,
        _patch_sigwinch,
        _patch_children,
        _patch_multiprocessing,
        _patch_excepthook,
        _patch_threading_shutdown,
        _patch_system_exit,
        _patch_terminal_size,
        _patch_debuggers,
        _patch_meta_path,
        _patch_gloo,
        _patch_torch_store,
        _patch_jax,
        _patch_torch_groups,
    ):
        try:
            patch(agent)
        except Exception as error:
            _log_failure(patch, error)


def exit_code() -> int:
    """Return the code that the rank is about to exit with if its script has failed, or else 0."""
    return _state.exit_code


def _log_failure(patch: "Any", error: Exception) -> None:
    if sys.flags.verbose:
        print(f"oarlock: {patch.__name__} failed: {error!r}", file=sys.stderr)


def _load(name: str) -> "Any":
    """Load a module of this folder, which is no longer on the path."""
    import importlib.util

    spec: Any = importlib.util.spec_from_file_location(name, os.path.join(_FOLDER, name + ".py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _patch_fork(agent: "AgentConnection") -> None:
    """Make a forked child let go of the connection, because the child is not the rank."""

    def disconnect() -> None:
        if not agent.close():
            return
        try:
            if _state.reports_crashes:
                faulthandler.disable()
            if not callable(_signal.getsignal(_signal.SIGWINCH)):  # That would be the script's own.
                faulthandler.unregister(_signal.SIGWINCH)
        except Exception as error:
            _log_failure(_patch_fork, error)

    os.register_at_fork(after_in_child=disconnect)
    _state.handles_forks = True


def _patch_fatal_signals(agent: "AgentConnection") -> None:
    """Send the Python stack to the agent when the rank crashes, for example with SIGSEGV."""
    if not _state.handles_forks:
        raise RuntimeError("the crash of a forked child would be taken for the rank's")
    faulthandler.enable(agent.descriptor)
    _state.reports_crashes = True


def _patch_sigurg(agent: "AgentConnection") -> None:
    """Send all threads' stacks on SIGURG. The handler runs safely, between two bytecodes.

    SIGURG and SIGWINCH are ignored by default, so asking for stacks can never kill a process.
    """
    dump_traceback = faulthandler.dump_traceback

    def send_stacks(*_: object) -> None:
        if agent.is_sending() or not agent.send("dumping"):
            return
        try:
            dump_traceback(agent.descriptor)
        except Exception as error:  # The agent gets no answer, and goes on to SIGWINCH.
            _log_failure(_patch_sigurg, error)
        else:
            agent.send("dumped")

    _signal.signal(_signal.SIGURG, send_stacks)
    _signal.siginterrupt(_signal.SIGURG, False)


def _patch_sigwinch(agent: "AgentConnection") -> None:
    """Send all threads' stacks on SIGWINCH, which works even inside a C call that is stuck."""
    faulthandler.register(_signal.SIGWINCH, agent.descriptor)


def _patch_children(agent: "AgentConnection") -> None:
    """Let the agent take the stacks of forked children."""
    os.register_at_fork(after_in_child=_state.children.start_after_fork)


def _patch_multiprocessing(agent: "AgentConnection") -> None:
    """Do the same for the children that multiprocessing spawns, if it has been imported by now."""
    if "multiprocessing.util" in sys.modules:
        _state.children.patch_multiprocessing()


def _patch_excepthook(agent: "AgentConnection") -> None:
    """Send the exception that ends the script to the agent, in place of printing it.

    The agent prints the traceback itself, once it knows whether this rank caused the job's failure
    or only suffered from it. If the user has a hook or has redirected stderr, the rank prints too.
    """
    previous_hook = sys.excepthook

    def excepthook(kind: "type[BaseException]", error: BaseException, traceback: "Any") -> None:
        try:
            is_uncaught = error is getattr(sys, "last_value", None)
            if is_uncaught and not _state.script_has_ended and _main_module_has_returned():
                agent_prints = previous_hook is sys.__excepthook__ and agent.receives_stderr()
                was_sent = _report_exception(agent, error, printed=not agent_prints)
                if was_sent and agent_prints:
                    return
        except Exception as failure:
            _log_failure(_patch_excepthook, failure)
        previous_hook(kind, error, traceback)

    sys.excepthook = excepthook


def _patch_threading_shutdown(agent: "AgentConnection") -> None:
    """Notice the end of the script, even if the script has replaced sys.excepthook.

    Python calls `threading._shutdown` as soon as the main module ends. That is before it joins
    threads and runs exit hooks, either of which may take for ever.
    """
    shutdown = threading._shutdown  # type: ignore[attr-defined]

    # launcher/failure/stacks.py knows this function by its name, and leaves it out of stacks.
    def catch_up_and_shut_down() -> None:
        try:
            _report_missed_exception(agent)
            # Unless exits are noticed, a script that called sys.exit(1) looks like a success here.
            succeeded = _state.sees_exits and not _state.script_has_ended
        except Exception as error:
            _log_failure(_patch_threading_shutdown, error)
            succeeded = False
        _state.script_has_ended = True
        try:
            shutdown()
        except BaseException as error:  # Python prints it, and this frame would only puzzle a user.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if succeeded:  # Exit hooks and a framework's teardown may yet take long.
            agent.send("finished")

    threading._shutdown = catch_up_and_shut_down  # type: ignore[attr-defined]


def _patch_system_exit(agent: "AgentConnection") -> None:
    """Tell the agent when and where the script exits with a code other than 0.

    No hook sees SystemExit end a program. But the interpreter then reads the exception's `code`,
    with no Python code running. So this replaces that attribute with a property that notices.
    """
    # A built-in class cannot be assigned to, but the collector gives away its real dictionary.
    members = gc.get_referents(vars(SystemExit))[0]
    slot = members["code"]

    def read_code(error: SystemExit) -> object:
        code = slot.__get__(error)
        try:
            is_read_by_interpreter = sys._getframe().f_back is None
            if is_read_by_interpreter:
                _report_exit(agent, error, _exit_status(code))
        except Exception as failure:
            _log_failure(_patch_system_exit, failure)
            _state.sees_exits = False
        return code

    members["code"] = property(read_code, slot.__set__, slot.__delete__)
    if SystemExit.code is slot:  # It has been read before, and Python has cached the lookup.
        if sys.version_info >= (3, 13):
            sys._clear_internal_caches()
        else:
            sys._clear_type_cache()
    if sys.version_info < (3, 12):
        _replace_sys_exit()
    _state.sees_exits = True


def _replace_sys_exit() -> None:
    """Make sys.exit build its exception. Before Python 3.12 it does not, so `code` is not read."""

    def exit(status: "Any" = None) -> None:
        try:
            if status is None:
                raise SystemExit()
            raise SystemExit(status)
        except SystemExit:
            raise  # Being caught is what gives the exception a traceback.

    # With the original's names, the function can still be pickled.
    exit.__module__ = "sys"
    exit.__qualname__ = "exit"
    sys.exit = exit  # type: ignore[assignment]


def _patch_terminal_size(agent: "AgentConnection") -> None:
    """Make stdin as wide as stdout, which leaves room for the rank's tag.

    Rank 0's stdin is the launcher's own terminal, and rich asks stdin for the width first.
    """
    size_of = os.get_terminal_size

    def get_terminal_size(descriptor: int = 1) -> os.terminal_size:
        size = size_of(descriptor)
        if descriptor == 0:
            for output in 1, 2:
                if os.isatty(output):
                    return size_of(output)
        return size

    if os.isatty(0):
        # With the original's names, the function can still be pickled.
        get_terminal_size.__module__ = "os"
        get_terminal_size.__qualname__ = "get_terminal_size"
        os.get_terminal_size = get_terminal_size


def _patch_debuggers(agent: "AgentConnection") -> None:
    """Make debuggers borrow the launcher's terminal, if `bdb` has been imported by now."""
    if "bdb" not in sys.modules:
        return
    _load("_oarlock_debugger").install(agent, sys.modules["bdb"].Bdb)


def _find_and_patch(name: str, path: "Any", patch: "Any", agent: "AgentConnection") -> "Any":
    """Return the usual spec of a module, with a loader that installs a patch afterwards."""
    from importlib.machinery import PathFinder

    spec: Any = PathFinder.find_spec(name, path)

    def exec_module(module: "Any") -> None:
        del spec.loader.exec_module
        spec.loader.exec_module(module)
        try:
            patch(agent)
        except Exception as error:
            _log_failure(patch, error)

    spec.loader.exec_module = exec_module
    return spec


def _patch_meta_path(agent: "AgentConnection") -> None:
    """Act on the imports of PyTorch, Paddle, JAX, multiprocessing and mpi4py."""
    sys.meta_path.insert(0, _ImportWatcher(agent))


def _patch_gloo(agent: "AgentConnection") -> None:
    """With --replace-gloo, refuse to use Gloo if PyTorch has not loaded its replacement."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    if hasattr(c10d, "ProcessGroupGloo") and os.environ.get("OARLOCK_REPLACE_GLOO") == "1":
        _load("_oarlock_gloo").install(c10d)


def _patch_torch_store(agent: "AgentConnection") -> None:
    """Let the agent serve PyTorch's TCPStore, if PyTorch has defined that class by now."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    if c10d is None or _state.has_patched_torch:
        return
    _state.has_patched_torch = True
    _load("_oarlock_torch").install(agent, c10d)


def _patch_jax(agent: "AgentConnection") -> None:
    """Let the script choose the port of JAX's coordinator, if JAX has been imported by now."""
    if "jax._src.distributed" in sys.modules:
        _load("_oarlock_jax").install(sys.modules["jax._src.distributed"].State)


def _patch_torch_groups(agent: "AgentConnection") -> None:
    """Let the agent see PyTorch's collective calls, if PyTorch has been imported by now."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    if c10d is None or _state.watches_torch:
        return
    _state.watches_torch = True
    _load("_oarlock_flight_recorder").install(_watcher(agent), c10d)


def _watcher(agent: "AgentConnection") -> "Any":
    """Return the one Watcher that all frameworks share. It is loaded with the first of them."""
    if _state.watcher is None:
        _state.watcher = _load("_oarlock_watch").Watcher(agent)
    return _state.watcher


class _ImportWatcher:
    """An import finder that learns what is about to be imported. It finds only what it patches."""

    def __init__(self, agent: "AgentConnection") -> None:
        self._agent = agent

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        try:
            # Paddle replaces faulthandler's signal handlers as it loads. So remove ours first and
            # install them again afterwards: a crash then gets both the Python line and Paddle's
            # own trace.
            if name == "paddle.base.libpaddle" and _state.reports_crashes:
                faulthandler.disable()
            elif name == "paddle.distributed" and _state.reports_crashes and self._agent.is_open():
                faulthandler.enable(self._agent.descriptor)
            elif name == "torch.distributed.distributed_c10d":
                _patch_gloo(self._agent)
                _patch_torch_store(self._agent)
                _patch_torch_groups(self._agent)
            elif name == "mpi4py" and self._agent.rank == "0":
                _warn_about_mpi4py()
            elif name == "bdb":
                return _find_and_patch(name, path, _patch_debuggers, self._agent)
            elif name == "jax._src.distributed":
                return _find_and_patch(name, path, _patch_jax, self._agent)
            elif name == "multiprocessing.util":
                return _find_and_patch(name, path, _patch_multiprocessing, self._agent)
        except Exception as error:
            _log_failure(_patch_meta_path, error)
        return None


def _warn_about_mpi4py() -> None:
    """Warn that a script written for mpirun is about to run as unconnected copies."""
    importer = sys._getframe(2)
    while importer.f_back and importer.f_code.co_filename.startswith("<frozen importlib"):
        importer = importer.f_back
    # Installed libraries import mpi4py only to find out whether they run under MPI.
    is_library = "-packages/" in importer.f_code.co_filename
    if os.environ.get("WORLD_SIZE", "1") != "1" and not is_library:
        print(
            "oarlock: warning: only mpirun connects mpi4py, so each rank is alone in "
            "MPI.COMM_WORLD; use oarlock.init() instead (see docs/migrating.md)",
            file=sys.stderr,
        )


def _main_module_has_returned() -> bool:
    """Return whether the caller runs because the script is over.

    Being called does not prove that: libraries also call sys.excepthook to log an error, and an
    interactive interpreter carries on after one.
    """
    outermost = sys._getframe()
    while outermost.f_back:
        outermost = outermost.f_back
    on_main_thread = threading.current_thread() is threading.main_thread()
    is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
    script_is_running = outermost.f_code.co_name in _MAIN_FRAME_NAMES
    return on_main_thread and not script_is_running and not is_interactive


def _report_exception(agent: "AgentConnection", error: BaseException, printed: bool) -> bool:
    """Tell the agent that this exception ended the script. Return False if it was not told."""
    _state.script_has_ended = True
    # After KeyboardInterrupt, Python ends itself with SIGINT instead of an exit code.
    if isinstance(error, Exception) and agent.is_open():
        _state.exit_code = 1
    when = time.monotonic()
    return agent.send("raised", when, *_exception_fields(error), int(printed), wait=True)


def _report_missed_exception(agent: "AgentConnection") -> None:
    """Report the exception that ended the script, if it went to a hook other than ours."""
    traceback = getattr(sys, "last_traceback", None)
    if not traceback or _state.script_has_ended or not _main_module_has_returned():
        return
    # Debuggers and test runners also set sys.last_traceback, for exceptions that were caught.
    outermost = traceback.tb_frame
    if outermost.f_back is not None or outermost.f_code.co_name not in _MAIN_FRAME_NAMES:
        return
    from opcode import opname

    # A frame that an error ends stops where that was raised, or where a handler passed it on.
    code, stop = outermost.f_code.co_code, outermost.f_lasti
    instruction = opname[code[stop]], code[stop + 1]
    was_passed_on = instruction[0] == "RERAISE" or instruction == ("RAISE_VARARGS", 0)
    if was_passed_on or stop == traceback.tb_lasti:
        _report_exception(agent, sys.last_value or BaseException(), printed=True)


def _report_exit(agent: "AgentConnection", error: SystemExit, status: int) -> None:
    """Tell the agent about this exit, if it ends the script with a failure."""
    if not status or _state.script_has_ended or not _main_module_has_returned():
        return
    _state.script_has_ended = True
    if agent.is_open():
        _state.exit_code = status
    fields = [time.monotonic(), status, _place_of_exit(error)]
    if isinstance(error.__context__, Exception):  # The script exits from an `except` block.
        fields += _exception_fields(error.__context__)
    agent.send("exiting", *fields, wait=True)


def _exit_status(code: object) -> int:
    """Return the status that a process ends with after sys.exit(code)."""
    if code is None:
        return 0
    if isinstance(code, int):
        return code & 0xFF
    return 1


def _place_of_exit(error: SystemExit) -> str:
    """Return the FILE:LINE that called sys.exit() or exit(), or "" if that is not known."""
    traceback = error.__traceback__
    if not traceback:
        return ""
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    while frame.f_globals.get("__name__") in (__name__, "_sitebuiltins"):
        if not frame.f_back:
            return ""
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _exception_fields(error: BaseException) -> "list[str]":
    """Return the exception's summary, the summary of the first in its chain, and its traceback."""
    first = error
    seen = set()
    while id(first) not in seen:
        seen.add(id(first))
        first = first.__cause__ or first.__context__ or first
    return [_summarise(error), _summarise(first), _format_traceback(error)]


def _summarise(error: BaseException) -> str:
    """Return "Type: message", as in the last line of a traceback."""
    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        name = f"{kind.__module__}.{name}"
    try:
        message = str(error).strip()
    except Exception:
        return name
    if message:
        return f"{name}: {message}"
    return name


def _format_traceback(error: BaseException) -> str:
    """Return the text that Python would print, without the frames that spawn() adds."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_SPAWN_FOLDER):
        frames = frames.tb_next
    if frames is not error.__traceback__:
        # The function may come from a notebook, and only this module finds a cell's source.
        import traceback

        return "".join(traceback.format_exception(type(error), error, frames))

    stderr = sys.stderr
    sys.stderr = captured = _io.StringIO()
    try:
        sys.__excepthook__(type(error), error, error.__traceback__)
        return captured.getvalue()
    finally:
        sys.stderr = stderr
