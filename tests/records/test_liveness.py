"""Which records count as running, and which are removed to make room."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

from oarlock import linux
from oarlock.errors import SettingError
from oarlock.launcher.jobs import ending, registry
from oarlock.records import folders, liveness, pruning, record
from oarlock.records.jobs import open_jobs
from oarlock.records.output import Chunk
from oarlock.records.record import open_record
from oarlock.records.writer import Batch, RecordWriter

ELSEWHERE = {"machine": "other", "boot": "other"}


def write_record(root, *, ended=False, age=0, size=0, hosts=1, format=1, **agent):
    """Write a record whose agent is this process, except for what `agent` changes."""
    path = Path(root, folders.new_name(hosts))
    path.mkdir()
    names = {"job_id": "id", "instance": path.name, "number": 0, "time": 1.0}
    launch = {"host": "host", "pid": 1, "command": ["true"], "options": [], "folder": None}
    agent = liveness.describe_this_agent(f"{root}/control") | agent
    entries = [{"event": "start", "format": format, **names, **launch, "agent": agent}]
    if ended:
        outcome = {"status": "succeeded", "exit_code": 0, "attempts": 1, "failure": None}
        entries.append({"event": "end", **names, **outcome, "ranks": [], "stragglers": []})
    (path / "events.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    (path / "output.msgpack").write_bytes(bytes(size))
    os.utime(path / "events.jsonl", (time.time() - age,) * 2)
    return str(path)


@pytest.mark.parametrize(
    ("differences", "status"),
    [
        pytest.param({"age": 10_000}, "running", id="alive but suspended"),
        pytest.param({"started": 0.001}, "lost", id="its pid is another process's now"),
        pytest.param({"boot": "earlier"}, "lost", id="the machine has restarted"),
        pytest.param({**ELSEWHERE, "pid": 1 << 30}, "running", id="on another host"),
        pytest.param({**ELSEWHERE, "age": 600}, "lost", id="on another host, with no heartbeat"),
        pytest.param({"pid_namespace": "other", "pid": 1}, "running", id="in a container"),
        pytest.param({"pid_namespace": "other", "age": 600}, "lost", id="in a dead container"),
    ],
)
def test_the_status_of_a_record_without_an_end(tmp_path, differences, status):
    assert open_record(write_record(tmp_path, **differences)).status == status


def test_a_dead_agent_that_nobody_has_reaped_is_lost(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as agent:
        path = write_record(tmp_path, pid=agent.pid, started=linux.start_of(agent.pid))
        assert open_record(path).status == "running"
        agent.kill()
        os.waitid(os.P_PID, agent.pid, os.WEXITED | os.WNOWAIT)
        assert open_record(path).status == "lost"


def test_a_containers_agent_is_lost_as_soon_as_its_socket_is_dead(sandbox):
    path = write_record(sandbox.sockets, pid_namespace="other")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{sandbox.sockets}/control")
        listener.listen()
        assert open_record(path).status == "running"
    assert open_record(path).status == "lost"


def test_a_wrong_clock_on_this_host_does_not_lose_another_hosts_job(tmp_path, monkeypatch):
    path = write_record(tmp_path, **ELSEWHERE)
    an_hour_ahead = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: an_hour_ahead)
    assert open_record(path).status == "running"


def test_a_later_format_is_left_alone_with_a_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pruning, "MOST_JOBS", 0)
    path = write_record(tmp_path, ended=True, format=2)
    pruning.limit_count(str(tmp_path))
    assert open_jobs(folders.list_all(str(tmp_path))) == []
    assert os.path.exists(path)
    assert "1 record of a later release" in capsys.readouterr().err


def test_the_oldest_ended_records_go_by_count(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_JOBS", 4)
    (tmp_path / "0 my notes").mkdir()
    running = [write_record(tmp_path), write_record(tmp_path, **ELSEWHERE)]
    write_record(tmp_path, boot="earlier")
    ended = [write_record(tmp_path, ended=True) for _ in range(3)]
    parts_of_one_job = [write_record(tmp_path, ended=True, hosts=4) for _ in range(4)]
    pruning.limit_count(str(tmp_path))
    assert folders.list_all(str(tmp_path)) == [*running, ended[-1], *parts_of_one_job]
    assert (tmp_path / "0 my notes").exists()


def test_the_oldest_ended_records_go_by_size(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_BYTES", 45_000)
    running = write_record(tmp_path, size=10_000)
    ended = [write_record(tmp_path, ended=True, size=10_000) for _ in range(4)]
    pruning.make_room(str(tmp_path), 10_000)
    assert folders.list_all(str(tmp_path)) == [running, *ended[-2:]]


def test_a_generous_limit_removes_old_records_only_as_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_BYTES", 1_000_000)
    monkeypatch.setattr(pruning, "ROOM_AHEAD", 100_000)
    old = [write_record(tmp_path, ended=True, size=100_000) for _ in range(5)]
    writer = RecordWriter(f"{tmp_path}/{folders.new_name(1)}", 1)
    for left in 5, 4, 2, 0:
        writer.write(Batch([{}], [], [Chunk(1.0, 0, 0, bytes(205_000))], {}, 1 << 30))
        writer.remove_old_records()
        assert list(filter(os.path.exists, old)) == old[5 - left :]


def test_a_live_record_is_not_removed_because_reading_it_failed_once(tmp_path, monkeypatch):
    def fail(path):
        raise OSError("The file server is busy.")

    live, dead = write_record(tmp_path), write_record(tmp_path, age=600)
    for path in live, dead, f"{live}/output.msgpack", f"{dead}/output.msgpack":
        os.utime(path, (0, 0))
    monkeypatch.setattr(pruning, "MOST_JOBS", 0)
    monkeypatch.setattr(record, "_read", fail)
    pruning.limit_count(str(tmp_path))
    assert folders.list_all(str(tmp_path)) == [live]


def test_the_heartbeat_goes_on_while_output_cannot_be_written(tmp_path):
    writer = RecordWriter(str(tmp_path), 1)
    writer.write(Batch([{}], [], [], {}, 1000))
    os.utime(tmp_path / "events.jsonl", (0, 0))
    (tmp_path / "output.msgpack").mkdir()
    with pytest.raises(IsADirectoryError):
        writer.write(Batch([], [], [Chunk(1.0, 0, 0, b"line\n")], {}, 1000))
    assert os.path.getmtime(tmp_path / "events.jsonl") > 0


@pytest.mark.parametrize(
    ("agent", "advice"),
    [({}, f"kill -CONT {os.getpid()}"), (ELSEWHERE, "run oarlock stop there")],
    ids=["here", "elsewhere"],
)
def test_stop_says_what_to_do_if_the_launcher_does_not_answer(tmp_path, monkeypatch, agent, advice):
    (tmp_path / "jobs").mkdir()
    write_record(tmp_path / "jobs", **agent)
    monkeypatch.setenv(folders.VARIABLE, str(tmp_path))
    monkeypatch.setattr(registry, "running", lambda **options: {})
    with pytest.raises(SettingError) as raised:
        ending.stop("id")
    assert advice in raised.value.fix
