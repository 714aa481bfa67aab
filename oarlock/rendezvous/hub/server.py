"""Where the agents of a job on several hosts meet. Each holds one connection to it.

It seats them for one round after another, holds each round's store and barriers for their ranks,
passes their messages on, and says when one is lost. Judging a round is left to its first agent.

    agent: join, who, request, depart, tell, stopping, finished, verdict, give_up, leave
    hub:   refused, busy, present, round, reply, told, stopping, growing, lost, verdict, over,
       given_up
"""

import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from oarlock.env.rank_id import RankId
from oarlock.env.values import MAX_HOSTS
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub.roster import HostInfo, JobSettings, Roster
from oarlock.rendezvous.keys import Keys
from oarlock.rendezvous.protocol import ALL, LEADER
from oarlock.rendezvous.sockets import Listener, is_readable
from oarlock.rendezvous.store.messages import Answer, Operation, RankExit, Requester
from oarlock.rendezvous.store.state import StoreState

LAST_CALL = 5.0  # seconds after the latest arrival that an elastic job waits for more


class Hub:
    """Its owner calls `serve` whenever one of `descriptors` is readable, and lends it a timer."""

    def __init__(
        self,
        address: str,
        keys: Keys,
        after: Callable[[float, Callable[[], None]], None],
        say: Callable[[str], None],
        terms: JobSettings | None = None,  # without, it serves whichever job comes, one at a time
    ) -> None:
        self._listener = Listener(protocol.MAX_MESSAGE, heartbeats=True)
        try:
            self.address = self._listener.listen(address, keys)
        except OSError:
            self._listener.close()
            raise
        self.descriptors = [socket.fileno() for socket in self._listener.sockets]
        self._after, self._say, self._terms = after, say, terms
        self._wake_at = 0.0
        self._warned = False
        self._reset()

    @property
    def is_empty(self) -> bool:
        return not (self._roster and self._roster.seats)

    def serve(self) -> None:
        listener = self._listener
        while not listener.socket.closed:
            gone = listener.absent(self._roster.seats if self._roster else ())
            while is_readable(listener.socket):
                peer, *_, message = listener.socket.recv_multipart()
                self._handle(peer, message)
            for peer in gone:
                self._on_leave(peer, "has died, or cannot be reached")
            self._consider_round()
            if listener.strangers and not self._warned:
                self._warned = True
                self._say("refused a connection that lacks the job's token")
            if (delay := listener.until_roll_call()) is not None:
                self._wake_in(delay)
            if not is_readable(listener.socket):  # its descriptor signals only an edge
                return

    def close(self) -> None:
        self._listener.close(linger=1)

    def _reset(self) -> None:
        self._roster = self._terms and Roster(self._terms)
        self._job_id = ""
        self._instance = os.urandom(8).hex()  # tells this job from another of the same name
        self._playing: dict[bytes, int] = {}  # the round's agents, with their positions
        self._line_up: list[bytes] = []
        self._numbers: dict[bytes, list[int]] = {}  # of each one's ranks and servers
        self._rounds = self._restarts = 0
        self._arrival = 0.0
        self._announced: set[object] = set()
        self._finished: set[bytes] = set()
        self._ending: list[Any] = []

    def _wake_in(self, delay: float) -> None:
        now = time.monotonic()
        if not now < self._wake_at <= now + delay + 0.001:
            self._wake_at = now + delay
            self._after(delay, self.serve)

    def _send(self, peers: Iterable[bytes], *fields: Any) -> None:
        message = protocol.encode_fields(*fields)
        for peer in peers:
            self._listener.send(peer, [message])

    def _handle(self, peer: bytes, message: bytes) -> None:
        try:
            word, *fields = protocol.decode_fields(message)
            if word in ("join", "leave") or (self._roster and peer in self._roster.seats):
                getattr(self, f"_on_{word}")(peer, *fields)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            self._send([peer], "refused", str(error))

    def _on_join(self, peer: bytes, job_id: str, terms: Any, seat: Any) -> None:
        protocol.convert(["HostInfo", *seat], HostInfo)
        protocol.convert([job_id, ["JobSettings", *terms]], tuple[str, JobSettings])
        if not 1 <= terms[0] <= terms[1] <= MAX_HOSTS or not 0 <= (seat[1] or 0) < terms[1]:
            raise ValueError(f"a job has from 1 to {MAX_HOSTS} hosts")
        if self._ending:  # one that is new here may be of the next job
            known = self._roster and peer in self._roster.seats
            self._send([peer], *(self._ending if known else ["busy"]))
            return
        self._roster = self._roster or Roster(JobSettings(*terms))
        if peer not in self._roster.seats:
            self._arrival = time.monotonic()
        self._roster.admit(peer, JobSettings(*terms), HostInfo(*seat))
        self._job_id = self._job_id or job_id

    def _on_who(self, peer: bytes) -> None:
        assert self._roster
        spare = bool(self._playing) and peer not in self._playing
        self._send([peer], "present", self._roster.hosts, self._roster.missing()[:20], spare)

    def _consider_round(self) -> None:
        roster = self._roster
        if not roster or not roster.waiting or self._ending:
            return
        (least, most, _), left = roster.terms, self._arrival + LAST_CALL - time.monotonic()
        patient = roster.hosts < most and left > 0
        if patient:
            self._wake_in(left)
        elif self._playing:
            if roster.hosts - len(roster.waiting) < most and "growing" not in self._announced:
                self._announced.add("growing")
                self._send(list(self._playing)[:1], "growing", len(roster.waiting))
        elif roster.hosts >= least and len(roster.waiting) == len(roster.seats):
            self._begin(roster)

    def _begin(self, roster: Roster) -> None:
        self._line_up = roster.assign_node_ranks(first_time=not self._rounds)
        self._playing = {peer: position for position, peer in enumerate(self._line_up)}
        self._announced, self._arrival, ranks, servers = set(), 0.0, 0, RankId("server", 0).number
        for peer in self._line_up:
            seat = roster.seats[peer]
            own, served = len(seat.ranks), len(seat.servers)
            self._numbers[peer] = [*range(ranks, ranks + own), *range(servers, servers + served)]
            ranks, servers = ranks + own, servers + served
        self._state = StoreState(ranks, self._job_id, self._reply)
        facts = (
            self._rounds,
            self._restarts,
            self._job_id,
            roster.pack(self._line_up),
        )
        for peer, position in self._playing.items():
            self._send([peer], "round", self._instance, position, *facts)
        self._rounds += 1
        self._finished.clear()

    def _on_request(self, peer: bytes, client: bytes, id: int, operation: bytes) -> None:
        if peer in self._playing:
            self._state.handle(Requester(client, id, peer), protocol.decode(operation, Operation))

    def _reply(self, requesters: Iterable[Requester], answer: Answer) -> None:
        for client, id, agent in requesters:
            self._send([agent], "reply", client, id, protocol.encode(answer))

    def _on_depart(self, peer: bytes, departure: Any) -> None:
        if peer in self._playing:
            self._state.add_exit(RankExit(*departure))

    def _on_tell(self, peer: bytes, whom: int, *message: Any) -> None:
        if peer in self._playing:
            if whom == ALL:
                peers = [other for other in self._playing if other != peer]
            else:
                peers = [next(iter(self._playing)) if whom == LEADER else self._line_up[whom]]
            self._send(peers, "told", self._playing[peer], *message)

    def _on_stopping(self, peer: bytes, number: int, ends_job: bool) -> None:
        """A scheduler signals all hosts, so this is passed on only once."""
        assert self._roster
        involved = peer in self._numbers or self._roster.seats[peer].has_hub
        if involved and ("stopping", ends_job) not in self._announced:
            self._announced.add(("stopping", ends_job))
            others = (p for p in (self._roster.seats if ends_job else self._playing) if p != peer)
            self._send(others, "stopping", self._roster.seats[peer].name, number, ends_job)

    def _on_verdict(self, peer: bytes, verdict: Any, restarts: int, code: int | None) -> None:
        """`code` is the job's, if there will be no further round."""
        assert self._roster
        if peer in self._playing:
            self._send((other for other in self._playing if other != peer), "verdict", verdict)
            self._playing, self._restarts = {}, restarts
            if code is not None:
                self._ending = ["over", code]
                self._send(self._roster.waiting, *self._ending)

    def _on_give_up(self, peer: bytes, failure: Any) -> None:
        assert self._roster
        self._ending = ["given_up", failure]
        self._send(self._roster.waiting - {peer}, *self._ending)

    def _on_finished(self, peer: bytes) -> None:
        """All of its ranks have succeeded, so the round no longer needs it."""
        self._finished.add(peer)

    def _on_leave(self, peer: bytes, how: str) -> None:
        if not self._roster or peer not in self._roster.seats:
            return
        name, numbers = self._roster.remove(peer).name, self._numbers.pop(peer, [])
        if (position := self._playing.pop(peer, None)) is not None:
            self._send(self._playing, "lost", position, how, peer in self._finished)
            for number in numbers:
                self._state.add_exit(
                    RankExit(number, None, f"was on {name}, which {how}", "", True)
                )
        if not self._roster.seats and not self._terms:
            self._reset()
