"""Runs the starters, such as ssh, that hold an agent on each host for a remote launcher.

It passes their output on, and starts a lost host's agent again.
"""

import os
import random
import signal
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from oarlock import limits, linux, paths
from oarlock.env.spec import STDERR, STDOUT, Spec
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster import starters
from oarlock.launcher.cluster.request import DECLINED, LaunchRequest
from oarlock.launcher.cluster.starters import AGENT, Command, Step
from oarlock.launcher.description import JobDescription
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.output.console import UNTAGGED
from oarlock.launcher.output.stream import Stream
from oarlock.launcher.ranks.process import ProcessFactory
from oarlock.launcher.requests import StopRequest
from oarlock.rendezvous.hub.messages import JobSettings

# These are exit codes: oarlock's, a shell's and ssh's.
_REFUSED, _CANNOT_RUN, _NOT_FOUND, _SSH_FAILED = 2, 126, 127, 255

# These are in seconds.
_LONGEST_PAUSE = 60  # The pause between tries at a host doubles up to this.
_QUIET = 3.0  # A starter that is silent for this long after the job's end is stuck.
_LEAVING = 1.0  # An agent gets this long to see that its stdin has ended, and to clean up.
_FIRST_RETRY = 0.25  # The mean pause before ssh is tried again begins with this, and doubles.

# By default, sshd hangs up at random once ten logins are under way, as they are on a jump host.
_RETRIES_IF_DROPPED = 8


class _Starter(NamedTuple):
    node_rank: int
    stdin: int  # This is the agent's lifeline: it ends its ranks when this closes.
    stdout: Stream
    stderr: Stream


