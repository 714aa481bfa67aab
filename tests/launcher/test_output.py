"""How the ranks' output reaches pipes and log files, also when those are slow, full or closed."""

import errno
import fcntl
import os
import re
import resource
import signal
import subprocess
import time
from unittest import mock

import pytest
from harness import OARLOCK, wait_until

from oarlock.env.spec import STDOUT
from oarlock.launcher.output.stream import Stream
from oarlock.launcher.output.writer import Writer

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


def test_a_print_appears_at_once_streams_stay_apart_and_bytes_stay_as_they_are(sandbox):
    source = """
        print("unflushed")
        await_gate("a")
        for part in b"\\xe2\\x82", b"\\xac \\xff\\x00 [bold]x[/bold]\\n":
            os.write(1, part)
        print("warning", file=sys.stderr)
    """
    job = sandbox.start(source, n=1).expect("unflushed")
    sandbox.open_gate("a")
    assert job.finish(0).raw == {
        "out": b"[0] unflushed\n[0] \xe2\x82\xac \xff\x00 [bold]x[/bold]\n",
        "err": b"[0] warning\n",
    }


def test_show_ranks_filters_the_console_but_not_the_logs(sandbox):
    job = sandbox.launch("-n", 4, "--show-ranks=0,2-3", "--log-dir=logs", "echo", "hi").finish(0)
    assert sorted(job.out.splitlines()) == ["[0] hi", "[2] hi", "[3] hi"]
    assert (sandbox.folder / "logs" / "workerlog.1").read_text() == "hi\n"


@pytest.mark.heavy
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


@pytest.mark.heavy
def test_a_slow_reader_loses_nothing(sandbox):
    job = sandbox.start("open_gate('a')\nfor n in range(20_000): print(n, 'x' * 999)", n=1)
    wait_until_stuck(job, sandbox)
    assert [int(line.split()[0]) for line in job.finish(0).lines(0)] == list(range(20_000))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.heavy_after(1)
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


@pytest.mark.heavy
def test_an_endless_line_costs_no_memory(sandbox):
    source = "for _ in range(80): os.write(1, b'x' * 1_000_000)\nopen_gate('a'); await_gate('b')"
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


@pytest.mark.heavy
def test_a_log_disk_that_hangs_delays_no_signal(sandbox):
    (sandbox.folder / "logs").mkdir()
    # The log is a FIFO that nobody reads.
    (sandbox.folder / "logs" / "workerlog.0").symlink_to(sandbox.folder / "gate-b")
    job = sandbox.launch("-n", 1, "--log-dir", "logs", *FLOOD, stdout=subprocess.DEVNULL)
    wait_until_stuck(job, sandbox)
    job.signal(signal.SIGTERM).finish(143)


@pytest.mark.heavy
def test_a_console_that_another_program_made_non_blocking_loses_nothing(sandbox):
    source = "for n in range(3000): print('x' * 999)"
    job = sandbox.start(source, n=1, preexec_fn=lambda: os.set_blocking(1, False))
    assert len(job.finish(0).lines(0)) == 3000


def test_output_that_could_not_be_written_is_no_success(sandbox):
    with open("/dev/full", "w") as full:
        job = sandbox.oarlock("launch", "echo", "result", stdout=full, code=74)
    assert "No space left" in job.err


# This much is more than a pipe holds, and less than the launcher queues.
BACKLOG = "print(('x' * 999 + '\\n') * 500, flush=True)"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flags", "then"),
    [
        (["--timeout=0.2"], "while True: print('x' * 999)"),
        (["--exit-timeout=0.05"], "rank and forever()"),
        (["--timeout=3"], "pass"),
        (["--timeout=3", "--hosts=localhost,localhost"], "while True: print('x' * 999)"),
    ],
    ids=["running", "exit-timeout", "finished", "remote"],
)
def test_a_stuck_reader_does_not_outlast_a_timeout(sandbox, flags, then):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writer, bytes(4096))
    job = sandbox.start(f"{BACKLOG}\n{then}", *flags, stdout=writer).finish(124)
    # On a busy machine, the time may be up before any rank has printed.
    assert "the end of stdout is missing" in job.err or "(--timeout)" in job.err
    os.close(reader)
    os.close(writer)


