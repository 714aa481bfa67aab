"""Runs first in every Python rank, tells the agent how the rank fails, and otherwise stays unseen.

The rank may be another interpreter without oarlock, so this uses only the standard library and
no recent syntax. A message is a line: @, a word, and fields in hexadecimal. Other lines on the
socket are faulthandler's.
"""

import _io
import _signal  # type: ignore[import-not-found]  # `signal` and `socket` take milliseconds to import
import _socket
import faulthandler
import gc
import os
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_SPAWN = os.path.join(os.path.dirname(_FOLDER), "spawn", "")
_LONGEST_TEXT = 100_000
_OUTERMOST = ("<module>", "_run_module_as_main")


class Link:
    """The connection to the agent."""

    exit_code = 0  # of this process, once its script has failed

    def __init__(self, rank: str, stderr_inode: str, path: str) -> None:
        connection = _socket.socket(_socket.AF_UNIX)
        connection.connect(path)
        self.descriptor = connection.detach()
        self.rank = rank
        self.finished = False  # the main module has ended, and the agent knows how
        self._inode = os.fstat(self.descriptor).st_ino
        self._stderr_inode = int(stderr_inode)
        self._sending = threading.Lock()
        self.send("hello", rank)

    def is_open(self) -> bool:
        return _is_open(self.descriptor, self._inode)  # a script may close what it does not know

    def send(self, word: str, *fields: object, wait: bool = False) -> bool:
        """With `wait`, returns once the agent has acted on it. False if it could not be sent."""
        if not self.is_open():
            return False
        encoded = (
            _shorten(str(field)).encode("utf-8", "backslashreplace").hex() for field in fields
        )
        line = ("\n@" + " ".join([word, *encoded]) + "\n").encode()
        try:
            with self._sending:
                while line:
                    line = line[os.write(self.descriptor, line) :]
                return not wait or bool(os.read(self.descriptor, 1))
        except OSError:
            return False

    def dump_stacks(self, *_: object) -> None:
        if not self._sending.locked() and self.send("dumping"):
            faulthandler.dump_traceback(self.descriptor)
            self.send("dumped")

    def agent_has_stderr(self) -> bool:
        # PyTorch's hook catches the traceback in a buffer, only to put a prefix on its lines.
        usual = sys.stderr is sys.__stderr__ or isinstance(sys.stderr, _io.StringIO)
        return usual and _is_open(2, self._stderr_inode)

    def detach(self) -> None:
        """In a forked child, which is not the rank."""
        if self.is_open():
            faulthandler.disable()
            faulthandler.unregister(_signal.SIGWINCH)
            os.close(self.descriptor)
        self.descriptor = -1


def _is_open(descriptor: int, inode: int) -> bool:
    try:
        return os.fstat(descriptor).st_ino == inode
    except OSError:
        return False


