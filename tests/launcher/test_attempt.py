"""An attempt's course and an agent's wait for its hosts, on made-up time and without processes."""

from types import SimpleNamespace
from unittest import mock

import pytest
from fake_time import FakeLoop
from test_evidence import PEER_LOST, PID, error, running
from test_shutdown import Ranks

from oarlock.env.ports import Ports
from oarlock.env.spec import make_spec
from oarlock.launcher.agent import attempt as attempt_module
from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.agent.idleness import IdleWatch
from oarlock.launcher.cluster import hub_client
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import EventStream, Notice
from oarlock.launcher.failure import policy
from oarlock.launcher.requests import GetQuietTime, IsIdle, RequestRouter, StopRequest
from oarlock.launcher.round import Round
from oarlock.rendezvous.hub import messages as hub
from oarlock.rendezvous.store import wait

PORTS = Ports(1, 2, 3, (4, 5))


def notices(events):
    """Return a list that fills with the text of each notice."""
    said = []

    def listen(event):
        if isinstance(event.change, Notice):
            said.append(event.change.text)

    events.subscribe(listen)
    return said


class Job(Ranks):
    """An attempt of two ranks that are running already, and that never write anything."""

    plans = ()

    def __init__(self, *flags):
        super().__init__([running(0), running(1)])
        flags += (("no-watch", "1"),)  # These ranks have no processes whose idleness could be seen.
        self.spec = make_spec([("nprocs", "2"), ("device", "cpu"), *flags], None, {})
        self.monitor.on_waiting = lambda rank, waiting: None
        requests = RequestRouter()
        self.peers = Peers(Round(0, 0, self.spec, [self.spec.host], PORTS), self.loop, requests)
        self.cluster, events = mock.Mock(), EventStream()
        self.said = notices(events)
        parts = self.loop, events, requests, self.stop, mock.Mock(), self.cluster, self.peers, self
        self.attempt = Attempt(*parts, job_started_at=self.loop.clock.now())

    prepare = close = show_other_errors = lambda self, *_: None

    def __contains__(self, number):
        return True

    def __getitem__(self, number):
        return self.ranks[number]

    def last_output_at(self):
        return 0.0

    def collect_dumps(self, ranks, done):
        done({rank: [] for rank in ranks})

    def fail(self, rank, summary):
        evidence = self.ranks[rank].evidence
        evidence.script_failed(PID, self.loop.clock.now(), [], error(summary))
        self.peers.note(evidence)


def test_the_first_decision_comes_before_any_signal_and_the_last_knows_the_victims(monkeypatch):
    job, decisions = Job(("max-restarts", "1")), []

    def decide(situation):
        decision = policy.decide(situation)
        decisions.append((len(job.signals), decision.action, decision.failure.victims))
        return decision

    monkeypatch.setattr(attempt_module, "decide", decide)
    job.loop.after(60, lambda: job.fail(1, "KeyError"))
    job.loop.after(60.1, lambda: job.fail(0, PEER_LOST))
    assert job.attempt.run().failure.rank == 1
    assert decisions == [(0, "restart", []), (2, "restart", [0])]


@pytest.mark.parametrize(("cause_after", "culprit"), [(4.9, 1), (5.1, 0)])
def test_a_victims_failure_waits_a_few_seconds_for_its_cause(cause_after, culprit):
    job = Job()
    job.attempt._store.has_joined = lambda rank: False
    job.loop.after(1, lambda: job.fail(0, PEER_LOST))
    job.loop.after(1 + cause_after, lambda: job.fail(1, "KeyError"))
    assert job.attempt.run().failure.rank == culprit


def test_output_on_another_host_keeps_the_job_from_stalling():
    job = Job(("stall-timeout", "10"))

    def gather(request, expected, done, within=None):
        """The other host writes all the time, until 95 seconds into the job."""
        if isinstance(request, GetQuietTime):
            done([max(0.0, job.loop.elapsed - 95)])

    job.peers.gather = gather
    failure = job.attempt.run().failure
    assert (failure.kind, failure.stopped) == ("stall", [0, 1])
    assert job.signals[0][0] == pytest.approx(105, abs=0.3)


