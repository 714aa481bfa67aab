"""The process that the user started. It forks the agent, relays signals, and cleans up after it.

No process can clean up after its own SIGKILL, so there are two, in different sessions. If the
keeper dies, the agent sees its pipe close; if the agent dies, its orphans fall to the keeper.
"""

import contextlib
import gc
import marshal
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from oarlock import linux
from oarlock.launcher.base import sockets, tree

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTSTP")
# `timeout` and its like signal us and then our process group. That must count as one Ctrl-C.
_ECHO = 0.005


class Keeper:
    """The agent is forked before the job is known, so that it can load while that is worked out."""

    def __init__(self) -> None:
        _fill_standard_descriptors()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        numbers = (signal.Signals[name] for name in _RELAYED)
        self._relayed = {n for n in numbers if signal.getsignal(n) != signal.SIG_IGN}  # as by nohup
        self._strangers = set(tree.descendants())  # a shell that execs us hands over its children
        (job, self._job), (orders, self._orders) = os.pipe(), os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._relayed)
        self._agent = os.fork()
        if not self._agent:
            os.close(self._job)
            os.close(self._orders)
            _become_agent(job, orders, self._relayed)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(job)
        os.close(orders)

    def run(
        self,
        flags: Iterable[tuple[str, str]],
        words: Sequence[str],
        origin: tuple[Any, ...] | None = None,
        posted: tuple[Any, ...] | None = None,
    ) -> int:
        """Run the job and return its exit code. This takes over the process's signals.

        `origin` has the fields of caller.Origin, for a job from spawn(). `posted` has those of a
        LaunchRequest, and the pipe that it came by.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, {*self._relayed, signal.SIGCHLD})
        linux.adopt_orphans()
        with sockets.private_folder() as folder:
            with contextlib.suppress(BrokenPipeError), open(self._job, "wb") as pipe:
                marshal.dump((list(flags), list(words), folder, origin, posted), pipe)
            code = _relay_until_exit(self._agent, self._orders, self._relayed)
            self._agent = 0
            _clean_up(self._strangers)
        if code < 0:
            message = f"oarlock: the agent was killed by signal {-code}, so the job was ended\n"
            with contextlib.suppress(OSError):
                os.write(2, message.encode())
        return 128 - code if code < 0 else code

    def close(self) -> None:
        """There may turn out to be no job, as with --help."""
        if self._agent:
            os.kill(self._agent, signal.SIGKILL)
            os.waitpid(self._agent, 0)


def _become_agent(job: int, orders: int, relayed: set[signal.Signals]) -> NoReturn:
    code = os.EX_SOFTWARE
    try:
        os.setsid()
        gc.disable()
        from oarlock.launcher.agent import agent

        gc.freeze()
        gc.enable()
        linux.adopt_orphans()
        with open(job, "rb") as pipe:
            description = pipe.read()
        if description:
            flags, words, folder, *senders = marshal.loads(description)
            try:
                code = agent.serve(flags, words, folder, orders, relayed, *senders)
            finally:
                sockets.remove_folder(folder)
    except BaseException:
        print("oarlock: internal error; please report it", file=sys.stderr)
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def _fill_standard_descriptors() -> None:
    """If one of them is closed, the next file that we open would be taken for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _relay_until_exit(agent: int, relay: int, relayed: set[signal.Signals]) -> int:
    def order(number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(relay, bytes([number]))

    while (code := dict(tree.reap()).get(agent)) is None:
        number = signal.sigwaitinfo({*relayed, signal.SIGCHLD}).si_signo
        if number != signal.SIGCHLD:
            signal.sigtimedwait({number}, _ECHO)
            order(number)
        if number == signal.SIGTSTP:
            _suspend()
            order(signal.SIGCONT)
    return code


def _suspend() -> None:
    """Stop as Ctrl-Z would have stopped us. Returns when the shell lets us continue."""
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})


def _clean_up(strangers: set[int]) -> None:
    def is_stranger(child: linux.Process) -> bool:
        return child.pid in strangers or child.session == os.getsid(0)

    def gone_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            list(tree.reap())
            if not tree.descendants(is_stranger):
                return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            signal.sigtimedwait({signal.SIGCHLD}, left)

    tree.end(gone_within, tree.PATIENCE, is_stranger)
