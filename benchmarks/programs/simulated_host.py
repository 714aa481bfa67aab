"""A host that takes part in a real job without any process of its own. many_hosts.py uses it.

Its link to the hub is the agent's own code: HubClient with its encrypted socket, RemotePeers and
the store's Relay. What stands in for the rest is here. A rank is a generator, which yields the
requests that a real rank makes, and is sent their answers. It does nothing with those but check
them, and never connects to another rank.
"""

import collections
import functools
import itertools
import random

from oarlock.env.ports import Ports
from oarlock.kernels.calls import Call, caller
from oarlock.kernels.peers.directory import INIT, Contact
from oarlock.launcher.cluster import peers, registration
from oarlock.launcher.cluster.hub_client import HubClient
from oarlock.launcher.cluster.hub_connection import Master
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.raised import Raised
from oarlock.launcher.requests import LongWait, RequestRouter, StopRequest
from oarlock.rendezvous import links, protocol, sockets
from oarlock.rendezvous.hub import roster
from oarlock.rendezvous.store import messages as store

CALL = "all_reduce(float32[4], op=sum) at train.py:40"


def share_among_hosts():
    """Do once what real hosts do side by side, and what would take one process far too long.

    That is to start ZeroMQ's threads, and to decode what all hosts are sent alike, such as the list
    of hosts. The hub sees no difference.
    """
    links.new_context = sockets.shared_context
    protocol.decode = functools.lru_cache(64)(protocol.decode)
    roster.unpack = functools.cache(roster.unpack)
    read_round, numbering = registration.read_round, peers.numbering
    rounds, numbers = {}, []

    def read_round_once(spec, hosts, started):
        if started.number not in rounds:
            rounds[started.number] = read_round(spec, hosts, started)
            numbers[:] = numbering(rounds[started.number].hosts)
        return rounds[started.number]._replace(position=started.position)

    registration.read_round = read_round_once
    peers.numbering = lambda hosts: numbers


class Ranks:
    """Takes the place of a host's StoreServer, and of the ranks that are connected to that."""

    address = ""

    def __init__(self, on_script_ended):
        self.state = None
        self._on_script_ended = on_script_ended
        self._ids = itertools.count(1)
        self._waiting = {}
        self._answered = collections.deque()

    def start(self, rank, script):
        self._answered.append((rank, script, None))

    def stop(self):
        self.state = None
        self._waiting.clear()
        self._answered.clear()

    def notify(self, client, operation):
        self.state.handle(store.Requester(client, next(self._ids)), operation)

    def respond(self, requesters, answer):
        for requester in requesters:
            if requester.id in self._waiting:
                assert isinstance(answer, store.Done), answer
                self._answered.append((*self._waiting.pop(requester.id), answer.value))

    def serve(self):
        while self._answered:
            rank, script, value = self._answered.popleft()
            try:
                operation = script.send(value)
            except StopIteration:
                self._on_script_ended()
            else:
                id = next(self._ids)
                self._waiting[id] = rank, script
                self.state.handle(store.Requester(b"%d" % rank, id), operation)


