"""What a pool's rank runs: it connects to the caller, and runs one call after another.

Calls run on the main thread, as a script would. Another thread listens to the caller, so that it
can free or interrupt the main one.
"""

import io
import os
import threading
import traceback

from oarlock import limits, linux
from oarlock.errors import Error, PeerLost
from oarlock.kernels import unseen_errors
from oarlock.launcher.spawn import definitions
from oarlock.pool import connection, groups, messages, parcels, runner, variables
from oarlock.pool.connection import Connection, Invitation
from oarlock.recovery import frameworks
from oarlock.recovery.survivor import Survivor


def serve(invitation: Invitation) -> None:
    variables.begin()
    definitions.offer_namespace()
    frameworks.track()
    # A peer is lost only after an error or a death, and the caller reports both.
    unseen_errors.ignore(PeerLost)
    # The caller tells the two connections apart by their numbers, and needs them in this order.
    number = 2 * int(os.environ["RANK"])
    calls = Connection(connection.connect(invitation, number), messages.CallsToRank)
    control = Connection(connection.connect(invitation, number + 1), messages.ControlToRank)
    os.register_at_fork(after_in_child=calls.disown)
    os.register_at_fork(after_in_child=control.disown)
    try:
        _Server(calls, control).run()
    finally:
        runner.flush_streams()
        control.hang_up()  # After `exit`, threads may keep this process alive.


class _Server:
    def __init__(self, calls: Connection, control: Connection) -> None:
        self._calls = calls
        self._control = control
        self._runner = runner.Runner()
        self._main_thread = threading.get_ident()
        self._kept: io.FileIO | None = None
        self._kept_number = -1
        survivor = Survivor.offer(self._on_loss, shares_state=False)
        if survivor is None:
            raise Error("a pool's rank cannot reach its agent; see what `oarlock doctor` says")
        self._survivor = survivor

    def run(self) -> None:
        threading.Thread(target=self._listen, name="oarlock-pool", daemon=True).start()
        self._say_ready()
        while self._obey_next():
            pass

    def _say_ready(self) -> None:
        attempt, node = int(os.environ["OARLOCK_ATTEMPT"]), int(os.environ["GROUP_RANK"])
        self._control.send(messages.Ready(attempt, os.getpid(), os.uname().nodename, node))

    def _obey_next(self) -> bool:
        """Return False if this process is to exit. Nothing of a call outlives this method."""
        try:
            message, frames = self._calls.receive()
        except EOFError:
            return False
        if isinstance(message, messages.Run):
            self._calls.send(*self._runner.run(message, frames))
        elif isinstance(message, messages.Rejoin):
            with self._runner.interrupter.lock:
                groups.disband()
            if not self._survivor.wait(None):
                return False
            self._say_ready()
        else:
            self._survivor.close()
            return False
        return True

    # The rest runs on other threads.

    def _on_loss(self, reason: str) -> None:
        self._control.send(messages.Leaving())
        self._runner.interrupter.free_any()

    def _listen(self) -> None:
        try:
            while True:
                self._handle(*self._control.receive())
        except EOFError:
            pass
        except BaseException:  # A rank that cannot hear the caller must be replaced.
            traceback.print_exc()
            os._exit(os.EX_SOFTWARE)

    def _handle(self, message: messages.ControlToRank, frames: list[bytearray]) -> None:
        interrupter = self._runner.interrupter
        match message:
            case messages.Keep(number) if number >= self._kept_number:
                self._keep(number, frames)
            case messages.Free(number, spares_handlers):
                interrupter.free(number, spares_handlers)
            case messages.Interrupt(number, spares_imports):
                interrupter.interrupt(number, spares_imports)
            case messages.Locate():
                from oarlock.pool import absences  # Few calls need what this imports.

                self._control.send(absences.locate(self._main_thread))

    def _keep(self, number: int, frames: list[bytearray]) -> None:
        self._kept_number = number
        if self._kept:
            self._kept.close()
        if not frames:
            return
        try:
            self._kept = parcels.write_file(frames)
        except OSError as error:
            self._control.send(messages.Kept(number, "", str(limits.explain(error) or error)))
        else:
            self._control.send(
                messages.Kept(number, linux.reopen(self._kept.fileno(), os.getpid()), "")
            )
