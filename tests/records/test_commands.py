"""`--detach`, `logs`, `stop`, `wait` and the shell's completion, as a user meets them."""

import itertools
import os
import random
import re
import signal
import sys

import psutil
import pytest
from harness import ENDLESS_GRACE, OARLOCK, wait_until

from oarlock.records.transcript import Lines
from oarlock.views import logs

heavy = pytest.mark.heavy


def test_a_detached_job_outlives_its_terminal(sandbox, job_id, listed):
    script = sandbox.script("print('before'); await_gate('a'); print('after'); sys.exit(7 * rank)")
    terminal = sandbox.terminal("--norc", command=["bash"])
    terminal.type(f"{sys.executable} -m oarlock launch --detach -n2 --job-id={job_id} {script}; ")
    terminal.type("echo code=$?\n").expect(f"\n{job_id}\ncode=0")
    (entry,) = listed()
    assert (entry["status"], len(entry["ranks"])) == ("running", 2)
    terminal.child.close(force=True)
    waiter = sandbox.popen([*OARLOCK, "wait", job_id])
    sandbox.open_gate("a")
    assert "rank 1 called exit(7)" in waiter.finish(7).err
    assert sandbox.processes() == []
    assert sandbox.call("logs", job_id).lines(1) == ["before", "after"]
    sandbox.oarlock("wait", job_id, code=7)


def test_stop_acts_as_sigterm_and_waits(sandbox, listed):
    source = """
        def save(*_):
            open_gate("b"); await_gate("a"); print("saved"); sys.exit()
        signal.signal(signal.SIGTERM, save)
        open_gate("c"); forever()
    """
    job_id = sandbox.run(source, "--detach", ENDLESS_GRACE, n=1).out.strip()
    sandbox.await_gate("c")
    stopper = sandbox.popen([*OARLOCK, "stop", job_id])
    sandbox.await_gate("b")
    assert listed()[0]["status"] == "running"
    assert stopper.process.poll() is None
    sandbox.open_gate("a")
    stopper.finish(0)
    assert sandbox.processes() == []
    assert [(job["status"], job["exit_code"]) for job in listed()] == [("stopped", 143)]
    assert sandbox.call("logs").lines(0) == ["saved"]
    assert "has ended already" in sandbox.oarlock("stop", job_id).err


@pytest.mark.parametrize("victim", ["keeper", "agent"])
@pytest.mark.heavy_after(1)
def test_a_detached_job_leaves_nothing_when_its_launcher_is_killed(sandbox, listed, victim):
    source = "import subprocess; subprocess.Popen(['setsid', 'cat', 'gate-d']); open_gate('a'); forever()"
    sandbox.run(source, "--detach")
    sandbox.await_gate("a")
    process = psutil.Process(listed()[0]["pid"])
    if victim == "agent":
        (process,) = process.children()
    process.kill()
    assert sandbox.survivors(within=sandbox.patience) == []
    assert listed()[0]["status"] == "lost"


def test_a_job_that_cannot_start_fails_in_the_foreground(sandbox):
    job = sandbox.launch("--detach", "missing.py").finish(2)
    assert (job.out, "there is no script missing.py" in job.err) == ("", True)
    (sandbox.folder / "program").write_text("#!/no/such/shell\n")
    (sandbox.folder / "program").chmod(0o755)
    job = sandbox.launch("--detach", "./program").finish(126)
    assert (job.out, "check its #! line" in job.err) == ("", True)
    assert sandbox.processes() == []


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@heavy
def test_a_job_that_has_not_started_ends_with_its_command(sandbox, number, code):
    flags = "--detach", "--nnodes=2", f"--master=127.0.0.1:{sandbox.port()}", "--node-rank=0"
    job = sandbox.launch(*flags, "true").expect("waiting for")
    assert job.signal(number).finish(code).out == ""
    assert sandbox.survivors(within=sandbox.patience) == []


@heavy
def test_a_job_over_ssh_detaches_and_stops(sandbox, listed):
    sandbox.shell('exec sh -c "${@: -1}"', "ssh")
    flags = "--detach", "--master=127.0.0.1", "--ssh=./ssh", "--hosts=a,b"
    job_id = sandbox.run("forever()", *flags).out.strip()
    assert len(listed()[0]["ranks"]) == 4
    sandbox.oarlock("stop", job_id)
    assert sandbox.processes() == []
    assert listed()[0]["status"] == "stopped"


@heavy
def test_a_detached_job_says_that_it_cannot_be_recorded_and_can_still_be_awaited(sandbox):
    sandbox.state.write_text("This is a file.")
    job = sandbox.run("await_gate('a'); sys.exit(4)", "--detach", n=1)
    assert "record is missing" in job.err
    source = f"""
        from oarlock.launcher.jobs import ending
        def await_launcher(*args, real=ending._await_launcher):
            print("found", flush=True)
            return real(*args)
        ending._await_launcher = await_launcher
        sys.exit(ending.wait({job.out.strip()!r})[0])
    """
    waiter = sandbox.popen([sys.executable, sandbox.script(source, "wait.py")]).expect("found")
    process = psutil.Process(waiter.pid)
    wait_until(
        lambda: len(process.net_connections("unix")) == 2 and process.status() == "sleeping",
        "the waiter has asked for the job's end",
    )
    sandbox.open_gate("a")
    waiter.finish(4)