@pytest.mark.parametrize(
    ("still_there", "answers", "is_idle"),
    [(2, [True, True], True), (2, [True], False), (1, [True], True)],
)
def test_a_host_that_does_not_answer_is_not_idle_unless_it_has_left(still_there, answers, is_idle):
    loop, peers, stacks = FakeLoop(), mock.Mock(is_shutting_down=False), mock.Mock()
    spec = SimpleNamespace(warn_after=10, no_watch=False)
    peers.round = SimpleNamespace(spec=spec, hosts=["remote launcher", "a", "b"])
    peers.other_count = still_there
    peers.gather = lambda request, expected, done: done(answers)
    no_ranks = mock.MagicMock(plans=[], last_output_at=lambda: 0.0)
    IdleWatch(loop, EventStream(), RequestRouter(), peers, no_ranks, stacks, lambda _: False)
    loop.advance(100)
    assert stacks.collect.called == is_idle


@pytest.mark.parametrize(("started", "is_idle"), [(0, False), (1, False), (2, True)])
def test_a_host_that_is_still_preloading_or_starting_is_not_idle(started, is_idle):
    loop, requests, peers = FakeLoop(), RequestRouter(), mock.Mock(is_leader=False)
    peers.round.spec.warn_after = 10
    ranks = mock.MagicMock(plans=[0, 1], last_output_at=lambda: 0.0)
    ranks.__iter__.return_value = [mock.Mock(process=mock.Mock(running=False))] * started
    IdleWatch(loop, EventStream(), requests, peers, ranks, mock.Mock(), lambda _: False)
    answers = []
    requests.submit(IsIdle(), answers.append)
    assert answers == [is_idle]


def test_a_collective_warns_at_half_its_timeout_and_neither_counts_a_pause(monkeypatch):
    job = Job()
    clock = job.loop.clock
    monkeypatch.setattr(wait, "time", SimpleNamespace(monotonic=clock.now))
    agent = SimpleNamespace(
        has_agent=True, ask=lambda report, _: job.attempt._on_waiting(0, report)
    )
    waiting = wait.Wait(agent, "barrier()", timeout=20)
    job.loop.after(2, lambda: clock.set_paused("suspended", True))
    job.loop.after(102, lambda: clock.set_paused("suspended", False))
    warned_at = []

    def keep_waiting():
        while True:
            job.loop.advance(waiting.until_check())
            waiting.check([1])
            job.loop.turn(0)
            if job.said:
                warned_at.append(job.loop.elapsed)

    with pytest.raises(TimeoutError, match="after 20 s: rank 1 did not arrive"):
        keep_waiting()
    assert (warned_at[0], job.loop.elapsed) == pytest.approx((110, 120), abs=0.1)
    (warning,) = job.said
    assert warning.startswith("warning: rank 0 has waited 10 s for rank 1 in barrier()\nrank 1:")


@pytest.mark.parametrize(
    ("attendance", "summary"),
    [
        (None, "waited 100 s (--join-timeout) for the master at a:1, which node 0 should open"),
        (hub.Attendance(2, [1], False), "for node 1 (2 of 3 hosts are here)"),
        (hub.Attendance(3, [], True), None),
    ],
    ids=["no hub", "a host is missing", "spare"],
)
def test_the_join_timeout_says_what_was_awaited_and_spares_a_spare(
    monkeypatch, attendance, summary
):
    loop, events, stop = FakeLoop(), EventStream(), StopRequest()
    said = notices(events)
    connection = mock.Mock(place="a:1", hub=None, lookup_problem="", is_up=attendance is not None)
    connection.send = lambda message: client.on_message(attendance)
    monkeypatch.setattr(hub_client, "HubConnection", lambda *_: connection)
    flags = {"nnodes": "3", "node-rank": "2", "master": "127.0.0.1:1", "join-timeout": "100"}
    spec = make_spec([*flags.items(), ("device", "cpu")], None, {})
    parts = loop, spec, PORTS, mock.Mock(), events, RequestRouter(), stop
    client = hub_client.HubClient(*parts, b"token", hub.JobSettings(3, 3, {}))
    loop.after(1000, lambda: setattr(stop, "signal", 15))
    assert client.next_round(0) is None
    if summary is None:
        assert (client.failure, loop.elapsed) == (None, pytest.approx(1000))
        assert said[0] == "waiting for a place in the job, which is running"
    else:
        assert client.failure.summary.endswith(summary)
        assert (client.failure.exit_code, loop.elapsed) == (124, pytest.approx(100))
