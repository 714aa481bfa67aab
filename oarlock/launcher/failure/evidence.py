"""What is known of how one rank has fared, and the only rules by which that changes.

A rank is the process that the agent started. Its script is usually that same process, but may
also be a Python that a wrapper, such as a shell script, has started. A wrapper decides whether
its rank has failed: `python optional.py || true` is no failure.

| State      | Meaning                                                    | May become          |
|------------|------------------------------------------------------------|---------------------|
| running    | Nothing has gone wrong so far                              | any other           |
| finished   | The script has ended well, and its process may linger      | in trouble, failed  |
| in trouble | A script has crashed, or has failed behind a wrapper. The  | failed; running, if |
|            | exit of the rank's process will tell what that means       | a new script starts |
| failed     | The rank has failed by itself, without being told to stop  | nothing             |
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from oarlock.launcher.failure.raised import Raised, tells_of_lost_peer
from oarlock.rendezvous.store.messages import Waiting

RankState = Literal["running", "finished", "in trouble", "failed"]
# A Python is "importing" mpi4py while it waits for the other ranks to. MPI is "offered" to a rank
# that has the variables for it.
MpiState = Literal["", "importing", "offered", "active", "finalized"]


class ExitCall(NamedTuple):
    """A call of sys.exit with an error, which ended a script."""

    code: int
    place: str  # This has the form "file:line".


class Offer(NamedTuple):
    """How a rank's offer to survive its attempt stands. See `survival.py`.

    A rank that is "inside" becomes "ready" once it has left its groups, or "stuck" if it fails to.
    It has "left" or "raised" if it has taken the offer back, without an exception or with one. The
    offer is "declined" once the agent stops all ranks.
    """

    shares_state: bool
    has_survived: bool = False  # The process comes from an earlier attempt.
    state: Literal["inside", "ready", "stuck", "left", "raised", "declined"] = "inside"
    step: int | None = None  # A rank that is ready has the state of this step, if it has any.
    refusal: str = ""  # This says why all ranks must restart, if they must.
    longest_step: float = 0.0  # This is in seconds, and counts the steps of all attempts.
    has_met: bool = False  # The rank has seen all others reach `recover` in this attempt.


@dataclass(eq=False, repr=False)
class Evidence:
    """Read the fields freely, but change them only through the methods."""

    rank: int
    host: str | None = None
    log: str | None = None
    state: RankState = "running"
    trouble_at: float | None = None  # This is when the rank first got into trouble.

    # These are about the rank's process.
    process_pid: int = 0
    returncode: int | None = None
    signalled: bool = False  # oarlock told it to stop while it still ran.
    forwarded_signal: int = 0  # This is the last of the user's signals that oarlock passed on.
    out_of_memory: bool = False  # The kernel's count of such kills rose during the attempt.
    stderr: list[str] = field(default_factory=list)  # These are its last lines, once it has gone.

    # These are about its latest script.
    script_pid: int = 0
    python: str = ""  # This is the path of the Python that runs it.
    python_advice: str = ""  # This says how to choose another, should it lack a module.
    raised: Raised | None = None
    exit_call: ExitCall | None = None
    crash: str = ""  # This is what faulthandler wrote at a fatal signal.
    collective_error: Waiting | None = None  # This says why its latest collective failed.
    stderr_at_trouble: list[str] = field(default_factory=list)
    killed_for_lingering: bool = False  # The script had failed, and did not exit.
    quit_debugger: bool = False
    raised_earlier: Raised | None = None  # A script raised this before its wrapper went on.
    offer: Offer | None = None

    # These are about its MPI library.
    mpi: MpiState = ""
    abort_code: int | None = None  # MPI also calls MPI_Abort by itself, after a fatal error.
    mpi_lost_a_peer: bool = False  # Only Open MPI over TCP says when a lost peer made it abort.

    @property
    def failed(self) -> bool:
        """True if the rank failed by itself, and not because it was told to stop."""
        return self.state == "failed"

    @property
    def is_wrapped(self) -> bool:
        return self.script_pid != self.process_pid

    @property
    def is_effect(self) -> bool:
        """True if the rank's trouble is only the effect of another rank's."""
        if self.raised:
            return self.raised.is_effect
        was_killed = self.returncode is not None and self.returncode < 0
        if self.crash or was_killed:
            return False
        if self.collective_error or self.mpi_lost_a_peer:
            return True
        return any(tells_of_lost_peer(line) for line in self.stderr_at_trouble)

    @property
    def has_mpi_error(self) -> bool:
        """True if MPI has ended the rank. That may have been for a lost peer."""
        if self.raised:
            return self.raised.origin.startswith("mpi4py.MPI.Exception")
        return self.abort_code is not None and not self.exit_call

    @property
    def is_silent(self) -> bool:
        """True if the rank has neither exited by itself nor shown any sign of trouble."""
        if self.trouble_at is not None or self.collective_error:
            return False
        return self.returncode is None or self.signalled

    @property
    def left_cleanly(self) -> bool:
        return self.returncode == 0 and not self.failed and not self.signalled

    @property
    def has_skipped_mpi_finalize(self) -> bool:
        return self.left_cleanly and self.mpi == "active"

    @property
    def is_ready_to_survive(self) -> bool:
        is_ready = self.offer is not None and self.offer.state == "ready"
        return is_ready and self.returncode is None and not self.signalled

    def process_started(self, pid: int) -> None:
        self.process_pid = pid
        self.script_pid = pid

    def process_survived(self, earlier: "Evidence") -> None:
        """Begin with a process that has been a rank of the attempt before."""
        assert earlier.offer
        self.process_pid = earlier.process_pid
        self.script_started(earlier.script_pid, earlier.python, earlier.python_advice)
        self.offer = Offer(
            earlier.offer.shares_state, has_survived=True, longest_step=earlier.offer.longest_step
        )

    def script_started(self, pid: int, python: str = "", python_advice: str = "") -> None:
        """Start afresh. A wrapper that starts another script has dealt with the last one's end."""
        if self.failed or self.returncode is not None:
            return
        self.state = "running"
        self.trouble_at = None
        self.script_pid = pid
        self.python = python
        self.python_advice = python_advice
        self.raised_earlier = self.raised or self.raised_earlier
        self.raised = None
        self.exit_call = None
        self.crash = ""
        self.collective_error = None
        self.stderr_at_trouble = []
        self.killed_for_lingering = False

    def script_finished(self, pid: int) -> None:
        if pid == self.process_pid and self.state == "running" and not self.signalled:
            self.state = "finished"

    def script_failed(
        self,
        pid: int,
        when: float,
        stderr: list[str],
        raised: Raised | None = None,
        exit_call: ExitCall | None = None,
    ) -> None:
        """Note that a script has ended badly. Threads or exit hooks may keep its process alive."""
        self.script_pid = pid
        self.raised = raised or self.raised
        self.exit_call = exit_call or self.exit_call
        self._get_into_trouble(when, stderr, is_final=not self.is_wrapped)

    def script_crashed(self, pid: int, dump: str, now: float, stderr: list[str]) -> None:
        """Note a fatal signal. The process's exit, which follows, decides about the rank."""
        self.script_pid = pid
        self.crash = dump
        self._get_into_trouble(now, stderr, is_final=False)

    def script_was_killed_for_lingering(self) -> None:
        self.killed_for_lingering = True

    def user_quit_debugger(self, now: float, stderr: list[str]) -> None:
        self.quit_debugger = True
        self._get_into_trouble(now, stderr, is_final=True)

    def collective_failed(self, error: Waiting) -> None:
        # Once the script is in trouble, such an error is about a task that it left behind.
        if self.trouble_at is None:
            self.collective_error = error

    def collectives_recovered(self) -> None:
        # A rank in `recover` drops its groups before it reports the error, which blame still needs.
        if self.trouble_at is None and not (self.offer and self.offer.shares_state):
            self.collective_error = None

    def offer_changed(self, offer: Offer) -> None:
        self.offer = offer

    def was_interrupted(self, raised: Raised, now: float) -> None:
        """Note that a rank with an offer has become a victim. Its script does not end."""
        self.raised = raised
        self._get_into_trouble(now, [], is_final=True)

    def mpi_offered(self) -> None:
        if self.mpi in ("", "importing"):
            self.mpi = "offered"

    def mpi_changed(self, state: MpiState) -> None:
        self.mpi = state

    def mpi_aborted(
        self, code: int, now: float, stderr: list[str], lost_a_peer: bool = False
    ) -> None:
        """Note a call that is meant to end the job, so that not even a wrapper can forgive it."""
        if not self.signalled:
            self.abort_code = code
            self.mpi_lost_a_peer = lost_a_peer
        self._get_into_trouble(now, stderr, is_final=True)

    def was_told_to_stop(self) -> None:
        self.signalled = True

    def was_forwarded(self, signal: int) -> None:
        self.forwarded_signal = signal

    def process_exited(
        self, returncode: int, now: float, stderr: list[str], wrapper_wrote_more: bool = False
    ) -> None:
        """Note the end of the rank's process.

        `wrapper_wrote_more` says that something was written to stderr after the script failed.
        """
        self.returncode = returncode
        is_waiting = self.offer is not None and self.offer.state in ("inside", "ready")
        if is_waiting and returncode < 0 and not self.signalled:
            self.raised = None  # It may have been a victim, but now it has a fate of its own.
        if returncode and self._wrapper_had_its_own_reason(wrapper_wrote_more):
            self.raised_earlier = self.raised or self.raised_earlier
            self.raised = None
            self.exit_call = None
        # A wrapper may forgive its own script, but it may not hide that the ranks lost each other.
        has_lost_a_peer = self.raised is not None and self.raised.is_effect
        has_broken_its_offer = self.offer is not None and self.offer.state == "inside"
        if returncode or has_lost_a_peer or has_broken_its_offer:
            self._get_into_trouble(now, stderr, is_final=True)

    def attempt_ended(self, stderr: list[str], saw_out_of_memory_kill: bool) -> None:
        if self.returncode or self.trouble_at is not None:
            self.stderr = stderr
            self.out_of_memory = self.failed and saw_out_of_memory_kill

    def arrived_from_other_host(self, clock_offset: float, previous: "Evidence | None") -> None:
        """Move `trouble_at` to this host's clock, which is `clock_offset` ahead of the sender's.

        The offset includes the message's delay, so the earliest estimate is the best one.
        """
        if self.trouble_at is None:
            return
        self.trouble_at += clock_offset
        if previous is not None and previous.trouble_at is not None:
            self.trouble_at = min(self.trouble_at, previous.trouble_at)

    def _get_into_trouble(self, when: float, stderr: list[str], is_final: bool) -> None:
        if self.signalled:  # The rank is only doing as it was told.
            return
        if self.trouble_at is None:
            self.trouble_at = when
        self.stderr_at_trouble = stderr[-3:]
        if is_final:
            self.state = "failed"
        elif not self.failed:
            self.state = "in trouble"

    def _wrapper_had_its_own_reason(self, wrapper_wrote_more: bool) -> bool:
        """A wrapper may forgive its script, go on, and then fail at something else."""
        if not self.is_wrapped or self.trouble_at is None:
            return False
        if self.is_effect or self.killed_for_lingering or self.signalled:
            return False
        script_code = 1  # Python exits with this after an exception.
        if self.exit_call:
            script_code = self.exit_call.code
        return self.returncode != script_code or wrapper_wrote_more
