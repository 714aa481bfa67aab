"""The patches that tell the agent how the script ends. `_oarlock_patches.py` has the rules."""

import _io
import gc
import os
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection

_SPAWN_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "spawn", "")
# While the script runs, the main thread's outermost frame has one of these names.
_MAIN_FRAME_NAMES = ("<module>", "_run_module_as_main")


class _State:
    """What the patches need to know about each other and about the script."""

    sees_exits = False  # a script that ends with SystemExit is noticed
    script_has_ended = False  # so nothing that is raised later is the script's failure
    exit_code = 0  # see exit_code()


_state = _State()


def install_all(agent: "AgentConnection") -> None:
    for patch in _patch_excepthook, _patch_threading_shutdown, _patch_system_exit:
        agent.try_patch(patch)


def exit_code() -> int:
    """Return the code that the rank is about to exit with if its script has failed, or else 0."""
    return _state.exit_code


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
            agent.log_failure(_patch_excepthook, failure)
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
            agent.log_failure(_patch_threading_shutdown, error)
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
            agent.log_failure(_patch_system_exit, failure)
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
    return agent.send("raised", when, *exception_fields(error), int(printed), wait=True)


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
        # Python keeps no trace of this for exit hooks; see `work_queue.script_has_failed`.
        vars(sys)["_oarlock_exit_code"] = status
    fields = [time.monotonic(), status, _place_of_exit(error)]
    if isinstance(error.__context__, Exception):  # The script exits from an `except` block.
        fields += exception_fields(error.__context__)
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


def exception_fields(error: BaseException) -> "list[str]":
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
