"""Stacks include the ranks' Python children, and taking them harms no child."""

import re
import signal
from types import SimpleNamespace

import pytest
from fake_time import FakeLoop
from harness import OARLOCK

from oarlock.launcher import bootstrap
from oarlock.launcher.failure.stacks import ChildDump, merge
from oarlock.launcher.ranks import dumps

STUCK = """
        import multiprocessing, subprocess, threading, time
        def stuck():
            os.write(1, b"ready\\n"); time.sleep(1000)
"""


def dump(*threads):
    """Write what faulthandler would, given the main thread first and outer frames first."""
    lines = []
    for frames in reversed(threads):
        lines.append("Thread 0x01 (most recent call first):")
        lines += [f'  File "{file}", line {line} in {name}' for file, line, name in frames[::-1]]
    return "\n".join(lines)


def headings(text):
    return [line for line in text.splitlines() if not line.startswith(" ")]


def stacks_of(sandbox, job, until=""):
    """Ask until the stacks hold a text, since a worker cannot say that it has begun to wait."""
    for _ in range(50):
        text = sandbox.oarlock("stacks", job.pid).out
        if until in text:
            break
    job.signal(signal.SIGTERM).finish(143)
    assert until in text
    return text


MAIN = [("/a.py", 9, "<module>")]
POOL = [
    ("/lib/multiprocessing/process.py", 1, "run"),
    ("/lib/multiprocessing/pool.py", 2, "worker"),
]
GET = [("/lib/multiprocessing/queues.py", 3, "get")]


def test_children_follow_their_ranks_and_idle_ones_are_counted():
    feeder = [("/lib/multiprocessing/queues.py", 4, "_feed"), ("/lib/threading.py", 5, "wait")]
    idle = dump(POOL + GET)
    busy = dump([*POOL, ("/a.py", 3, "load")])
    text = merge(
        {
            0: [dump(MAIN, feeder), ChildDump(10, [], idle), ChildDump(11, [], "")],
            1: [ChildDump(20, [], busy), ChildDump(21, [], busy), dump([("/a.py", 7, "<module>")])],
            2: [dump(MAIN, feeder), ChildDump(30, [], idle)],
            3: [ChildDump(pid, [], dump(MAIN)) for pid in range(40, 44)],
        }
    )
    assert [heading.partition(": no stack")[0] for heading in headings(text)] == [
        "rank 1:",
        "2 children of rank 1 (pid 20, 21):",
        "ranks 0, 2:",
        "4 children of rank 3:",
        "rank 3",
        "1 child of rank 0 (pid 11)",
        "waiting for work: 2 children of ranks 0, 2, and 2 helper threads",
    ]
    assert "process.py" not in text


@pytest.mark.parametrize(
    "frames",
    [POOL, [*POOL, *GET, ("/a.py", 1, "__setstate__")], [*POOL, ("/a.py", 1, "task"), *GET]],
    ids=["task-in-c", "unpickling", "own-queue"],
)
def test_a_worker_that_has_a_task_is_not_idle(frames):
    text = merge({0: [dump(MAIN), ChildDump(5, [], dump(frames))]})
    assert headings(text) == ["rank 0:", "1 child of rank 0 (pid 5):"]


def test_only_frames_that_have_not_moved_since_the_fork_are_left_out():
    frames = [*MAIN, ("/a.py", 6, "main"), ("/a.py", 2, "work")]
    text = merge({0: [ChildDump(5, [9, 5, 2], dump(frames))]})
    assert re.findall(r", in (\S+)", text) == ["main", "work"]


def test_a_thread_that_the_bootstrap_has_started_is_left_out():
    ours = [(f"{bootstrap.__path__[0]}/any.py", 1, "watch"), ("/lib/json/decoder.py", 2, "decode")]
    assert headings(merge({0: [dump(MAIN, ours)]})) == ["rank 0:"]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("fork", {"wrapper": "$PY job.py; true"}),
        ("spawn", {}),
        ("forkserver", {}),
        ("spawn", {"preload": "multiprocessing.util"}),
        ("fork", {"preload": "colorsys"}),
    ],
)
@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(4)
def test_children_and_grandchildren_are_shown(sandbox, method, options):
    source = f"""
        def start(target):
            child = multiprocessing.get_context({method!r}).Process(target=target)
            child.start()
        def between():
            start(stuck); stuck()
        def parents_own_function():
            start(between)
        if __name__ == "__main__":
            parents_own_function()
            forever()
    """
    flags = [f"--preload={options['preload']}"] if "preload" in options else []
    job = sandbox.start(STUCK + source, *flags, wrapper=options.get("wrapper")).expect("ready", 4)
    text = stacks_of(sandbox, job)
    assert len(re.findall(r"^2 children of ranks 0, 1 \(pid \d+, \d+\):$", text, re.M)) == 2
    assert text.count("in stuck") == 2
    assert text.count("in between") == 1
    assert "parents_own_function" not in text.partition("2 children")[2]
    assert "no stack" not in text
    assert "multiprocessing/" not in text.partition("2 children")[2]


def test_a_later_request_does_not_erase_an_answer_to_an_earlier_one(monkeypatch):
    monkeypatch.setattr(dumps.tree, "send", lambda pids, number: None)
    monkeypatch.setattr(dumps, "_python_descendants", lambda scripts: {})
    scripts = [SimpleNamespace(pid=pid, dump="") for pid in (10, 11)]
    loop, connections = FakeLoop(), SimpleNamespace(of=lambda rank: [scripts[rank]])
    collector, results = dumps.DumpCollector(loop, connections), []
    collector.collect([0, 1], results.append)
    scripts[0].dump = "the answer"
    connections.on_dump_ended(10)
    loop.advance(0.1)
    collector.collect([0], results.append)
    scripts[1].dump = "stuck in C"
    loop.advance(2)
    assert results == [{0: ["the answer"], 1: ["stuck in C"]}, {0: [""]}]


