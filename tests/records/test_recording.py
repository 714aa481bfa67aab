"""What real jobs leave in their records, and that a record never harms its job."""

import datetime
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest
from harness import NEVER, OARLOCK, ROOT, set_constant, wait_until

heavy = pytest.mark.heavy
RECORDING = "oarlock.launcher.agent.recording"
PATIENT = set_constant(f"{RECORDING}.LAST_WRITE", NEVER)
QUICK_SAMPLES = set_constant("oarlock.launcher.agent.sampling._SHORTEST_INTERVAL", 0.1)


def stored_bytes(sandbox):
    return b"".join(path.read_bytes() for path in sandbox.state.rglob("*") if path.is_file())


def test_the_morning_after(sandbox, report):
    source = """
        print("out", os.environ["OARLOCK_ATTEMPT"])
        print("err", file=sys.stderr)
        if rank == 0:
            open_gate("ab"[int(os.environ["OARLOCK_ATTEMPT"])])
            forever()
        await_gate("ab"[int(os.environ["OARLOCK_ATTEMPT"])])
        raise KeyError("k")
    """
    began = time.time()
    job = sandbox.run(source, "--max-restarts=1", "--show-ranks=none", "--log-dir=logs", code=1)
    jobs = json.loads(sandbox.oarlock("ps", "--all", "--json").out)["jobs"]
    (entry,) = [each for each in jobs if each["pid"] == job.pid]
    assert (entry["status"], entry["exit_code"], entry["pid"]) == ("failed", 1, job.pid)
    assert [rank["state"] for rank in entry["ranks"]] == ["exited", "failed"]

    found, outcome = report(), sandbox.outcome()
    for key in "command", "folder", "started", "ended", "job_id", "failure":
        assert found[key] == outcome[key]
    assert (found["command"][1:], found["folder"]) == (["job.py"], str(sandbox.folder))
    first, second = found["attempts"]
    assert first["failure"] == outcome["earlier_failures"][0]
    times = [began, found["started"], first["ended"], second["started"], found["ended"]]
    assert times == sorted(times)
    assert [rank["returncode"] for rank in second["ranks"]] == [-15, 1]

    logs = sandbox.call("logs")
    assert sorted(logs.lines(0)) == ["err", "err", "out 0", "out 1"]
    assert logs.lines(1).count("KeyError: 'k'") == 2
    assert "rank 1 raised KeyError: 'k'; restart 1 of 1" in logs.err
    when, line = sandbox.call("logs", "--rank=1", "--tail=1", "-t").out.split(" ", 1)
    assert line == "KeyError: 'k'\n"
    assert second["started"] <= datetime.datetime.fromisoformat(when).timestamp() + 0.001
    text = sandbox.call("report", entry["record"]).out
    assert text.startswith(f"job {entry['job_id']} failed with exit code 1\nrank 1 raised KeyError")


def test_a_failure_report_names_the_command_that_prints_the_log(sandbox):
    job = sandbox.run("print('last words'); sys.exit(3)", n=1, code=3)
    command = re.search(r"log +oarlock (.*)", job.report)[1]
    assert sandbox.call(*command.split()).out == "last words\n"


@heavy
def test_a_leak_and_an_idle_rank_are_measured(sandbox, report):
    source = """
        import subprocess
        if rank == 0:
            subprocess.run([sys.executable, "-c", "kept = bytearray(b'x' * 80_000_000)\\nwhile 1: 0"])
        forever()
    """
    job = sandbox.start(source, setup=QUICK_SAMPLES)
    wait_until(lambda: list(sandbox.state.rglob("usage.msgpack")), "there are samples")

    def is_measured():
        usage = report()["usage"]
        if len(usage) < 2:
            return False
        busy, idle = (rank["samples"][-1] for rank in usage)
        return busy["memory_bytes"] > 80e6 > idle["memory_bytes"] and (
            busy["cpu_percent"] > idle["cpu_percent"] == 0
        )

    wait_until(is_measured, "rank 0 and its child show in the samples")
    assert report()["status"] == "running"
    job.signal(signal.SIGTERM).finish(143)


