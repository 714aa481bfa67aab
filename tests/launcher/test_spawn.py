"""spawn() as called from the tests' own process. test_spawn_programs.py has other callers."""

import asyncio
import concurrent.futures
import dataclasses
import os
import pickle
import signal
import socket
import sys
import threading

import numpy as np
import psutil
import pytest
from harness import NEVER
from spawn_targets import NeedsTwo, Reworded, await_gate, open_gate, rank, total

import oarlock
from oarlock.launcher.spawn import pickling


@pytest.fixture(autouse=True)
def inside_the_sandbox(sandbox, monkeypatch):
    """Give this process the sandbox's folder and variables, which its jobs then inherit."""
    monkeypatch.chdir(sandbox.folder)
    for name in os.environ.keys() - sandbox.environ.keys():
        monkeypatch.delenv(name)
    for name, value in sandbox.environ.items():
        monkeypatch.setenv(name, value)


def test_results_come_back_by_rank_and_output_goes_to_whatever_sys_stdout_is(capsys):
    def work(array, nprocs):
        if rank() == 0:
            print("é" * 100_000)
            print("warning", file=sys.stderr)
        return rank(), total(nprocs), array + rank()

    data = np.arange(1_000_000)  # This is far more than any pipe or socket holds.
    job = oarlock.spawn(work, args=(data,), nprocs=2, kwargs={"nprocs": 10})
    assert [result[:2] for result in job.results] == [(0, 21), (1, 21)]
    assert np.array_equal(job.results[1][2], data + 1)
    assert job.join(0)
    assert capsys.readouterr() == (f"[0] {'é' * 100_000}\n", "[0] warning\n")


def test_closures_local_classes_coroutines_and_exits():
    @dataclasses.dataclass
    class Point:
        x: int

    offset = 5

    async def work(point):
        await asyncio.sleep(0)
        if rank() == 1:
            sys.exit()
        return Point(point.x + offset)

    assert oarlock.spawn(work, [Point(1)], 2).results == [Point(6), None]


@pytest.mark.heavy
def test_from_threads_inside_event_loops_and_beyond_the_end_of_both(sandbox):
    async def main():
        return oarlock.spawn(await_gate, ("a",), join=False)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        jobs = list(pool.map(asyncio.run, [main(), main()]))
    assert not jobs[0].join(0.05)
    sandbox.open_gate("a")
    assert [job.results for job in jobs] == [[None], [None]]


def test_the_caller_is_left_as_it_was():
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        children = [child.pid for child in psutil.Process().children()]
        return handlers, dict(os.environ), children, signal.pthread_sigmask(signal.SIG_BLOCK, [])

    with psutil.Popen(["sleep", "600"]) as unrelated:
        before = state()
        with pytest.raises(oarlock.RankFailed):
            oarlock.spawn(lambda: 1 / 0, nprocs=2, env={"A": 1})
        assert state() == before
        unrelated.kill()


@pytest.mark.heavy
def test_a_job_that_nobody_waits_for_is_not_held_up_by_its_output(sandbox, capsys):
    def chatter():
        for _ in range(10_000):
            print("x" * 999)
        open_gate("a")

    job = oarlock.spawn(chatter, join=False)
    sandbox.await_gate("a")
    job.join()
    assert capsys.readouterr().out.count("\n") == 10_000


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: KeyError("k"), "'k'"),
        (lambda: FileNotFoundError(2, "gone", "data.csv"), "[Errno 2] gone: 'data.csv'"),
        (lambda: NeedsTwo(7, "nan"), "loss nan at step 7"),
        (lambda: Reworded("batch"), "bad batch"),
    ],
    ids=["KeyError", "FileNotFoundError", "NeedsTwo", "Reworded"],
)
def test_an_exception_is_rebuilt_with_its_class_and_its_text(make, text):
    rebuilt = pickling.rebuild_error(*pickling.describe_error(make(), []), [])
    assert (type(rebuilt), str(rebuilt)) == (type(make()), text)


