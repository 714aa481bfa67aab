"""The process that the user started. It forks the agent, relays signals, and cleans up after it.

No process can clean up after its own SIGKILL, so there are two, in different sessions. If the
keeper dies, the agent sees its pipe close; if the agent dies, its orphans fall to the keeper.
"""

import contextlib
import os
import signal
import sys
import time
from typing import NoReturn

from oarlock import linux
from oarlock.env import ports
from oarlock.env.spec import Spec
from oarlock.launcher import sockets, tree
from oarlock.launcher.agent import RELAYED, Agent
from oarlock.launcher.output.logs import open_logs

# `timeout` and its like signal us and then our process group. That must count as one Ctrl-C.
_ECHO = 0.005


def launch(spec: Spec) -> int:
    """Run the job and return its exit code. This takes over the process's signals and children."""
    _fill_standard_descriptors()
    relayed = {number for number in RELAYED if signal.getsignal(number) != signal.SIG_IGN}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with ports.reserved(spec) as held:
        logs = open_logs(spec)
        signal.pthread_sigmask(signal.SIG_BLOCK, {*relayed, signal.SIGCHLD})
        strangers = set(tree.descendants())  # a shell that execs us hands over its children
        linux.adopt_orphans()
        with sockets.private_folder() as folder:
            orders, relay = os.pipe()
            if not (agent := os.fork()):
                os.close(relay)
                try:
                    os.setsid()
                    linux.adopt_orphans()
                    code = Agent(spec, held, logs, folder, orders, relayed).run()
                except BaseException:
                    _crash()
                sockets.remove_folder(folder)
                os._exit(code)
            os.close(orders)
            code = _relay_until_exit(agent, relay, relayed)
            _clean_up(strangers)
    if code < 0:
        with contextlib.suppress(OSError):
            os.write(
                2,
                f"oarlock: the agent was killed by signal {-code}, so the job was ended\n".encode(),
            )
    return 128 - code if code < 0 else code


def _fill_standard_descriptors() -> None:
    """If one of them is closed, the next file that we open would be taken for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _crash() -> NoReturn:
    try:
        print("oarlock: internal error; please report it", file=sys.stderr)
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(os.EX_SOFTWARE)


def _relay_until_exit(agent: int, relay: int, relayed: set[signal.Signals]) -> int:
    def order(number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(relay, bytes([number]))

    while True:
        number = signal.sigwaitinfo({*relayed, signal.SIGCHLD}).si_signo
        if number == signal.SIGCHLD:
            if (code := dict(tree.reap()).get(agent)) is not None:
                return code
            continue
        signal.sigtimedwait({number}, _ECHO)
        order(number)
        if number == signal.SIGTSTP:
            _suspend()
            order(signal.SIGCONT)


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
