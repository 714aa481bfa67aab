"""The ranks of one attempt: starts them, and gathers the evidence of how each one fares."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oarlock import linux
from oarlock.env.plan import OF_A_RANK, RankPlan
from oarlock.env.rank_id import name_rank, name_ranks
from oarlock.launcher.base import tree
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.context import Context
from oarlock.launcher.failure import blame, stacks
from oarlock.launcher.preload.template import Template
from oarlock.launcher.ranks.connections import RankConnection, RankConnections, bootstrap_variables
from oarlock.launcher.ranks.debugger import Debugging
from oarlock.launcher.ranks.rank import Rank, make_streams
from oarlock.rendezvous import protocol
from oarlock.rendezvous.protocol import LEADER
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE, Answer, RankExit, Requester, Waiting
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.server import StoreServer
from oarlock.rendezvous.store.state import StoreState
from oarlock.text import duration

LONGEST_WAIT = 5.0  # on a rank that may be about to exit by itself, however long the grace


class LocalRanks:
    def __init__(self, context: Context, template: Template, peers: Peers) -> None:
        self._peers = peers
        self._template = template
        self._context = context
        self._loop = context.loop
        self.ranks: dict[int, Rank] = {}  # by number
        self.running: dict[int, Rank] = {}  # by pid
        self.has_failure = False
        self.first_finish: float | None = None
        self.strays_ended = 0  # processes that the ranks left behind and a signal ended
        self.held: dict[int, blame.Raised] = {}  # tracebacks that the console has not seen
        self.probes = RankConnections(
            self._loop, os.path.join(context.folder, "bootstrap"), self._on_probe
        )
        self.debugging = Debugging(self._loop, context.console)
        self._address = f"ipc://{context.folder}/rendezvous"
        spec = context.spec
        self.rendezvous = server = StoreServer(self._address)
        if to_hub := peers.to_hub:
            server.state = relay = Relay(
                server.respond,
                self._on_waiting,
                lambda who, what: to_hub("request", who.client, who.id, protocol.encode(what)),
                lambda exit: to_hub("depart", exit),
            )

            def deliver(client: bytes, id: int, answer: bytes) -> None:
                if server.state:
                    relay.deliver([Requester(client, id)], protocol.decode(answer, Answer))
                    server.serve()

            peers.on_reply = deliver
        else:
            server.state = StoreState(
                spec.host.nprocs, spec.job_id, server.respond, self._on_waiting
            )
        self._loop.watch(self.rendezvous.fileno(), self.rendezvous.serve)
        self.rendezvous.serve()
        self._warned: dict[int, float] = {}  # when each rank was last named as absent

    @property
    def linger(self) -> float:
        """How long a rank that is already failing may spend in its exit hooks."""
        return min(self._context.spec.grace / 4, LONGEST_WAIT)

    def environment(self, plan: RankPlan) -> dict[str, str]:
        inherited = {k: v for k, v in self._context.spec.environ.items() if k not in OF_A_RANK}
        return {**inherited, **plan.env, ADDRESS_VARIABLE: self._address}

    def start(self, plan: RankPlan) -> None:
        rank = self.ranks[plan.rank] = Rank(
            plan.rank, *make_streams(self._context, plan.rank, len(self.ranks))
        )
        environ = self.environment(plan)
        address = self.probes.address(rank.number, rank.stderr.write_end)
        environ |= bootstrap_variables(address, environ)
        if not self._template.fork(rank, environ):
            rank.execute(self._context.spec.command, environ)
        self.running[rank.pid] = rank
        self._context.tell("started", rank.number, rank.pid)

    def is_template(self, process: linux.Process) -> bool:
        """It is the one child of the agent that outlives an attempt."""
        return process.pid == self._template.pid

    def has_leftovers(self) -> bool:
        return (
            bool(tree.descendants(self.is_template)) if self._template.pid else tree.has_children()
        )

    def send(self, rank: Rank, number: int) -> None:
        rank.send(number, [probe.pid for probe in self.probes.of(rank.number)])

    def is_alive(self, rank: Rank) -> bool:
        """Also while a wrapper has gone and its script has not."""
        return rank.running or bool(self.probes.of(rank.number))

    def evidence(self) -> list[blame.Evidence]:
        """Of all the job's ranks, as far as this agent knows."""
        own = self._peers.numbers[self._peers.round.position]
        known = (self.ranks[n].evidence if n in self.ranks else blame.Evidence(n) for n in own)
        return sorted([*known, *self._peers.evidence()], key=lambda evidence: evidence.rank)

    def collect_dumps(self, done: Callable[[Any], None], ranks: Sequence[int] | None) -> None:
        """Of those that are on this host; by default, of all that run."""
        chosen = [r.number for r in self.running.values()] if ranks is None else ranks
        self.probes.collect_dumps(sorted(self.ranks.keys() & chosen), done)

    def collect_stacks(self, ranks: Sequence[int] | None, done: Callable[[str], None]) -> None:
        parts: list[list[dict[int, list[str]]]] = []

        def add(answers: list[dict[int, list[str]]]) -> None:
            parts.append(answers)
            if len(parts) == 2:
                done(stacks.merge({k: v for part in parts for d in part for k, v in d.items()}))

        self.collect_dumps(lambda dumps: add([dumps]), ranks)
        if ranks is None or set(ranks) - self.ranks.keys():
            self._peers.gather(add, "dumps", ranks)
        else:
            add([])

    def stacks(self, ranks: Sequence[int] | None = None) -> str:
        found: list[str] = []
        self.collect_stacks(ranks, found.append)
        self._loop.run_until(lambda: found or self._context.orders.kill)
        return "".join(found)

    def reap(self) -> None:
        for pid, returncode in list(tree.reap()):
            if rank := self.running.pop(pid, None):
                self._on_exit(rank, returncode)
            elif on_exit := self._context.helpers.pop(pid, None):
                on_exit(returncode)
            elif pid == self._template.pid:
                self._template.on_exit()
            elif (
                returncode in (-signal.SIGTERM, -signal.SIGKILL)
                and self.first_finish
                and not self.running
            ):
                self.strays_ended += 1

    def close(self) -> None:
        self.probes.close()
        for rank in self.ranks.values():
            rank.close()
        self._loop.unwatch(self.rendezvous.fileno())
        self.rendezvous.state = None
        self.rendezvous.close()

    def _on_exit(self, rank: Rank, returncode: int) -> None:
        self.probes.of(rank.number)  # its last words come first
        rank.drain()
        rank.evidence.returncode, rank.waiting = returncode, None
        if returncode and rank.evidence.pid != rank.pid:
            self._weigh_wrapper(rank, returncode)
        raised = rank.evidence.raised
        # A wrapper may forgive its own script, but not hide that the ranks lost each other.
        if returncode or (raised and raised.is_effect):
            self._note_trouble(rank, time.monotonic(), fatal=True)
        elif self.first_finish is None:
            self.first_finish = time.monotonic()
        if raised and not (rank.evidence.failed or rank.evidence.signalled or raised.printed):
            self._context.console.say(
                f"warning: {name_rank(rank.number)} raised {raised.headline}, "
                "but the wrapper around it exited with code 0"
            )
        self._peers.note(rank.evidence)  # ahead of what its victims will have to say
        self._announce(rank, None)
        self._context.tell("exited", rank.number, returncode)

    def _weigh_wrapper(self, rank: Rank, returncode: int) -> None:
        """The wrapper may have forgiven its script, and then failed for a reason of its own."""
        evidence = rank.evidence
        if evidence.trouble_at and not (
            evidence.is_effect or evidence.cut_short or evidence.signalled
        ):
            passed_on = returncode == (evidence.exit_call[0] if evidence.exit_call else 1)
            if not passed_on or rank.stderr.active_at > rank.doomed_at:
                evidence.earlier = evidence.raised or evidence.earlier
                evidence.raised = evidence.exit_call = None

    def _note_trouble(self, rank: Rank, when: float, *, fatal: bool) -> None:
        evidence = rank.evidence
        if evidence.signalled:  # it is only doing as it was told
            return
        evidence.trouble_at = evidence.trouble_at or when
        evidence.last_words = "\n".join(rank.stderr.recent()[-3:])
        if fatal:
            evidence.failed = self.has_failure = True
        self._peers.note(evidence)

    def _announce(self, rank: Rank, pid: int | None) -> None:
        how, failed = blame.how_it_left(rank.evidence), rank.evidence.failed
        self.rendezvous.add_exit(RankExit(rank.number, pid, how, failed=failed))

    def _on_probe(self, probe: RankConnection, word: str, fields: list[str]) -> None:
        rank = self.ranks[probe.rank]
        evidence = rank.evidence
        if word == "hello" and not self.has_failure and rank.running:
            # A wrapper that starts another script has dealt with whatever became of the last.
            earlier = evidence.raised or evidence.earlier
            rank.evidence = blame.Evidence(
                rank.number, probe.pid, earlier=earlier, signalled=evidence.signalled
            )
        elif word == "raised":
            when, summary, origin, traceback, printed = fields
            self._on_raised(rank, probe, blame.Raised(summary, origin, traceback, printed == "1"))
            self._on_doomed(rank, probe, float(when))
        elif word == "exiting":
            rank.drain()
            evidence.exit_call = int(fields[1]), fields[2]
            if fields[3:]:  # it was handling an exception
                evidence.raised = blame.Raised(fields[3], fields[4], fields[5], printed=True)
            self._on_doomed(rank, probe, float(fields[0]))
        elif word == "finished" and probe.pid == rank.pid and not evidence.signalled:
            evidence.finished = True
        elif word == "quit":
            evidence.quit_debugger = True
            self._note_trouble(rank, time.monotonic(), fatal=True)
            probe.answer()
        elif word == "debug" and not evidence.signalled:
            rank.drain()
            self.debugging.ask(probe)
        elif word == "resume":
            self.debugging.give_back(probe)
        elif word == "closed":
            self._on_closed(rank, probe)

    def _on_raised(self, rank: Rank, probe: RankConnection, raised: blame.Raised) -> None:
        rank.drain()
        rank.evidence.raised = raised
        if raised.printed:
            return
        worth_showing = not raised.is_effect and not raised.summary.startswith(
            ("KeyboardInterrupt", "bdb.BdbQuit")
        )
        # A wrapper may carry on, and then no report would ever show this.
        at_once = worth_showing and probe.pid != rank.pid
        rank.stderr.add(raised.traceback.encode(), console=at_once)
        if worth_showing and not at_once:
            self.held[rank.number] = raised

    def _on_doomed(self, rank: Rank, probe: RankConnection, when: float) -> None:
        """A script has ended badly, although threads or exit hooks may keep its process alive."""
        wrapped = probe.pid != rank.pid
        rank.evidence.pid, rank.doomed_at = probe.pid, time.monotonic()
        self._note_trouble(rank, when, fatal=not wrapped)
        self._announce(rank, probe.pid if wrapped else None)
        if wrapped:  # its wrapper decides whether the rank has failed, so let that go on
            self._loop.after(self.linger, partial(self._cut_short, rank, probe))
        probe.answer()

    def _cut_short(self, rank: Rank, probe: RankConnection) -> None:
        if probe in self.probes.of(rank.number) and not rank.evidence.signalled:
            rank.evidence.cut_short = True
            self._context.console.say(
                f"killing {name_rank(rank.number)}'s script, which has failed but does not exit"
            )
            tree.send([probe.pid], signal.SIGKILL)

    def _on_closed(self, rank: Rank, probe: RankConnection) -> None:
        self.debugging.give_back(probe)
        if (start := probe.dump.find("Fatal Python error")) >= 0:
            rank.drain()
            rank.evidence.crash, rank.evidence.pid = probe.dump[start:], probe.pid
            rank.stderr.add(rank.evidence.crash.encode(), console=probe.pid != rank.pid)
            self._note_trouble(rank, time.monotonic(), fatal=False)
        if probe.pid != rank.pid:
            self._announce(rank, probe.pid)

    def _on_waiting(self, number: int, note: Waiting) -> float:
        rank = self.ranks[number]
        waited = self._loop.clock.since(note.since)
        rank.waiting = note if note.state == "slow" else None
        if note.state == "recovered":
            rank.evidence.collective_error = None
        elif note.state not in ("slow", "done"):
            if not rank.evidence.trouble_at:  # else it is about a task that the script left behind
                rank.evidence.collective_error = note
                self._peers.note(rank.evidence)
        elif rank.waiting and waited >= note.warn_after and not self.has_failure:
            if self._peers.leads:
                self.warn(number, note.call, note.ranks, waited)
            else:
                self._peers.tell(LEADER, "news", "late", number, note.call, note.ranks, waited)
        return waited

    def warn(self, waiter: int, call: str, ranks: Sequence[int], waited: float) -> None:
        # Once for each absent rank, however many wait for it.
        since = time.monotonic() - waited
        absent = [rank for rank in ranks if self._warned.get(rank, 0) < since]
        if not absent:
            return
        self._warned |= dict.fromkeys(absent, time.monotonic())
        message = (
            f"warning: {name_rank(waiter)} has waited {duration(waited)} "
            f"for {name_ranks(absent)} in {call}"
        )
        say = self._context.console.say
        self._loop.soon(lambda: self.collect_stacks(absent, lambda text: say(f"{message}\n{text}")))
