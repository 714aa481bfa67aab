"""The engine's processes: starts them, passes their output on, and starts a lost host again."""

import contextlib
import itertools
import os
import shutil
import signal
import threading
import time
from collections.abc import Sequence
from functools import partial

from oarlock import linux
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher import tree
from oarlock.launcher.cluster.engines import AGENT, ENGINES, Start
from oarlock.launcher.cluster.membership import Membership, terms_of
from oarlock.launcher.cluster.posting import Posting
from oarlock.launcher.context import Context
from oarlock.launcher.outcome import Failure
from oarlock.launcher.output.console import UNTAGGED
from oarlock.launcher.output.stream import Stream

_LONGEST_PAUSE = 60  # seconds between tries at a host
_QUIET = 3.0  # seconds without output, after which an engine that is still there is stuck


class Front:
    def __init__(
        self,
        context: Context,
        membership: Membership,
        token: bytes,
        job: tuple[Sequence[tuple[str, str]], Sequence[str]],
        payload: bytes,
    ) -> None:
        spec = context.spec
        assert spec.cluster
        assert membership.hub
        self._context, self._membership, self._payload = context, membership, payload
        self._cluster = cluster = spec.cluster
        self._running: dict[int, tuple[Start, list[Stream], int]] = {}  # by pid; and its stdin
        self._absent: set[int] = set()  # nodes that never came
        self._pauses: dict[int, int] = {}
        self._finishing = False
        slots = [spec.host.nprocs or host.slots for host in cluster.hosts]
        firsts = itertools.accumulate(slots, initial=0)
        self._posting = Posting(
            token,
            terms_of(spec),
            spec.job_id,
            cluster.master,
            int(membership.hub.address.rpartition(":")[2]),
            dict(enumerate(zip((h.label for h in cluster.hosts), slots, firsts, strict=False))),
            cluster.engine == "ssh",
            os.getcwdb(),
            [(name, os.fsencode(text)) for name, text in job[0]],
            list(map(os.fsencode, job[1])),
            {},
        )
        linux.allow_descriptors(8 * len(cluster.hosts) + 256)
        for start in ENGINES[cluster.engine](spec):
            self._start(start)

    def drop(self, name: str) -> None:
        """Its host is lost, and ssh may take long to see that."""
        for pid, (start, _, _) in self._running.items():
            if start.repeatable and self._names(start) == name:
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

    def _start(self, start: Start) -> None:
        context = self._context
        if self._finishing or self._membership.failure:
            return
        if not (program := shutil.which(start.command[0], path=start.environ.get("PATH"))):
            summary = f"{start.command[0]} is not on PATH; for this host alone, pass --standalone"
            self._membership.failure = Failure("start", summary, 126)
            return
        streams = [
            Stream(context.loop, UNTAGGED, number, outlet, context.logs)
            for number, outlet in context.console.outlets.items()
        ]
        theirs, stdin = os.pipe()
        ends = theirs, streams[0].write_end, streams[1].write_end
        actions = [
            (os.POSIX_SPAWN_DUP2, *pair) for pair in zip(ends, (0, STDOUT, STDERR), strict=True)
        ]
        pid = os.posix_spawn(
            program, start.command, start.environ, file_actions=actions, setpgroup=0, setsigmask=()
        )
        for descriptor in ends:
            os.close(descriptor)
        self._running[pid] = start, streams, stdin
        context.helpers[pid] = partial(self._on_exit, pid)
        posting = self._posting._replace(
            hosts={node: self._posting.hosts[node] for node in start.nodes},
            environ={os.fsencode(k): os.fsencode(v) for k, v in start.carried.items()},
        )
        threading.Thread(
            target=_feed, args=(os.dup(stdin), posting.encode(self._payload)), daemon=True
        ).start()

    def _on_exit(self, pid: int, code: int) -> None:
        if pid not in self._running:
            return
        start, streams, _ = self._running[pid]
        self._close(pid)
        if self._finishing or self._context.orders.stop:
            return
        if not self._membership.peers:
            self._absent.update(start.nodes)
            if len(self._cluster.hosts) - len(self._absent) < self._cluster.least:
                self._membership.failure = self._failure(start, code, streams[1].recent())
        if start.repeatable:
            pause = self._pauses[start.nodes[0]] = min(
                2 * self._pauses.get(start.nodes[0], 1), _LONGEST_PAUSE
            )
            self._context.loop.after(pause, partial(self._start, start))

    def _failure(self, start: Start, code: int, said: list[str]) -> Failure:
        last = "".join(said[-1:]).removeprefix("oarlock: error: ")
        hint = ""
        if code == 127 or "No module named" in last:
            hint = f"; each host needs {AGENT[0]}, with oarlock"
        elif code == 255:
            hint = "; ssh must get in without asking anything"
        summary = f"cannot start on {self._names(start)}: {last or f'exit code {code}'}{hint}"
        return Failure("start", summary, 2 if code == 2 else 126)

    def _names(self, start: Start) -> str:
        names = [self._cluster.hosts[node].label for node in start.nodes]
        return ", ".join(names[:4]) + ", ..." * (len(names) > 4)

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