def test_a_failure_has_its_rank_its_cause_and_its_traceback():
    def work():
        store = oarlock.Store()
        if rank() == 1:
            raise NeedsTwo(7, "nan")
        store.barrier()

    with pytest.raises(oarlock.RankFailed) as caught:
        oarlock.spawn(work, nprocs=2)
    error = caught.value
    assert (error.rank, error.exit_code) == (1, 1)
    assert (type(error.__cause__), str(error.__cause__)) == (NeedsTwo, "loss nan at step 7")
    assert "in work\n    raise NeedsTwo" in str(error)
    assert "worker.py" not in str(error)


@pytest.mark.heavy
def test_a_killed_rank_has_no_cause():
    with pytest.raises(oarlock.RankFailed, match="rank 0 was killed by SIGKILL") as caught:
        oarlock.spawn(lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert (caught.value.exit_code, caught.value.__cause__) == (137, None)


def test_an_unpicklable_capture_is_named_before_anything_starts(sandbox, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    lock = threading.Lock()

    class Trainer:
        def __init__(self):
            self.parts = {"guard": lock}

    def work():
        with lock:
            pass

    with pytest.raises(TypeError, match="work's variable lock, a lock, cannot be sent"):
        oarlock.spawn(work)
    with pytest.raises(TypeError, match=r"args\[1\].parts\['guard'\], a lock,"):
        oarlock.spawn(print, (1, Trainer()))
    with pytest.raises(TypeError, match=r"a default of .*, a lock,"):
        oarlock.spawn(lambda *, guard=lock: None)


@pytest.mark.heavy
def test_an_unpicklable_result_is_named():
    message = r"result\['rows'\], a generator, cannot be sent back"
    with pytest.raises(oarlock.RankFailed, match=message):
        oarlock.spawn(lambda: {"rows": (n for n in range(3))})


@pytest.mark.heavy
def test_a_result_that_cannot_be_unpickled_here_is_a_clear_error():
    class Trap:
        def __reduce__(self):
            return int, ("not a number",)

    job = oarlock.spawn(lambda: Trap())
    with pytest.raises(oarlock.Error, match="what rank 0 returned cannot be unpickled"):
        _ = job.results


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nprocs": 0}, ValueError, r"from 1 to 1024 \(in spawn\(\), -n is nprocs=\)"),
        ({"max_restarts": -1}, ValueError, "--max-restarts is max_restarts="),
        ({"max_restart_s": 1}, ValueError, "did you mean max_restarts"),
        ({"gpus": "0,1"}, RuntimeError, "no GPU is visible"),
        ({"backend": "smoke"}, ValueError, "expected auto, gloo"),
        ({"ips": "a,b", "host": "a"}, ValueError, "give it hosts="),
        ({"env": ["A=1"]}, ValueError, "must map names"),
        ({"env": {"A": None}}, ValueError, "is None"),
        ({"preload": ["troch"]}, ValueError, "no module 'troch'"),
        ({"kwargs": [1]}, TypeError, "kwargs must map names"),
        ({"kwargs": {1: 2}}, TypeError, "kwargs must map names"),
        ({"args": "text"}, TypeError, r"args=\(value,\)"),
    ],
)
def test_bad_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        oarlock.spawn(rank, **options)


@pytest.mark.heavy
def test_a_busy_port_raises_even_without_join():
    with (
        socket.create_server(("127.0.0.1", 0)) as holder,
        pytest.raises(ValueError, match="is in use"),
    ):
        oarlock.spawn(rank, join=False, master_port=holder.getsockname()[1])


def test_paddles_options(monkeypatch, capsys):
    monkeypatch.setenv("MLU_VISIBLE_DEVICES", "4,5,6")
    with pytest.raises(RuntimeError, match="more ranks than"):
        oarlock.spawn(rank, nprocs=100)
    with pytest.warns(DeprecationWarning, match="selected_devices is deprecated") as warned:
        job = oarlock.spawn(
            lambda: os.environ["MLU_VISIBLE_DEVICES"],
            selected_devices="6,4",
            backend="cncl",
            start_method="fork",
            ips="127.0.0.1",
            gpus=None,
            print_config=True,
        )
    assert warned[0].filename == __file__
    assert job.results == ["6,4", "6,4"]
    assert "nprocs: 2" in capsys.readouterr().out


