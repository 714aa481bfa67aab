"""An agent's events and requests: what a real job emits, and what the subscribers make of it."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

from oarlock import linux
from oarlock.launcher import events
from oarlock.launcher.jobs import control
from oarlock.launcher.jobs.status import StatusTracker
from oarlock.launcher.requests import Stop


def test_a_job_tells_its_whole_story_in_order(sandbox):
    source = """
        import oarlock
        from oarlock.rendezvous.protocol import FrameReader
        seen, feed = [], FrameReader.feed
        def listen_in(reader, data):
            seen.extend(new := feed(reader, data))
            return new
        FrameReader.feed = listen_in
        def work():
            assert os.environ["OARLOCK_ATTEMPT"] == "1"
        oarlock.spawn(work, nprocs=1, max_restarts=1)
        print(*(type(each.change).__name__ for each in seen if type(each.change).__name__ != "Notice"))
        print(all(abs(each.time - seen[0].time) < 600 for each in seen), seen[-1].change.outcome.attempts)
    """
    story, facts = (
        sandbox.popen([sys.executable, sandbox.script(source)]).finish(0).out.splitlines()
    )
    assert story.count(" Recording") == 1
    story = story.replace(" Recording", "")
    assert story.replace(" RankStateChanged", "").split() == [
        *("JobStarted", "AttemptStarted", "RankStarted", "RankExited", "RanksClosed", "Restarting"),
        *("AttemptStarted", "RankStarted", "RankExited", "RanksClosed", "JobEnded"),
    ]
    assert "RankStarted RankStateChanged" in story
    assert facts == "True 2"


def test_the_control_socket_takes_the_same_requests_as_the_keepers_pipe(sandbox):
    job = sandbox.start("print('ready'); forever()").expect("ready", 2)
    (path,) = sandbox.control_sockets()
    assert control.ask(path, "no request", str) is None
    control.ask(path, Stop(signal.SIGTERM), None)
    assert job.finish(143).err == ""


def test_a_ranks_status_follows_from_its_events():
    stream, tracker = events.EventStream(), StatusTracker()
    stream.subscribe(tracker)
    stream.emit(events.JobStarted("id", "instance", "a", 7, ["train.py"]))
    stream.emit(events.AttemptStarted(0, "id", "instance", ["a"], 1))
    steps = [
        (events.RankStarted(0, 0, "a", 8), "running"),
        (events.RankWaiting(0, "barrier()", [1]), "waiting"),
        (events.RankStateChanged(0, "debugging"), "debugging"),
        (events.Suspended(True), "suspended"),
        (events.Suspended(False), "debugging"),
        (events.RankStateChanged(0, "stopping"), "stopping"),
        (events.RankStateChanged(0, "running"), "stopping"),
        (events.RankExited(0, 0, 1), "exited"),
        (events.RankStateChanged(0, "failed"), "failed"),
    ]
    for change, state in steps:
        stream.emit(change)
        assert [rank.state for rank in tracker.ranks()] == [state]
    stream.emit(events.AttemptStarted(1, "the hub's id", "instance", ["a", "b"], 6))
    stream.publish(events.Event(0, events.RankStarted(1, 5, "b", 9), is_remote=True))
    status = tracker.job(tracker.ranks())
    assert (status.job_id, status.attempt, status.pid, status.ranks) == ("the hub's id", 1, 7, [])


def test_measuring_finds_new_children_and_reads_about_an_outsider_only_once(monkeypatch):
    monkeypatch.setattr(linux.processes, "time", SimpleNamespace(monotonic=lambda: 0))
    families, me = linux.Families(), os.getpid()
    families.of({me})
    asked, stat_fields = [], linux.processes._stat_fields
    monkeypatch.setattr(
        linux.processes, "_stat_fields", lambda pid: asked.append(pid) or stat_fields(pid)
    )
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        ((root, *descendants),) = families.of({me})
    assert root.pid == me
    assert child.pid in [process.pid for process in descendants]
    assert os.getppid() not in asked


def test_measuring_follows_a_change_of_parent_and_a_pid_that_is_used_again(monkeypatch):
    parents, clock = {10: 1, 11: 10, 12: 11, 13: 11, 20: 1}, SimpleNamespace(monotonic=lambda: 0)

    def describe(pids):
        return {pid: linux.Process(pid, parents[pid], 0, 0, 0, 0, 0) for pid in pids}

    monkeypatch.setattr(linux.processes, "time", clock)
    monkeypatch.setattr(linux.processes, "_namespace_depth", lambda: 0)
    monkeypatch.setattr(linux.processes, "_numbers_in_proc", lambda: set(parents))
    monkeypatch.setattr(linux.processes, "_processes", describe)
    families = linux.Families()

    def members():
        (family,) = families.of({10})
        return {process.pid for process in family}

    assert members() == {10, 11, 12, 13}
    del parents[11]
    parents |= {12: 10, 13: 1}
    assert members() == {10, 12}
    parents |= {20: 10, 21: 20}
    clock.monotonic = lambda: 61
    assert members() == {10, 12, 20, 21}