@pytest.mark.heavy
@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2>/dev/full", "2</dev/null"])
def test_a_job_runs_with_unusable_standard_streams(sandbox, redirection):
    script = sandbox.script("print('out'); print('err', file=sys.stderr)")
    command = [*OARLOCK, "launch", "--log-dir=logs", script]
    sandbox.popen(["sh", "-c", f'exec "$@" {redirection}', "sh", *command]).finish(0)
    assert sorted((sandbox.folder / "logs" / "workerlog.0").read_text().split()) == ["err", "out"]


def test_lines_are_written_again_once_there_is_room():
    """The disk takes a part of the first write, none of the second, and all that follows."""
    full = OSError(errno.ENOSPC, "full")
    room = [6, full, full, 99, 99]
    written = bytearray()

    def write(descriptor, data):
        if isinstance(count := room.pop(0), OSError):
            raise count
        written.extend(data[:count])
        return len(data[:count])

    loop = mock.Mock()
    writer = Writer(loop, mock.Mock(), of_lines=True)
    with mock.patch("oarlock.launcher.output.writer._write_some", write):
        for lines in b"one\ntwo\n", b"three\n", b"four\n", b"five\n":
            writer.write(7, lines)
        wait_until(lambda: writer.idle, "the writer is idle")
    assert written == b"one\ntw\nfour\nfive\n"
    assert loop.soon.call_count == 1


@pytest.mark.heavy
def test_a_log_that_reaches_the_limit_on_file_size_names_it(sandbox):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    job = sandbox.run(BACKLOG, "--log-dir=logs", "--no-record", preexec_fn=limit)
    assert job.err.count("ulimit -f") == 1
    assert len(job.lines(1)) == 501


def test_deleted_logs_come_back(sandbox):
    source = """
        import shutil
        print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
        shutil.rmtree("logs", ignore_errors=True)
        sys.exit(3)
    """
    job = sandbox.run(source, "--log-dir=logs", "--max-restarts=1", n=1, code=3)
    log = (sandbox.folder / "logs" / "workerlog.0").read_text()
    assert log == "attempt 0\n--- oarlock: attempt 1 ---\nattempt 1\n"
    assert "logs in logs were deleted" in job.err.replace(f"{sandbox.folder}/", "")
    assert sandbox.outcome()["exit_code"] == 3


@pytest.mark.heavy
def test_a_log_folder_that_has_become_a_file_does_not_fail_the_job(sandbox):
    source = "import shutil; shutil.rmtree('logs'); open('logs', 'w'); print('done')"
    job = sandbox.run(source, "--log-dir=logs", n=1)
    assert "workerlog.0 (File exists)" in job.err
    assert job.lines(0) == ["done"]


def test_a_log_that_cannot_be_opened_is_refused_at_once(sandbox):
    (sandbox.folder / "logs").mkdir()
    os.mkfifo(sandbox.folder / "logs" / "workerlog.0")  # Nobody has it open.
    job = sandbox.oarlock("launch", "--log-dir=logs", "true", code=2)
    assert "workerlog.0" in job.err
    assert "give --log-dir a folder" in job.err


def test_a_later_job_is_set_apart_in_a_log(sandbox):
    (sandbox.folder / "logs").mkdir()
    (sandbox.folder / "logs" / "workerlog.0").write_text("cut sho")
    sandbox.oarlock("launch", "-n", 2, "--log-dir=logs", "echo", "a b\nc")
    old, separator, *new = (sandbox.folder / "logs" / "workerlog.0").read_text().splitlines()
    assert (old, new) == ("cut sho", ["a b", "c"])
    when = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [+-]\d{4}"
    assert re.fullmatch(rf"--- oarlock: new job at {when}: \S*echo 'a b\\nc' ---", separator)
    assert (sandbox.folder / "logs" / "workerlog.1").read_text() == "a b\nc\n"