def test_paddles_processes_and_queues(sandbox):
    def work():
        if rank() == 1:
            await_gate("a")
            raise ZeroDivisionError
        return 0

    job = oarlock.spawn(work, nprocs=3, join=False)
    assert job.return_queues[0].get() == 0  # Rank 1 is still running.
    assert job.return_queues[0].empty()
    first, second, third = job.processes
    third.join()
    assert (first.exitcode, second.is_alive(), psutil.pid_exists(second.pid)) == (0, True, True)
    sandbox.open_gate("a")
    assert "ZeroDivisionError" in job.error_queues[1].get()
    assert job.error_queues[0].empty()
    with pytest.raises(oarlock.RankFailed) as caught:
        job.return_queues[1].get()
    assert second.exitcode == 1
    assert caught.value.job is job
    assert job.return_queues[2].get() == 0
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.rank, copy.job) == (str(caught.value), 1, None)


def test_restarts_with_preload_return_the_last_attempts_results(capsys):
    def work():
        preloaded = "colorsys" in sys.modules
        attempt = oarlock.ParallelEnv().attempt
        assert rank() == 0 or attempt == 1
        return preloaded, attempt, os.environ["NOTE"]

    job = oarlock.spawn(work, nprocs=2, max_restarts=3, preload=["colorsys"], env={"NOTE": "a,b"})
    assert job.results == [(True, 1, "a,b")] * 2
    assert "restart 1 of 3" in capsys.readouterr().err


@pytest.mark.heavy
def test_a_timeout_ends_the_job_without_a_restart(capsys):
    with pytest.raises(TimeoutError, match=r"still ran after 0\.20 s") as caught:
        oarlock.spawn(await_gate, ("a",), timeout=0.2, max_restarts=5)
    assert isinstance(caught.value, oarlock.RankFailed)
    assert "restart" not in capsys.readouterr().err


@pytest.mark.heavy
def test_a_timeouts_error_has_the_stacks():
    # `timeout` could find the rank still starting. `exit_timeout` begins when rank 0 is done.
    def hang():
        if rank() == 1:
            open_gate("a")
            await_gate("b")
        await_gate("a")

    with pytest.raises(TimeoutError, match="in hang"):
        oarlock.spawn(hang, nprocs=2, exit_timeout=0.1, timeout=NEVER)


def test_a_block_waits_for_its_job_or_ends_it_on_an_error(sandbox):
    with oarlock.spawn(lambda: "<b>", nprocs=2, join=False, job_id="<i>") as job:
        pass
    assert [process.exitcode for process in job.processes] == [0, 0]
    # A job displays as a table of plain text.
    assert repr(job).splitlines()[-1].split() == ["1", str(job.processes[1].pid), "done", "'<b>'"]
    assert "&lt;b&gt;" in job._repr_html_()
    assert "<i>" not in job._repr_html_()

    with pytest.raises(KeyError), oarlock.spawn(await_gate, ("a",), 2, join=False) as job:
        raise KeyError
    assert sandbox.survivors() == []
    assert job.join()
    with pytest.raises(oarlock.Error, match="rank 0 was stopped before it returned"):
        _ = job.results


@pytest.mark.heavy
@pytest.mark.timeout(300)
@pytest.mark.parametrize("count", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_many_calls_leak_nothing(count):
    def held():
        """Count this process's descriptors, threads and descendants."""
        me = psutil.Process()
        return me.num_fds(), threading.active_count(), len(me.children(recursive=True))

    def call(number):
        """Run a job, of which every tenth fails, and return the job or its error."""
        try:
            return oarlock.spawn(lambda: 1 // (number % 10))
        except oarlock.RankFailed as error:
            return error

    call(1)
    before = held()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        kept = list(pool.map(call, range(count)))
    assert sum(isinstance(item, oarlock.Job) for item in kept) == count * 9 // 10
    assert held() == before
