"""The agents that are running an attempt, their ranks' store, and the news that all must hear.

When a job ends, every rank exits and every host leaves. Telling each host of each would take a
number of messages that grows with the square of the job. So after it has sent news, the hub
collects more for a time that grows with the job, and then sends all hosts one shared message.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from oarlock.env.rank_id import RankId
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages
from oarlock.rendezvous.hub.messages import FromHub, HostInfo
from oarlock.rendezvous.store import exits
from oarlock.rendezvous.store import messages as store
from oarlock.rendezvous.store.messages import Answer, RankExit, Relayed, Requester
from oarlock.rendezvous.store.state import StoreState

Send = Callable[[Iterable[bytes], FromHub], None]

# A message to one host costs the hub about a tenth of this, in seconds.
_PAUSE_PER_HOST = 0.0005


def batching_pause(hosts: int) -> float:
    """Return for how many seconds a job of so many hosts collects messages, to send them as one."""
    return hosts * _PAUSE_PER_HOST


class HubRound:
    def __init__(self, hosts: dict[bytes, HostInfo], job_id: str, send: Send) -> None:
        self.agents = list(hosts)
        # An agent that is lost is taken out of `positions`, so its first key is the leader.
        self.positions = {agent: position for position, agent in enumerate(hosts)}
        self.finished: set[bytes] = set()
        self.told_of_newcomers = False
        self._hosts = hosts
        self._send = send
        self._first_ranks: dict[bytes, tuple[int, int]] = {}  # a trainer's and a server's index
        trainers = servers = 0
        for agent, host in hosts.items():
            self._first_ranks[agent] = trainers, servers
            trainers += len(host.ranks)
            servers += len(host.servers)
        self._store = StoreState(trainers, job_id, self._respond)
        # Each agent's replies are collected, and sent in order.
        self._replies: defaultdict[bytes, list[messages.StoreReply]] = defaultdict(list)
        self._untold_losses: list[messages.HostLost] = []
        self._told_generation = 0
        self._told_exits = 0
        self._news_at = -math.inf  # The next news may be sent at this time.
        self._waiting_for_news: list[Requester] = []

    @property
    def leader(self) -> bytes:
        return next(iter(self.positions))

    def others(self, agent: bytes) -> list[bytes]:
        return [other for other in self.positions if other != agent]

    def serve_store(self, agent: bytes, items: Iterable[Relayed | RankExit]) -> None:
        for item in items:
            if isinstance(item, RankExit):
                self._store.add_exit(item)
                continue
            for client, id, rank in item.askers:
                self._serve(Requester(client, id, agent, rank), item.operation)
        if self._store.exits.generation != self._told_generation:
            self._send_news()  # A relay must know of a generation before its ranks do.
        self._send_replies()

    def lose(self, agent: bytes, how: str) -> None:
        was_leader = agent == self.leader
        lost = messages.HostLost(self.positions.pop(agent), how, agent in self.finished)
        self._untold_losses.append(lost)
        # The leader must hear of a loss before it hears from the victims, so it is told at once.
        if self.positions and was_leader:
            self._send([self.leader], messages.News(self._untold_losses))
        elif self.positions:
            self._send([self.leader], messages.News([lost]))
        host = self._hosts[agent]
        trainer, server = self._first_ranks[agent]
        ids = [RankId("trainer", trainer + index) for index in range(len(host.ranks))]
        ids += [RankId("server", server + index) for index in range(len(host.servers))]
        for id in ids:
            exit = RankExit(id.number, None, f"was on {host.name}, which {how}", failed=True)
            self._store.add_exit(exit)
        self._send_replies()

    def send_news_if_due(self, now: float) -> float | None:
        """If news must wait, return after how many seconds to call this again."""
        if not self._untold_losses and not self._has_untold_exits:
            return None
        if now < self._news_at:
            return self._news_at - now
        self._news_at = now + batching_pause(len(self.agents))
        self._send_news()
        self._send_replies()
        return None

    @property
    def _has_untold_exits(self) -> bool:
        # The exits interest nobody until some rank uses the store, and many jobs never do.
        is_used = bool(self._store.ranks_by_pid)
        return is_used and self._told_exits < len(self._store.exits.entries)

    def _serve(self, requester: Requester, operation: store.Operation) -> None:
        if self._ends_generation(operation) and self._has_untold_exits:
            self._send_news()  # The ranks must hear of a failure before they hear of its effect.
        # The answers to these two promise that the exits so far are on their way to the ranks.
        if isinstance(operation, store.GiveUp):
            self._store.handle(requester._replace(id=store.NO_REPLY), operation)
            operation = store.Ping()
        if isinstance(operation, store.Ping) and self._has_untold_exits:
            self._waiting_for_news.append(requester)
        else:
            self._store.handle(requester, operation)

    def _ends_generation(self, operation: store.Operation) -> bool:
        current = self._store.exits.generation
        return isinstance(operation, store.EndGeneration) and operation.generation == current

    def _send_news(self) -> None:
        log = self._store.exits
        outdated = None
        if log.generation != self._told_generation:
            outdated = log.outdated
            self._told_generation = log.generation
            self._told_exits = 0
        untold = exits.merge(log.entries[self._told_exits :])
        self._send(self.positions, messages.News(self._untold_losses, outdated, untold))
        self._told_exits = len(log.entries)
        self._untold_losses = []
        waiting, self._waiting_for_news = self._waiting_for_news, []
        self._respond(waiting, store.Done())

    def _respond(self, requesters: Sequence[Requester], answer: Answer) -> None:
        """Encode an answer once, and have each host sent one copy for all of its ranks."""
        waiting = [requester for requester in requesters if requester.id != store.NO_REPLY]
        if not waiting:
            return
        encoded = protocol.encode(answer, compact=True)
        for client, id, agent, _ in waiting:
            replies = self._replies[agent]
            if not replies or replies[-1].answer != encoded:
                replies.append(messages.StoreReply([], encoded))
            replies[-1].requests.append((client, id))

    def _send_replies(self) -> None:
        for agent, replies in self._replies.items():
            for reply in replies:
                self._send([agent], reply)
        self._replies.clear()