class SimulatedHost(HubClient):
    """`tally` counts the rounds that hosts have "joined" and the scripts that have "ended"."""

    def __init__(self, loop, spec, node, token, tally):
        self.address = f"127.{1 + node // 250}.{node % 250}.1"
        host = spec.host._replace(name=f"node{node}", address=self.address)
        cluster = spec.cluster._replace(node=node)
        spec = spec._replace(host=host, cluster=cluster)
        self._chance = random.Random(node)
        ports = Ports(1, 2, 3, tuple(self._free_port() for _ in range(host.nprocs)))
        self.ranks = Ranks(lambda: tally.update(["ended"]))
        parts = self.ranks, EventStream(), RequestRouter(), StopRequest()
        settings = registration.job_settings(spec)
        super().__init__(loop, spec, ports, *parts, token, settings, started_remotely=True)
        self._tally = tally
        self._has_stopped = False

    def join(self):
        self._connection.master = Master(self._cluster.master, self.address, "")
        self._connect()

    def run(self, script):
        """Have all ranks run one of the methods below."""
        for rank in self._evidence:
            self.ranks.start(rank, script(self, rank))
        self.ranks.serve()

    def on_message(self, message):
        """After each message, take the steps that `Agent` and `Attempt` would take."""
        before = self._peers
        super().on_message(message)
        assert not self.failure, self.failure.summary
        peers = self._peers
        if peers is not before:
            self._begin_attempt()
        elif peers and peers.leaders_decision and not self._has_stopped:
            self._stop_ranks()
        elif peers and peers.final_decision and self._has_stopped:
            self._has_stopped = False
            peers.leaders_decision = None
            self._ask_to_join()

    def init(self, rank):
        job_id = self._peers.round.spec.job_id
        yield store.Join(job_id, rank, rank)
        yield store.Join(job_id, rank, rank, is_further=True)
        self.ranks.notify(b"%d" % rank, store.WatchExits(0, 0))
        contact = Contact(f"\0oarlock-{self._chance.randbytes(16).hex()}", b"\xff" * 16)
        entry = store.Entry(contact, rank)
        passed = yield store.Barrier(0, f"\0{INIT}", (True, False), [], self.address, entry)
        _, _, hosts, table = passed
        assert hosts[rank] == min(self._evidence)
        contacts = yield store.LookUp(table, [0, *self._evidence])
        assert ["Contact", *contact] in contacts
        call = Call("oarlock.init", caller())
        everyone = [(0, self._size, 1)]
        yield store.Barrier(0, "\0backend", (call.signature, str(call), "train.py:9"), everyone)
        entry = store.Entry((self.address, self._free_port()))
        *_, self._tcp_table = yield store.Barrier(0, f"\0{INIT}", None, [], None, entry)

    def find_partners(self, rank):
        """In the first small collective, a host's first rank dials one host for each round."""
        if rank == min(self._evidence):
            distances = [len(self._evidence) << round for round in range(20)]
            partners = [rank + distance for distance in distances if rank + distance < self._size]
            if partners:
                assert len((yield store.LookUp(self._tcp_table, partners))) == len(partners)

    def barrier(self, rank):
        yield store.Barrier(None, "", None, [])

    def enter_collective(self, rank):
        if rank != self._absent:
            yield store.Reached(0, "simulated", 1)

    def name_absent_rank(self, rank):
        if rank != self._absent:
            while (yield self._who_is_behind()) != [[self._absent, self._size, 1]]:
                # The hub has yet to hear of some other host's progress. Without a round trip, the
                # relay would repeat its answer for ever.
                yield store.Ping()
            yield store.Waiting("slow", CALL, [self._absent], 0.0, 60.0)

    def fail(self, rank):
        """The absent rank raises. Half of the others then raise too, and the rest are stopped."""
        if rank == self._absent:
            self._raise(rank, "KeyError: 'label'")
            return
        yield store.WatchExits(0, 0)
        if self._chance.randrange(2):
            yield self._who_is_behind()
            yield store.Waiting("lost", CALL, [self._absent], 0.0, 60.0)
            yield store.GiveUp(0, "simulated", "gave up on an earlier call", rank)
            self._raise(rank, f"oarlock.errors.PeerLost: {CALL} cannot finish: rank {self._absent}")

    def _free_port(self):
        return self._chance.randrange(32768, 61000)

    def _who_is_behind(self):
        # The collective is among the simulated ranks, as the real ones would try to dial them.
        return store.FindBehind(0, "simulated", 1, [(len(self._evidence), self._size, 1)])

    def _begin_attempt(self):
        self._size = len(self._peers.round.hosts) * self._spec.host.nprocs
        self._absent = self._size - 1
        name = self._spec.host.name
        self._evidence = {rank: Evidence(rank, name) for rank in self._peers.own_ranks}
        self.open_store(self._on_waiting)
        self._tally["joined"] += 1

    def _on_waiting(self, rank, waiting):
        if waiting.state == "slow":
            self._peers.tell_leader(LongWait([rank], waiting.call, waiting.ranks, 61.0))
        else:
            self._evidence[rank].collective_failed(waiting)
            self._peers.note(self._evidence[rank])
        return 61.0

    def _raise(self, rank, summary):
        traceback = '  File "train.py", line 40, in step\n' * 20 + summary
        raised = Raised(summary, summary, traceback, printed=False)
        self._evidence[rank].script_failed(0, self._loop.clock.now(), [], raised)
        self._peers.note(self._evidence[rank])
        self._relay.add_exit(store.RankExit(rank, None, f"raised {summary}", failed=True))

    def _stop_ranks(self):
        self._has_stopped = True
        for rank, evidence in self._evidence.items():
            if evidence.collective_error and not evidence.failed:
                self._raise(rank, f"oarlock.errors.PeerLost: {CALL} cannot finish")
            if not evidence.failed:
                evidence.was_told_to_stop()
            evidence.process_exited(1 if evidence.failed else -15, self._loop.clock.now(), [])
            self._peers.note(evidence)
            self._relay.add_exit(store.RankExit(rank, None, "was stopped"))
        self._relay.flush()
        self.ranks.stop()
        self._peers.send_results(list(self._evidence.values()), None)