def _shorten(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else text[:half] + "\n[...]\n" + text[-half:]


def _main_has_ended() -> bool:
    """Libraries also call sys.excepthook to log an error, and then carry on."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    on_main_thread = threading.current_thread() is threading.main_thread()
    interactive = sys.flags.inspect or hasattr(sys, "ps1")
    return on_main_thread and frame.f_code.co_name not in _OUTERMOST and not interactive


def _describe(error: BaseException) -> str:
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else kind.__module__ + "."
    try:
        message = str(error).strip()
    except Exception:
        message = ""
    return module + kind.__qualname__ + (": " + message if message else "")


def _account(error: BaseException) -> "tuple[str, str, str]":
    """Its description, that of the first exception in its chain, and its traceback."""
    first, seen = error, set()
    while id(first) not in seen:
        seen.add(id(first))
        first = first.__cause__ or first.__context__ or first
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_SPAWN):
        frames = frames.tb_next
    if frames is not error.__traceback__:  # only this module finds the source of a notebook's cells
        import traceback

        text = "".join(traceback.format_exception(type(error), error, frames))
        return _describe(error), _describe(first), text
    stderr, sys.stderr = sys.stderr, _io.StringIO()
    try:
        sys.__excepthook__(type(error), error, error.__traceback__)
        return _describe(error), _describe(first), sys.stderr.getvalue()
    finally:
        sys.stderr = stderr


def _report(link: Link, error: BaseException, printed: bool) -> bool:
    link.finished = True
    Link.exit_code = int(isinstance(error, Exception) and link.is_open())
    return link.send("raised", time.monotonic(), *_account(error), int(printed), wait=True)


def _watch_exceptions(link: Link) -> None:
    previous = sys.excepthook

    def excepthook(kind: "type[BaseException]", error: BaseException, traceback: "Any") -> None:
        if not link.finished and error is getattr(sys, "last_value", None) and _main_has_ended():
            # The agent prints it instead, once it knows whether this is a cause or an effect.
            quiet = previous is sys.__excepthook__ and link.agent_has_stderr()
            if _report(link, error, printed=not quiet) and quiet:
                return
        previous(kind, error, traceback)

    # Python calls this as soon as the main module ends: before it joins threads or runs hooks.
    shutdown = threading._shutdown  # type: ignore[attr-defined]

    def catch_up_and_shut_down() -> None:
        traceback = getattr(sys, "last_traceback", None)
        if traceback and not link.finished and _main_has_ended():  # our hook was replaced
            top = traceback.tb_frame
            if top.f_back is None and top.f_code.co_name in _OUTERMOST:
                _report(link, sys.last_value or BaseException(), printed=True)
        failed, link.finished = link.finished, True
        shutdown()
        if not failed:  # exit hooks and a framework's teardown may yet take long
            link.send("finished")

    sys.excepthook = excepthook
    threading._shutdown = catch_up_and_shut_down  # type: ignore[attr-defined]


def _watch_exits(link: Link) -> None:
    """No hook sees SystemExit end a program. But the interpreter then reads its `code`, with no
    Python code running, so that attribute becomes a property that notices."""
    members = gc.get_referents(vars(SystemExit))[0]
    slot = members["code"]

    def read(error: SystemExit) -> object:
        code = slot.__get__(error)
        status = code & 0xFF if isinstance(code, int) else int(code is not None)
        if status and not link.finished and sys._getframe().f_back is None and _main_has_ended():
            link.finished = True
            Link.exit_code = status if link.is_open() else 0
            handled = error.__context__
            account = _account(handled) if isinstance(handled, Exception) else ()
            link.send("exiting", time.monotonic(), status, _raised_at(error), *account, wait=True)
        return code

    members["code"] = property(read, slot.__set__, slot.__delete__)
    if sys.version_info < (3, 12):  # before then, sys.exit leaves the exception unbuilt

        def exit(status: "Any" = None) -> None:
            try:
                raise SystemExit() if status is None else SystemExit(status)
            except SystemExit:
                raise  # being caught is what gives it a traceback

        exit.__module__, exit.__qualname__ = "sys", "exit"  # so that it still pickles by name
        sys.exit = exit  # type: ignore[assignment]


def _raised_at(error: BaseException) -> str:
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame if traceback else None
    while frame and frame.f_globals.get("__name__") in (__name__, "_sitebuiltins"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


class _ImportWatcher:
    """A finder that finds nothing, and so only hears what is about to be imported."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Paddle replaces faulthandler's signal handlers as it loads. So make way for them, and
        # then go in front: a crash gets the Python line as well as Paddle's own trace.
        if name == "paddle.base.libpaddle":
            faulthandler.disable()
        elif name == "paddle.distributed" and self._link.is_open():
            faulthandler.enable(self._link.descriptor)
        elif name == "mpi4py" and self._link.rank == "0":
            _warn_of_mpi()


def _warn_of_mpi() -> None:
    """Or an mpirun script would run as unconnected copies. Libraries import it only to look."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if os.environ.get("WORLD_SIZE", "1") != "1" and "-packages/" not in frame.f_code.co_filename:
        print(
            "oarlock: warning: only mpirun connects mpi4py, so each rank is alone in "
            "MPI.COMM_WORLD; use oarlock.init() instead (see docs/migrating.md)",
            file=sys.stderr,
        )


def _watch_breakpoints(link: Link) -> None:
    previous = sys.breakpointhook

    def breakpointhook(*args: "Any", **keywords: "Any") -> "Any":
        if os.environ.get("PYTHONBREAKPOINT") or link.descriptor < 0:
            return previous(*args, **keywords)
        import runpy

        debugger = runpy.run_path(os.path.join(_FOLDER, "_oarlock_debugger.py"))["Debugger"](link)
        return debugger.set_trace(sys._getframe().f_back)

    sys.breakpointhook = breakpointhook


def _install(address: str) -> None:
    try:
        link = Link(*address.split(":", 2))
    except OSError:  # the job is over, or this process is in a container that cannot see it
        return
    faulthandler.enable(link.descriptor)
    # Both signals are ignored by default, so asking for stacks can never kill a process. The first
    # is answered safely between two bytecodes; the second even from inside a call that is stuck.
    _signal.signal(_signal.SIGURG, link.dump_stacks)
    _signal.siginterrupt(_signal.SIGURG, False)
    faulthandler.register(_signal.SIGWINCH, link.descriptor)
    os.register_at_fork(after_in_child=link.detach)
    _watch_exceptions(link)
    if sys.breakpointhook is sys.__breakpointhook__:
        _watch_breakpoints(link)
    _watch_exits(link)
    sys.meta_path.insert(0, _ImportWatcher(link))


def _serve_as_template(descriptor: int) -> str:
    """Returns only in a rank. The template itself must never go on to run the script."""
    try:
        sys.path.append(os.path.normpath(os.path.join(_FOLDER, "../../..")))  # oarlock is there
        from oarlock.launcher.preload import server

        sys.path.pop()
        return server.serve(descriptor, lambda: Link.exit_code)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _step_aside() -> None:
    """Undo the way in, so that the rank's own children start clean, and run the user's module."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    entries = [
        entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != _FOLDER
    ]
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _address = os.environ.pop("OARLOCK_BOOTSTRAP", None)
    try:
        _step_aside()
    finally:
        if _address and _address.startswith("template:"):
            _address = _serve_as_template(int(_address.partition(":")[2]))
        if _address and sys.version_info >= (3, 7):
            _install(_address)