class RemoteAgents:
    def __init__(
        self,
        loop: Loop,
        processes: ProcessFactory,
        stop: StopRequest,
        spec: Spec,
        job: JobDescription,
    ) -> None:
        assert spec.cluster
        self._loop = loop
        self._processes = processes
        self._stop = stop
        self._spec = spec
        self._cluster = spec.cluster
        self._job = job
        self._folder = os.getcwd()
        self._slots = [spec.host.nprocs or host.slots for host in spec.cluster.hosts]
        self._open: dict[int, _Starter] = {}  # These are by pid, while their pipes are open.
        self._alive: set[int] = set()
        self._never_came: set[int] = set()
        self._pauses: dict[int, int] = {}
        self._drops: Counter[int] = Counter()
        self._steps = [Step.OVERLAPPING] * len(spec.cluster.hosts)  # Only srun uses these.
        self._job_has_begun = False
        self._may_start = True

    def start_all(
        self, token: bytes, settings: JobSettings, port: int, on_failure: Callable[[Failure], None]
    ) -> None:
        """Start an agent on each host, which is to join the hub on that port."""
        self._on_failure = on_failure
        self._payload = b""
        if self._job.caller:  # The last word of a job from spawn() is its payload's descriptor.
            with open(linux.reopen(int(self._job.words[-1])), "rb") as file:
                self._payload = file.read()
        self._new_request = partial(
            LaunchRequest,
            token=token,
            settings=settings,
            job_id=self._spec.job_id,
            master=self._cluster.master,
            port=port,
            starter=self._cluster.starter,
            flags=[(name, os.fsencode(text)) for name, text in self._job.flags],
            words=[os.fsencode(word) for word in self._job.words],
        )
        linux.allow_descriptors(8 * len(self._cluster.hosts) + 256)
        for node_rank in range(len(self._cluster.hosts)):
            self._start(node_rank)

    def note_job_has_begun(self) -> None:
        """From here on, a starter's exit is a lost host, and no longer a failure to start."""
        self._job_has_begun = True

    def drop(self, name: str) -> None:
        """End the starter of a lost host, which may take long to notice the loss by itself."""
        for pid, starter in self._open.items():
            if self._cluster.hosts[starter.node_rank].label == name:
                self._loop.after(1, partial(self._terminate, pid))  # Its last lines come first.

    def finish(self) -> None:
        """Wait for the agents' last output, and then let them go."""
        self._may_start = False
        clock = self._loop.clock
        began = clock.now()
        while self._open and self._job_has_begun and not self._stop.kill:
            last_output = began
            # A starter counts as active while our own reader holds it up, which may be for ever.
            if not self._stop.signal and not self._processes.console.is_out_of_time:
                for starter in self._open.values():
                    streams = starter.stdout, starter.stderr
                    last_output = max(last_output, *(stream.active_at for stream in streams))
            left = last_output + _QUIET - clock.now()
            if left <= 0:
                break
            self._loop.turn(left)
        for pid in list(self._open):
            self._close(pid)
        # The keeper sends SIGTERM to any starter that stays, and srun passes that on as SIGKILL.
        self._loop.run_until(lambda: not self._alive or self._stop.kill, _LEAVING)

    def _start(self, node_rank: int) -> None:
        if not self._may_start:
            return
        host = self._cluster.hosts[node_rank]
        self._folder = paths.working_folder() or self._folder  # It may have been renamed.
        if self._cluster.starter == "ssh":
            command = starters.ssh(self._spec, host.name, self._folder)
        else:
            command = starters.srun(self._spec, node_rank, self._steps[node_rank])
        try:
            starter = self._execute(node_rank, command)
        except OSError as error:
            summary = f"cannot run {command.words[0]} ({error.strerror}) to start on {host.label}"
            if cause := limits.explain(error):
                summary += f": {cause}"
            self._fail(Failure("start", summary, _CANNOT_RUN))
            return
        request = self._new_request(
            node_rank=node_rank,
            name=host.label,
            folder=os.fsencode(self._folder),
            slots=self._slots[node_rank],
            first_rank=sum(self._slots[:node_rank]),
            gpus=self._gpus(node_rank),
            may_decline=self._may_decline(node_rank),
            environ={os.fsencode(k): os.fsencode(v) for k, v in command.agent_environ.items()},
        )
        # A pipe holds little, and ssh may be slow to read it.
        self._loop.write_and_close(os.dup(starter.stdin), request.encode(self._payload))

    def _gpus(self, node_rank: int) -> int:
        if not self._cluster.gpus:
            return 0
        return self._cluster.gpus[node_rank].total

    def _may_decline(self, node_rank: int) -> bool:
        return self._gpus(node_rank) > 0 and self._steps[node_rank] is Step.OVERLAPPING

    def _execute(self, node_rank: int, command: Command) -> _Starter:
        outlets = self._processes.console.outlets
        stdout = Stream(self._loop, UNTAGGED, STDOUT, outlets[STDOUT], self._processes.logs)
        stderr = Stream(self._loop, UNTAGGED, STDERR, outlets[STDERR], self._processes.logs)
        their_stdin, stdin = os.pipe()
        ends = {0: their_stdin, STDOUT: stdout.write_end, STDERR: stderr.write_end}
        try:
            pid = os.posix_spawnp(
                command.words[0],
                command.words,
                command.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, end, number) for number, end in ends.items()],
                setpgroup=0,
                setsigmask=(),
            )
        finally:
            for descriptor in ends.values():
                os.close(descriptor)
        self._open[pid] = _Starter(node_rank, stdin, stdout, stderr)
        self._alive.add(pid)
        self._processes.children.watch(pid, partial(self._on_exit, pid))
        return self._open[pid]

    def _on_exit(self, pid: int, code: int) -> None:
        self._alive.discard(pid)
        if pid not in self._open:
            return
        starter = self._close(pid)
        if not self._may_start or self._stop.signal:
            return
        if step := self._next_step(starter, code):
            self._steps[starter.node_rank] = step
            if not self._job_has_begun:  # Later on, DECLINED may only mean that the job is over.
                self._start(starter.node_rank)
                return
        if not self._job_has_begun:
            if code == _SSH_FAILED and self._retry_if_dropped(starter):
                return
            self._never_came.add(starter.node_rank)
            if len(self._cluster.hosts) - len(self._never_came) < self._cluster.least:
                self._fail(self._describe_failure(starter, code))
        # A host whose program cannot run would make the others restart again and again.
        if code != _CANNOT_RUN:
            pause = min(2 * self._pauses.get(starter.node_rank, 1), _LONGEST_PAUSE)
            self._pauses[starter.node_rank] = pause
            self._loop.after(pause, partial(self._start, starter.node_rank))

    def _next_step(self, starter: _Starter, code: int) -> Step | None:
        """Return another way to start a node's step, if its exit calls for one."""
        if code == DECLINED and self._may_decline(starter.node_rank):
            return Step.ALONE
        was_refused = any("Unable to create step" in line for line in starter.stderr.recent())
        if was_refused and self._steps[starter.node_rank] is Step.ALONE:
            return Step.LAST_RESORT
        return None

    def _retry_if_dropped(self, starter: _Starter) -> bool:
        """Try a host again if its server may only have been busy, and say whether that is so."""
        earlier_drops = self._drops[starter.node_rank]
        errors = "\n".join(starter.stderr.recent())
        if earlier_drops == _RETRIES_IF_DROPPED or not starters.was_dropped(errors):
            return False
        if not self._drops:
            self._processes.console.say("an SSH server has dropped a login, so it is tried again")
        self._drops[starter.node_rank] += 1
        # The pauses differ, or the hosts that were dropped together would come back together.
        pause = _FIRST_RETRY * 2**earlier_drops * random.uniform(0.5, 1.5)
        self._loop.after(pause, partial(self._start, starter.node_rank))
        return True

    def _fail(self, failure: Failure) -> None:
        self._may_start = False
        self._on_failure(failure)

    def _describe_failure(self, starter: _Starter, code: int) -> Failure:
        lines = starter.stderr.recent()
        last_line = starters.telling_line(lines).removeprefix("oarlock: error: ")
        reason = last_line or f"exit code {code}"
        if code == _NOT_FOUND or "No module named" in last_line:
            reason += f"; each host needs {AGENT[0]}, with oarlock"
        elif code == _SSH_FAILED and starters.was_dropped("\n".join(lines)):
            reason += (
                "; the SSH server or a jump host keeps dropping logins, so check its MaxStartups"
            )
        elif code == _SSH_FAILED:
            reason += "; ssh must get in without asking anything"
        summary = f"cannot start on {self._cluster.hosts[starter.node_rank].label}: {reason}"
        if code == _REFUSED:
            return Failure("start", summary, _REFUSED)
        return Failure("start", summary, _CANNOT_RUN)

    def _terminate(self, pid: int) -> None:
        if pid in self._open:
            tree.send([pid], signal.SIGTERM)

    def _close(self, pid: int) -> _Starter:
        starter = self._open.pop(pid)
        os.close(starter.stdin)
        for stream in starter.stdout, starter.stderr:
            stream.drain()
            stream.close()
        return starter
