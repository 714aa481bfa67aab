"""The keeper is the process that the user started. It forks the agent, and cleans up after it.

No process can clean up after its own SIGKILL, so there are two, in different sessions. If the
keeper dies, the agent sees its pipe close; if the agent dies, its orphans fall to the keeper.
While both live, the keeper passes the signals that it gets on to the agent.
"""

import contextlib
import gc
import os
import signal
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from oarlock import linux
from oarlock.launcher.base import program, sockets, tree

if TYPE_CHECKING:
    from oarlock.launcher.description import Caller, RemoteStart

_RELAYED = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGTSTP,
    signal.SIGWINCH,
)
# `timeout` and its like signal us and then our process group. Two equal signals within this many
# seconds therefore count as one.
_SAME_SIGNAL = 0.005


class Keeper:
    """The agent is forked before the job is known, so that it can load while that is worked out."""

    def __init__(self) -> None:
        program.prepare()
        # A signal that our parent has us ignore, as nohup does with SIGHUP, stays ignored.
        self._relayed = {each for each in _RELAYED if signal.getsignal(each) != signal.SIG_IGN}
        # A shell that execs us hands over its children, which are not the job's to end.
        self._inherited_children = set(tree.descendants())
        job_reader, self._job_pipe = os.pipe()
        request_reader, self._request_pipe = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._relayed)
        self._agent = os.fork()
        if self._agent == 0:
            os.close(self._job_pipe)
            os.close(self._request_pipe)
            _become_agent(job_reader, request_reader, self._relayed)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(job_reader)
        os.close(request_reader)

    def run(
        self,
        flags: Iterable[tuple[str, str]],
        words: Sequence[str],
        caller: "Caller | None" = None,
        remote_start: "RemoteStart | None" = None,
        detach_channel: int | None = None,
    ) -> int:
        """Run the job and return its exit code. This takes over the process's signals."""
        # The agent's start waits for whatever is imported before the fork, so these load after it.
        from oarlock.launcher.description import JobDescription
        from oarlock.rendezvous import protocol

        signal.pthread_sigmask(signal.SIG_BLOCK, {*self._relayed, signal.SIGCHLD})
        linux.adopt_orphans()
        with sockets.private_folder() as folder:
            job = JobDescription(
                list(flags), list(words), folder, caller, remote_start, detach_channel
            )
            with contextlib.suppress(BrokenPipeError), open(self._job_pipe, "wb") as pipe:
                pipe.write(protocol.encode(job))
            oom_kills_before = linux.oom_kills()
            returncode = self._relay_signals_until_exit()
            self._agent = 0
            self._end_leftovers()
        if returncode >= 0:
            return returncode
        program.say(f"the agent was killed by signal {-returncode}, so its ranks were ended")
        if returncode == -signal.SIGKILL and linux.oom_kills() > oom_kills_before:
            program.say("the kernel counted an out-of-memory kill during this job")
        return 128 - returncode

    def close(self) -> None:
        """End the agent if there has turned out to be no job, as with --help."""
        if self._agent:
            os.kill(self._agent, signal.SIGKILL)
            os.waitpid(self._agent, 0)
            os.close(self._job_pipe)
            os.close(self._request_pipe)
            self._agent = 0

    def _relay_signals_until_exit(self) -> int:
        """Return the agent's return code."""
        from oarlock.launcher.requests import Signal
        from oarlock.rendezvous import protocol

        def relay(number: int) -> None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._request_pipe, protocol.frame(Signal(number)))

        while True:
            returncodes = dict(tree.reap())
            if self._agent in returncodes:
                return returncodes[self._agent]
            number = signal.sigwaitinfo({*self._relayed, signal.SIGCHLD}).si_signo
            if number != signal.SIGCHLD:
                signal.sigtimedwait({number}, _SAME_SIGNAL)
                relay(number)
            if number == signal.SIGTSTP:
                _suspend()
                relay(signal.SIGCONT)

    def _end_leftovers(self) -> None:
        """End whatever has fallen to us. That is nothing, unless the agent was killed."""

        def is_not_ours(child: linux.Process) -> bool:
            return child.pid in self._inherited_children or child.session == os.getsid(0)

        def gone_within(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while True:
                list(tree.reap())
                if not tree.descendants(is_not_ours):
                    return True
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                signal.sigtimedwait({signal.SIGCHLD}, left)

        tree.end(gone_within, tree.PATIENCE, is_not_ours)


def _become_agent(job_pipe: int, request_pipe: int, relayed: set[signal.Signals]) -> NoReturn:
    code = os.EX_SOFTWARE
    try:
        os.setsid()
        try:
            gc.disable()  # Imports make no garbage, and searching for it would slow the start.
            from oarlock.launcher.agent import main

            gc.freeze()
            gc.enable()
            linux.adopt_orphans()
        finally:
            # A failure is told only if there is a job. The keeper may have met the same limit.
            with open(job_pipe, "rb") as pipe:
                description = pipe.read()
            if not description:
                os._exit(code)
        code = main.serve(description, request_pipe, relayed)
    except BaseException as error:
        code = program.report(error)
    finally:
        os._exit(code)


def _suspend() -> None:
    """Stop as Ctrl-Z would have stopped us. Return when the shell lets us continue."""
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