@heavy
def test_gpu_memory_is_measured(sandbox, four_gpus, report):
    # The fake driver says that the process in this variable uses 1.5 GB on each of two GPUs.
    setup = """
        import os
        def spawn(*args, real=os.posix_spawn, **options):
            os.environ["FAKE_NVML_PID"] = str(pid := real(*args, **options))
            return pid
        os.posix_spawn = spawn
    """
    job = sandbox.start("forever()", n=1, env=four_gpus, setup=setup)
    wait_until(lambda: list(sandbox.state.rglob("usage.msgpack")), "there are samples")
    job.signal(signal.SIGTERM).finish(143)
    assert report()["usage"][0]["peak_gpu_memory_bytes"] == 3e9
    assert "GPU memory of each rank" in sandbox.call("report", "--html", "-").out


@heavy
def test_spawn_is_recorded_and_its_job_shows_the_plots(sandbox, listed):
    source = """
        import oarlock
        def work(): print("from a function")
        print(oarlock.spawn(work, nprocs=2)._repr_html_())
        print(oarlock.spawn(work, nprocs=2, no_record=True)._repr_html_())
    """
    with_record, without = re.findall("<table>.*", sandbox.python(source).finish(0).out)
    assert "rank 1: succeeded" in with_record.partition("<svg")[2]
    assert "<svg" not in without
    assert [job["command"] for job in listed()] == [["spawn(work)"]]
    assert sandbox.call("logs").lines(1) == ["from a function"]


def test_output_is_capped_and_says_what_was_cut(sandbox):
    source = "for i in range(30_000 if rank == 0 else 3): sys.stdout.write(f'line {i}\\n')"
    job = sandbox.run(source, "--record-size=64K", setup=PATIENT)
    assert len(job.lines(0)) == 30_000
    assert len(stored_bytes(sandbox)) < 80_000
    logs = sandbox.call("logs")
    assert logs.lines(1) == ["line 0", "line 1", "line 2"]
    assert logs.lines(0)[:9] + logs.lines(0)[-9:] == job.lines(0)[:9] + job.lines(0)[-9:]
    assert re.search(r"^\[0\] --- oarlock: [\d.]+ .iB of output was cut here ---$", logs.out, re.M)


@pytest.mark.slow
def test_a_gigabyte_of_output_leaves_less_than_100_mb(sandbox):
    source = """
        print("first")
        for _ in range(10_000): sys.stdout.write(("x" * 99 + "\\n") * 1000)
        print("last")
    """
    sandbox.run(source, "--show-ranks=none", n=1, setup=PATIENT)
    assert len(stored_bytes(sandbox)) < 50e6
    text = sandbox.call("logs", "--rank=0").out
    assert (text[:6], text[-5:]) == ("first\n", "last\n")


def test_records_are_private_and_hold_no_values_of_variables(sandbox, report):
    env = {"API_KEY": "secret1", "OARLOCK_TOKEN": "secret2" * 5}
    command = "--env=A=secret3", "-x", "C=secret5", "env", "B=secret4", "true"
    ssh = "--ssh=sshpass -p secret6 ssh"
    sandbox.launch(ssh, *command, env=env, preexec_fn=lambda: os.umask(0)).finish(0)
    assert b"secret" not in stored_bytes(sandbox)
    assert report()["options"] == [["ssh", "sshpass ..."], ["env", "A=..."], ["-x", "C=..."]]
    sandbox.oarlock("report", "--html=page.html", preexec_fn=lambda: os.umask(0))
    for path in sandbox.state, *sandbox.state.rglob("*"), sandbox.folder / "page.html":
        assert stat.S_IMODE(path.stat().st_mode) in (0o700, 0o600), path


@pytest.mark.parametrize("how", [{"args": ["--no-record"]}, {"env": {"OARLOCK_NO_RECORD": "1"}}])
@pytest.mark.heavy_after(1)
def test_no_record_keeps_none(sandbox, how):
    sandbox.launch(*how.get("args", []), "true", env=how.get("env")).finish(0)
    assert not sandbox.state.exists()
    assert "no job has been recorded" in sandbox.call("logs", code=2).err


