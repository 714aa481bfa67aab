"""The engine's processes: starts them, passes their output on, and starts a lost host again."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Sequence
from functools import partial

from oarlock import linux
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base import tree
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.cluster.registration import terms_of
from oarlock.launcher.cluster.request import LaunchRequest
from oarlock.launcher.cluster.starters import AGENT, STARTERS
from oarlock.launcher.context import Context
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.output.console import UNTAGGED
from oarlock.launcher.output.stream import Stream

_LONGEST_PAUSE = 60  # seconds between tries at a host
_CANNOT_RUN = 126
_QUIET = 3.0  # seconds without output, after which an engine that is still there is stuck
_LEAVING = 1.0  # seconds for an agent to see that its stdin has ended, and to clean up


class RemoteAgents:
    def __init__(
        self,
        context: Context,
        membership: ClusterClient,
        token: bytes,
        job: tuple[Sequence[tuple[str, str]], Sequence[str]],
        payload: bytes,
    ) -> None:
        spec = context.spec
        assert spec.cluster
        assert membership.hub
        self._context, self._membership, self._payload = context, membership, payload
        self._cluster = cluster = spec.cluster
        self._running: dict[int, tuple[int, list[Stream], int]] = {}  # by pid: node, output, stdin
        self._absent: set[int] = set()  # nodes that never came
        self._pauses: dict[int, int] = {}
        self._finishing = False
        self._slots = [spec.host.nprocs or host.slots for host in cluster.hosts]
        self._posting = partial(
            LaunchRequest,
            token=token,
            terms=terms_of(spec),
            job_id=spec.job_id,
            master=cluster.master,
            port=int(membership.hub.address.rpartition(":")[2]),
            binding=cluster.starter == "ssh",
            folder=os.getcwdb(),
            flags=[(name, os.fsencode(text)) for name, text in job[0]],
            words=list(map(os.fsencode, job[1])),
        )
        linux.allow_descriptors(8 * len(cluster.hosts) + 256)
        for node in range(len(cluster.hosts)):
            self._start(node)

    def drop(self, name: str) -> None:
        """Its host is lost, and the engine may take long to see that."""
        for pid, (node, _, _) in self._running.items():
            if self._cluster.hosts[node].label == name:
                self._context.loop.after(1, partial(self._end, pid))  # after its last words

    def finish(self) -> None:
        self._finishing, began = True, time.monotonic()
        while self._running and self._membership.peers and not self._context.orders.kill:
            streams = (stream for _, both, _ in self._running.values() for stream in both)
            left = max(began, *(stream.active_at for stream in streams)) + _QUIET - time.monotonic()
            if left <= 0:
                break
            self._context.loop.turn(left)
        for pid in list(self._running):
            self._close(pid)
        # Engines that stay get SIGTERM, which srun passes on as SIGKILL.
        context = self._context
        context.loop.run_until(lambda: not context.helpers or context.orders.kill, _LEAVING)

    def _start(self, node: int) -> None:
        context, host = self._context, self._cluster.hosts[node]
        if self._finishing or self._membership.failure:
            return
        start = STARTERS[self._cluster.starter](context.spec, node, host.name)
        outlets = context.console.outlets.items()
        streams = [Stream(context.loop, UNTAGGED, n, outlet, context.logs) for n, outlet in outlets]
        theirs, stdin = os.pipe()
        ends = {0: theirs, STDOUT: streams[0].write_end, STDERR: streams[1].write_end}
        try:
            pid = os.posix_spawnp(
                start.command[0],
                start.command,
                start.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, end, number) for number, end in ends.items()],
                setpgroup=0,
                setsigmask=(),
            )
        except OSError as error:
            summary = f"cannot run {start.command[0]} ({error.strerror}) to start on {host.label}"
            self._membership.failure = Failure("start", summary, _CANNOT_RUN)
            return
        finally:
            for descriptor in ends.values():
                os.close(descriptor)
        self._running[pid] = node, streams, stdin
        context.helpers[pid] = partial(self._on_exit, pid)
        posting = self._posting(
            node=node,
            name=host.label,
            slots=self._slots[node],
            first_rank=sum(self._slots[:node]),
            environ={os.fsencode(k): os.fsencode(v) for k, v in start.carried.items()},
        )
        feed = os.dup(stdin), posting.encode(self._payload)
        threading.Thread(target=_feed, args=feed, daemon=True).start()

    def _on_exit(self, pid: int, code: int) -> None:
        if pid not in self._running:
            return
        node, streams, _ = self._running[pid]
        self._close(pid)
        if self._finishing or self._context.orders.stop:
            return
        if not self._membership.peers:
            self._absent.add(node)
            if len(self._cluster.hosts) - len(self._absent) < self._cluster.least:
                self._membership.failure = self._failure(node, code, streams[1].recent())
        if code != _CANNOT_RUN:  # or it would make the others restart again and again
            pause = self._pauses[node] = min(2 * self._pauses.get(node, 1), _LONGEST_PAUSE)
            self._context.loop.after(pause, partial(self._start, node))

    def _failure(self, node: int, code: int, said: list[str]) -> Failure:
        ours = [line for line in said if not line.startswith("srun: error:")] or said
        last, hint = "".join(ours[-1:]).removeprefix("oarlock: error: "), ""
        if code == 127 or "No module named" in last:
            hint = f"; each host needs {AGENT[0]}, with oarlock"
        elif code == 255:
            hint = "; ssh must get in without asking anything"
        why = f"{last or f'exit code {code}'}{hint}"
        return Failure(
            "start",
            f"cannot start on {self._cluster.hosts[node].label}: {why}",
            2 if code == 2 else _CANNOT_RUN,
        )

    def _end(self, pid: int) -> None:
        if pid in self._running:
            tree.send([pid], signal.SIGTERM)

    def _close(self, pid: int) -> None:
        _, streams, stdin = self._running.pop(pid)
        os.close(stdin)
        for stream in streams:
            stream.drain()
            stream.close()


def _feed(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
        pipe.write(data)