def test_follow_goes_on_across_restarts_and_ctrl_c_leaves_only_the_viewer(sandbox):
    source = """
        attempt = int(os.environ["OARLOCK_ATTEMPT"])
        print("attempt", attempt)
        await_gate("ab"[attempt])
        print("leaving", attempt, end="")
        sys.exit(1 - attempt)
    """
    sandbox.run(source, "--detach", "--max-restarts=1", n=1)
    follower = sandbox.popen([*OARLOCK, "logs", "--follow"]).expect("attempt 0")
    sandbox.terminal("logs", "-f").expect("[0] attempt 0").type("\x03").finish(130)
    sandbox.open_gate("a")
    follower.expect("attempt 1")
    sandbox.open_gate("b")
    assert follower.finish(0).lines(0) == ["attempt 0", "leaving 0", "attempt 1", "leaving 1"]
    assert re.fullmatch(r"oarlock: rank 0 called exit.*; restart 1 of 1\n", follower.err)


@heavy
def test_an_id_names_its_latest_job_and_two_running_ones_need_a_pid(sandbox, job_id, listed):
    flag = f"--job-id={job_id}"
    first = sandbox.start("print('first'); forever()", flag, n=1).expect("first")
    second = sandbox.start("print('second'); forever()", flag, n=1).expect("second")
    assert f"pid {first.pid}" in sandbox.oarlock("stop", job_id, code=2).err
    sandbox.oarlock("stop", second.pid)
    sandbox.oarlock("stop", listed()[0]["record"])
    assert (first.finish().code, second.finish().code) == (143, 143)
    assert sandbox.call("logs", job_id).out == "[0] second\n"
    assert sandbox.call("logs", first.pid).out == "[0] first\n"


@heavy
def test_ids_commands_and_output_stay_text(sandbox, listed):
    job_id = "../<b>$(touch x) [red]é\x1b]0;title\x07\n" + os.fsdecode(b"\xff")
    nasty = "\x1b]0;title\x07\x1b[2J"
    script = sandbox.script(r"os.write(1, b'\x1b[31mred\x1b[0m \x1b]0;title\x07 \xff\n')")
    sandbox.launch(f"--job-id={job_id}", script, nasty, os.fsdecode(b"\xff")).finish(0)
    assert [path.name for path in sandbox.state.iterdir()] == ["jobs"]
    assert listed()[0]["job_id"] == job_id
    piped = sandbox.oarlock("logs", job_id, "--rank=0").raw["out"]
    assert piped == b"\x1b[31mred\x1b[0m \x1b]0;title\x07 \xff\n"
    for command, shown in (
        ("logs", "red \\x1b]0;title"),
        ("report", "[red]é\\x1b"),
        ("ps -a", "../<b>$("),
    ):
        terminal = sandbox.terminal(*command.split(), columns=200).finish(0)
        assert shown in terminal.text
        assert terminal.screen.title == ""


@heavy
def test_mistakes_are_named(sandbox):
    sandbox.launch("--job-id=training", "true").finish(0)
    mistakes = {
        "stop trainig": "did you mean training?",
        "logs --rank=5": "has no record of rank 5; it has rank 0",
        "report --html=no/page.html": "cannot write no/page.html (No such file or directory)",
    }
    for command, message in mistakes.items():
        assert message in sandbox.call(*command.split(), code=2).err


@heavy
def test_the_shell_offers_ids_and_never_one_that_it_would_run(sandbox, listed):
    for job_id in "zq-plain", "zq $(reboot)":
        sandbox.launch(f"--job-id={job_id}", "true").finish(0)
    script = sandbox.oarlock("--completion=bash").out
    sandbox.shell("exec $PY -m oarlock", "oarlock.sh")
    press_tab = """
        COMP_WORDS=(oarlock logs ""); COMP_CWORD=2
        _oarlock_completion ./oarlock.sh; printf '%s\\n' "${COMPREPLY[@]}"
    """
    offered = sandbox.popen(["bash", "-c", script + press_tab]).finish(0).out.splitlines()
    assert {"zq-plain", listed()[1]["record"]} <= set(offered)
    assert not [name for name in offered if "reboot" in name]


@pytest.mark.parametrize("seed", range(5))
def test_tail_gives_exactly_the_last_lines(seed):
    dice = random.Random(seed)
    lines = [b"%d\n" % number for number in range(40)]
    bounds = [0, *sorted(dice.sample(range(1, 40), 8)), 40]
    items = [Lines(0.0, 0, b"".join(lines[a:b])) for a, b in itertools.pairwise(bounds)]
    for count in range(45):
        kept = b"".join(item.data for item in logs._last_lines(items, count))
        assert kept.splitlines(keepends=True) == lines[max(40 - count, 0) :]