@pytest.mark.parametrize("victim", ["keeper", "agent", "both"])
@pytest.mark.heavy_after(1)
def test_a_job_whose_launcher_was_killed_is_lost(sandbox, listed, job_id, victim):
    job = sandbox.start("print('before'); forever()", f"--job-id={job_id}").expect("before", 2)
    wait_until(lambda: stored_bytes(sandbox).count(b"before") == 2, "the output is recorded")
    follower = sandbox.popen([*OARLOCK, "logs", "--follow"]).expect("before", 2)
    if victim == "keeper":
        job.signal(signal.SIGKILL).finish()
    elif victim == "agent":
        job.agent().kill()
        job.finish()
    else:
        sandbox.kill_keeper_and_agent(job)
    assert "was lost" in follower.finish(0).err
    assert [(job["status"], job["exit_code"]) for job in listed()] == [("lost", None)]
    assert "the launcher was killed" in sandbox.oarlock("wait", job_id, code=137).err


def test_a_quiet_job_has_a_heartbeat(sandbox):
    setup = set_constant("oarlock.records.liveness.HEARTBEAT_INTERVAL", 0.05)
    setup += set_constant("oarlock.launcher.agent.sampling._FIRST_DELAY", NEVER)
    job = sandbox.start("print('ready'); forever()", n=1, setup=setup)
    wait_until(lambda: b"ready" in stored_bytes(sandbox), "the output is recorded")
    (path,) = sandbox.state.rglob("events.jsonl")
    for _ in range(2):
        os.utime(path, (0, 0))
        wait_until(lambda: path.stat().st_mtime, "the file is touched")
    job.signal(signal.SIGTERM).finish(143)


def test_a_new_job_removes_the_oldest_record(sandbox, listed):
    setup = set_constant("oarlock.records.pruning.MOST_JOBS", 2) + PATIENT
    for name in "abc":
        sandbox.launch(f"--job-id={name}", "true", setup=setup).finish(0)
    assert [job["job_id"] for job in listed()] == ["b", "c"]


def check_one_warning(job, cause):
    assert job.lines(0)[-1] == "done"
    (warning,) = job.err.splitlines()
    assert cause in warning
    assert "OARLOCK_STATE_DIR" in warning


def test_a_folder_that_cannot_be_made_costs_one_warning(sandbox):
    sandbox.state.write_text("This is a file.")
    check_one_warning(sandbox.run("print('done')"), "Not a directory")


def test_a_folder_that_is_removed_costs_one_warning(sandbox):
    job = sandbox.start("print('ready'); await_gate('a'); print('done')", n=1)
    wait_until(lambda: b"ready" in stored_bytes(sandbox), "the output is recorded")
    sandbox.state.rename(sandbox.folder / "moved")
    sandbox.open_gate("a")
    check_one_warning(job.finish(0), "No such file")


@heavy
def test_a_stuck_disk_holds_up_neither_the_output_nor_the_end(sandbox):
    setup = set_constant(f"{RECORDING}.LAST_WRITE", 0.1)
    setup += "import oarlock.records.writer as w, threading\n"
    setup += "w.RecordWriter.write = lambda *_: threading.Event().wait()"
    source = "[print(('x' * 99 + '\\n') * 1000) for _ in range(200)]; print('done')"
    check_one_warning(sandbox.run(source, n=1, setup=setup), "too slow")


@pytest.mark.parametrize(("options", "cause"), [("size=64k", "No space"), ("ro", "Read-only")])
@pytest.mark.heavy_after(1)
def test_a_full_or_read_only_disk_costs_one_warning(sandbox, options, cause):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root")
    sandbox.state.mkdir()
    script = sandbox.script("for _ in range(3000): print('x' * 99)\nprint('done')")
    line = f"mount -t tmpfs -o {options} none {sandbox.state} && exec $0 -m oarlock launch {script}"
    job = sandbox.popen(["unshare", "--mount", "sh", "-c", line, sys.executable]).finish(0)
    check_one_warning(job, cause)


@pytest.fixture
def over_ssh(sandbox):
    """Return the flags for two hosts, whose clocks are an hour ahead and which keep no records."""
    (sandbox.folder / "ahead").mkdir()
    ahead = "import time; now = time.time; time.time = lambda: now() + 3600"
    (sandbox.folder / "ahead" / "sitecustomize.py").write_text(ahead)
    sandbox.shell('PYTHONPATH=$PWD/ahead exec sh -c "${@: -1}"', "ssh")
    return "--master=127.0.0.1", "--ssh=./ssh", "--hosts=a,b"


