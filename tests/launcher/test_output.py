"""How the ranks' output reaches pipes and log files, also when those are slow, full or closed."""

import os
import signal
import subprocess
import time
from unittest import mock

import pytest
from harness import OARLOCK

from oarlock.env.spec import STDOUT
from oarlock.launcher.output.stream import Stream

# This rank opens gate "a", and then writes without end.
FLOOD = "sh", "-c", f"echo > gate-a; exec yes {'x' * 999}"


def wait_until_stuck(job, sandbox):
    """Return once the rank sleeps in a write, because every buffer after it is full."""
    sandbox.await_gate("a")
    sandbox.status(job, lambda ranks: ranks[0]["cpu_percent"] == 0)


def test_fragments_become_whole_tagged_lines(sandbox):
    source = """
        for n in range(200):
            parts = [f"{n}:", str(rank) * 3000, str(rank) * 3000]
            if n < 199:  # The last line stays unfinished.
                parts.append("\\n")
            for part in parts:
                os.write(1 + rank % 2, part.encode())
    """
    job = sandbox.start(source, "--log-dir", "logs", n=4, stderr=subprocess.STDOUT).finish(0)
    assert job.out.count("\n") == 800
    for rank in range(4):
        expected = [f"{n}:{str(rank) * 6000}" for n in range(200)]
        assert job.lines(rank) == expected
        assert (sandbox.folder / "logs" / f"workerlog.{rank}").read_text().splitlines() == expected


def test_streams_stay_apart_and_bytes_stay_as_they_are(sandbox):
    source = """
        for part in b"\\xe2\\x82", b"\\xac \\xff\\x00 [bold]x[/bold]\\n":
            os.write(1, part)
        print("warning", file=sys.stderr)
    """
    job = sandbox.run(source, n=1)
    assert job.raw == {
        "out": b"[0] \xe2\x82\xac \xff\x00 [bold]x[/bold]\n",
        "err": b"[0] warning\n",
    }


def test_an_unflushed_print_appears_at_once(sandbox):
    job = sandbox.start("print('early'); await_gate('a')").expect("early", 2)
    sandbox.open_gate("a")
    job.finish(0)


def test_show_ranks_filters_the_console_but_not_the_logs(sandbox):
    job = sandbox.launch("-n", 4, "--show-ranks=0,2-3", "--log-dir=logs", "echo", "hi").finish(0)
    assert sorted(job.out.splitlines()) == ["[0] hi", "[2] hi", "[3] hi"]
    assert (sandbox.folder / "logs" / "workerlog.1").read_text() == "hi\n"


def test_tqdm_does_not_flood_a_file_but_shows_that_it_moves(sandbox):
    source = """
        from tqdm import tqdm
        for step in tqdm(range(5000), mininterval=0, miniters=1):
            if step == 2500: await_gate("a")
    """
    job = sandbox.start(source, n=1).expect("/5000")
    sandbox.open_gate("a")
    assert "5000/5000" in job.finish(0).err.splitlines()[-1]
    assert job.err.count("\n") < 20
    assert "\r" not in job.err


def test_a_closed_pipe_ends_the_job(sandbox):
    pipeline = 'set -o pipefail; "$@" | head -n 1'
    job = sandbox.popen(["bash", "-c", pipeline, "bash", *OARLOCK, "launch", *FLOOD])
    assert job.finish(141).err == ""


def test_a_slow_reader_loses_nothing(sandbox):
    job = sandbox.start("open_gate('a')\nfor n in range(20_000): print(n, 'x' * 999)", n=1)
    wait_until_stuck(job, sandbox)
    assert [int(line.split()[0]) for line in job.finish(0).lines(0)] == list(range(20_000))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stuck_reader_costs_no_memory_and_delays_no_signal(sandbox, number):
    job = sandbox.launch("-n", 1, *FLOOD, stderr=subprocess.STDOUT)
    wait_until_stuck(job, sandbox)
    assert job.agent().memory_info().rss < 50e6
    assert job.signal(number).process.wait() == 128 + number
    job.finish()


def test_a_rank_that_waits_for_a_stuck_reader_counts_as_active():
    """Otherwise --stall-timeout would end a job whose only fault is its reader."""
    loop = mock.Mock()
    logs = mock.Mock()
    logs.writer.full = True
    stream = Stream(loop, 0, STDOUT, None, logs)
    assert stream.active_at == 0
    _, on_readable = loop.watch.call_args.args
    on_readable()
    later = time.monotonic()
    assert stream.active_at >= later
    stream.close()
    os.close(stream.write_end)


def test_an_endless_line_costs_no_memory(sandbox):
    source = "for _ in range(200): os.write(1, b'x' * 1_000_000)\nopen_gate('a'); await_gate('b')"
    job = sandbox.start(source, n=1, stdout=subprocess.DEVNULL)
    sandbox.await_gate("a")
    assert job.agent().memory_info().rss < 50e6
    sandbox.open_gate("b")
    job.finish(0)


def test_a_full_log_disk_is_reported_once_and_the_job_goes_on(sandbox):
    (sandbox.folder / "logs").mkdir()
    for rank in range(2):
        (sandbox.folder / "logs" / f"workerlog.{rank}").symlink_to("/dev/full")
    job = sandbox.run("for n in range(100): print(n)", "--log-dir", "logs")
    assert job.err.count("No space left on device") == 1
    assert len(job.lines(1)) == 100


def test_a_log_disk_that_hangs_delays_no_signal(sandbox):
    (sandbox.folder / "logs").mkdir()
    # The log is a FIFO that nobody reads.
    (sandbox.folder / "logs" / "workerlog.0").symlink_to(sandbox.folder / "gate-b")
    job = sandbox.launch("-n", 1, "--log-dir", "logs", *FLOOD, stdout=subprocess.DEVNULL)
    wait_until_stuck(job, sandbox)
    job.signal(signal.SIGTERM).finish(143)


def test_a_console_that_another_program_made_non_blocking_loses_nothing(sandbox):
    source = "for n in range(3000): print('x' * 999)"
    job = sandbox.start(source, n=1, preexec_fn=lambda: os.set_blocking(1, False))
    assert len(job.finish(0).lines(0)) == 3000


def test_output_that_could_not_be_written_is_no_success(sandbox):
    with open("/dev/full", "w") as full:
        job = sandbox.oarlock("launch", "echo", "result", stdout=full, code=74)
    assert "No space left" in job.err