def test_a_child_that_holds_the_gil_answers_requests_that_overlap(sandbox):
    source = """
        import ctypes
        def hold_the_gil():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex); os.write(1, b"ready\\n"); libc.pthread_mutex_lock(mutex)
        def start():
            if os.fork() == 0:
                if os.fork() == 0:
                    hold_the_gil()
                os._exit(0)
        start()
        os.wait()
        print("ready")
        forever()
    """
    job = sandbox.start(source, n=1).expect("ready", 2)
    askers = [sandbox.popen([*OARLOCK, "stacks", str(job.pid)]) for _ in range(2)]
    for text in [*(asker.finish(0).out for asker in askers), stacks_of(sandbox, job)]:
        child = text.partition("1 child of rank 0")[2]
        assert re.findall(r", in (\S+)", child) == ["start", "hold_the_gil"]


@pytest.mark.heavy
def test_other_programs_and_children_without_descriptors_are_left_alone(sandbox):
    sandbox.shell("trap 'echo disturbed' URG WINCH; echo ready; sleep 1000 & wait", "other.sh")
    source = """
        if os.fork() == 0:
            os.execvp("sh", ["sh", "other.sh"])
        if os.fork() == 0:
            os.closerange(3, 1 << 16)
            files = [open("data", "a") for _ in range(20)]
            signal.raise_signal(signal.SIGURG); signal.raise_signal(signal.SIGWINCH)
            stuck()
        forever()
    """
    job = sandbox.start(STUCK + source, n=1).expect("ready", 2)
    text = stacks_of(sandbox, job)
    assert re.search(r"^1 child of rank 0 \(pid \d+\): no stack", text, re.M)
    assert "disturbed" not in job.out
    assert (sandbox.folder / "data").read_text() == ""


@pytest.mark.heavy
def test_a_childs_end_is_not_its_ranks_and_it_keeps_the_scripts_handlers(sandbox):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def resized():
            signal.raise_signal(signal.SIGWINCH); signal.raise_signal(signal.SIGURG); os._exit(0)
        for number in signal.SIGWINCH, signal.SIGURG:
            signal.signal(number, lambda *_: os.write(1, b"handled\\n"))
        if __name__ == "__main__":
            for method, target in ("fork", os.abort), ("spawn", os.abort), ("fork", resized):
                child = multiprocessing.get_context(method).Process(target=target)
                child.start(); child.join()
                print(child.exitcode, flush=True)
    """
    job = sandbox.run(STUCK + source, n=1)
    assert job.lines(0) == ["-6", "-6", "handled", "handled", "0"]
    assert job.err == ""


@pytest.mark.heavy
def test_idle_pools_take_one_line(sandbox):
    source = """
        import concurrent.futures as futures
        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            pools = context.Pool(2), futures.ProcessPoolExecutor(1, context), context.Manager()
            threads = futures.ThreadPoolExecutor()
            pools[1].submit(int).result(); threads.submit(int).result()
            stuck()
    """
    job = sandbox.start(STUCK + source, n=1).expect("ready")
    last_line = "waiting for work: 6 children of rank 0, and 7 helper threads"
    assert headings(stacks_of(sandbox, job, until=last_line)) == ["rank 0:", last_line]


@pytest.mark.heavy
def test_a_rank_may_have_more_children_than_the_agent_has_descriptors(sandbox):
    source = """
        for _ in range(150):
            if os.fork() == 0:
                stuck()
        forever()
    """
    sandbox.script(STUCK + source)
    command = ["sh", "-c", 'ulimit -n 100; exec "$@"', "sh", *OARLOCK, "launch", "job.py"]
    job = sandbox.popen(command).expect("ready", 150)
    assert headings(stacks_of(sandbox, job)) == ["rank 0:", "150 children of rank 0:"]


@pytest.mark.heavy
def test_ctrl_backslash_shows_the_children_on_all_hosts(sandbox):
    sandbox.script(STUCK + "        os.fork() or stuck(); forever()")
    flags = "--nnodes=2", f"--master=127.0.0.1:{sandbox.port()}", "-n1", "job.py"
    jobs = [sandbox.launch(*flags, env={"OARLOCK_TOKEN": "a secret of the test"}) for _ in range(2)]
    for job in jobs:
        job.expect("ready")
    assert "2 children of ranks 0, 1 (pid " in jobs[0].signal(signal.SIGQUIT).finish().err
    jobs[1].finish()


@pytest.mark.peers
@pytest.mark.parametrize("module", ["torch.utils.data", "paddle.io"])
@pytest.mark.slow_after(1)
def test_a_loaders_stuck_worker_is_shown_and_its_idle_one_is_counted(sandbox, module):
    pytest.importorskip(module.partition(".")[0])
    source = f"""
        from {module} import DataLoader, Dataset
        class Data(Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): stuck()
        list(DataLoader(Data(), num_workers=2))
    """
    job = sandbox.start(STUCK + source, n=1).expect("ready")
    text = stacks_of(sandbox, job, until="waiting for work: 1 child of rank 0")
    assert "in __getitem__" in text.partition("1 child of rank 0 (pid")[2]
    assert "another thread" not in text


@pytest.mark.skipif("sys.version_info < (3, 11)")
def test_an_interrupt_during_the_exit_does_not_show_the_bootstrap(sandbox):
    source = """
        import threading
        threading._register_atexit(signal.raise_signal, signal.SIGINT)
    """
    job = sandbox.start(source, n=1).finish()
    assert "in _shutdown" in job.err
    assert "catch_up_and_shut_down" not in job.err