@heavy
def test_a_job_over_ssh_is_recorded_where_it_was_started(sandbox, report, over_ssh):
    source = """
        attempt = os.environ["OARLOCK_ATTEMPT"]
        if attempt == "0":
            print("first try")
            await_gate("a")
            sys.exit(1)
        for i in range(30_000): sys.stdout.write(f"{i} {'x' * 90}\\n")
    """
    flags = *over_ssh, "--max-restarts=1", "--show-ranks=none"
    job = sandbox.start(source, *flags, n=1, setup=PATIENT)
    wait_until(lambda: stored_bytes(sandbox).count(b"first try") == 2, "both ranks have printed")
    wait_until(lambda: len(report()["usage"]) == 2, "both ranks are measured")
    sandbox.open_gate("a")
    job.finish(0)
    found = report()
    assert len(list(sandbox.state.glob("jobs/*"))) == 1
    assert found["hosts"] == ["a", "b"]
    for rank in found["attempts"][1]["ranks"]:
        assert found["started"] < rank["started"] < found["ended"]
    for rank in 0, 1:
        lines = sandbox.call("logs", "--rank", rank).out.splitlines()
        assert lines == ["first try", *(f"{i} {'x' * 90}" for i in range(30_000))]


@heavy
def test_the_parts_of_a_job_that_was_started_on_each_host_read_as_one(sandbox, listed, report):
    script = sandbox.script("print('from', rank); await_gate('a'); sys.exit(5 * rank)")
    flags = "--nnodes=2", f"--master=127.0.0.1:{sandbox.port()}", "-n1"
    jobs = [sandbox.launch(*flags, f"--node-rank={node}", script) for node in (0, 1)]
    for job in jobs:
        job.expect("from")
    sandbox.open_gate("a")
    for job in jobs:
        job.finish(5)
    (entry,) = listed()
    assert (entry["status"], entry["exit_code"], len(entry["ranks"])) == ("failed", 5, 2)
    logs = sandbox.call("logs", jobs[1].pid)
    assert logs.lines(0) + logs.lines(1) == ["from 0", "from 1"]
    assert len(report()["attempts"][0]["ranks"]) == 2


@pytest.mark.parametrize("sample", sorted(ROOT.glob("tests/data/records-*")), ids=os.path.basename)
def test_the_records_of_every_release_open(sandbox, report, listed, sample):
    """Each format has a sample in data/records-N, which must never change."""
    shutil.copytree(sample, sandbox.state)
    for path in sandbox.state.rglob("events.jsonl"):
        os.utime(path, (0, 0))  # In a fresh clone, the file's time would pass for a heartbeat.
    failed, lost, slow, recovered = listed()
    assert (failed["job_id"], failed["status"], failed["exit_code"]) == ("sample é", "failed", 1)
    assert (lost["job_id"], lost["status"], lost["exit_code"]) == ("killed", "lost", None)
    found = report("sample é")
    assert found["cause"] == "rank 1 raised KeyError: 'k'"
    assert [len(attempt["ranks"]) for attempt in found["attempts"]] == [2, 2]
    assert found["usage"][1]["peak_memory_bytes"] > 50e6 > found["usage"][0]["peak_memory_bytes"]
    found = report(slow["record"])
    assert found["stragglers"] == [1]
    assert found["usage"][0]["wait_share"] > 0.5 > found["usage"][1]["wait_share"]
    first, second = report(recovered["record"])["attempts"]
    assert (first["kept"], second["recovery"]["step"]) == ([0], 3)
    assert [rank["is_kept"] for rank in second["ranks"]] == [True, False]
    logs = sandbox.call("logs", "sample é")
    assert (logs.lines(0)[0], logs.lines(0)[-1]) == ("line 0", "line 4999")
    assert "of output was cut here" in logs.out
    assert sandbox.call("logs", "killed").out == "[0] still here\n"
    assert "<svg" in sandbox.call("report", "sample é", "--html", "-").out
