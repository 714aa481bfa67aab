"""The `send` and `recv` in C keep the promises of the general ones, and so do single copies."""

from pathlib import Path

import pytest

RANKS = Path(__file__).parent.parent / "ranks"

pytestmark = pytest.mark.timeout(180)

# The shortcuts begin with a direction's second message. Here they never expire.
WARM_UP = """
        import numpy as np, oarlock
        from oarlock.kernels.backends import transport
        transport._CHECK_LASTS = 10**15
        group, other = oarlock.init(os.environ.get("BACKEND", "shm")), 1 - rank
        group.send(np.ones(1), other)
        group.recv(np.ones(1), other)
"""


@pytest.mark.heavy_after(1)
def test_plain_messages_run_no_python_and_still_name_their_mistakes(sandbox, backend):
    source = """
        def send(x, tag):
            group.send(x, dst=other, tag=tag)
        arrays = [np.array(3, "f2"), np.ones((2, 0)), np.eye(2, 3, dtype=int), np.ones(5000, "c8")]
        send(np.ones(2, "i4"), -7)
        try:
            group.recv(np.ones(2, "f4"), other, -7)
        except oarlock.CollectiveMismatch as error:
            print(*[line.strip() for line in str(error).splitlines()[1:]], sep="\\n")
        called = set()
        for x in arrays:
            sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
            send(x, 2**40)
            sys.setprofile(None)
            group.probe(other, 2**40)
            room = np.empty_like(x)
            sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
            assert group.recv(room, src=other, tag=2**40) is room
            sys.setprofile(None)
            assert (room == x).all()
        print(sorted(called))
        if not os.fork():
            try:
                send(x, 0)
            except oarlock.Error as error:
                print(str(error).split(";")[0], flush=True)
            os._exit(0)
        os.wait()
        group.barrier()
    """
    job = sandbox.run(WARM_UP + source)
    lines = (sandbox.folder / "job.py").read_text().splitlines()
    line = 1 + next(at for at, text in enumerate(lines) if "dst=other" in text)
    assert job.lines(0) == [
        f"rank 1: send(int32[2], dst=0, tag=-7) at job.py:{line}",
        f"rank 0: recv(float32[2], src=1, tag=-7) at job.py:{line + 4}",
        "['<module>', 'send']",
        "a forked child cannot use its parent's group",
    ]


def test_sends_fill_the_free_cells_without_a_thread_and_never_wait_for_more(sandbox):
    source = """
        x = np.full((2, 4096), rank)
        task = group._send(x, other, wait=False, context=2, any_shape=True)
        was_done = task.done()
        room, src = group._recv(x.ravel(), other, context=2, any_shape=True, with_src=True)
        print(was_done, task.wait(), set(room.tolist()), src)
        group.barrier()
        lengths = [130_000, 300_000, 17_000, 1, 131_072] * 6
        arrays = [np.full(length, number, "u1") for number, length in enumerate(lengths)]
        tasks = [group.send(arrays[0], other, wait=False)]
        print(tasks[0].done())
        tasks += [group.send(x, other, wait=False) for x in arrays[1:]]
        group.barrier()  # No rank has read anything so far.
        for x in arrays: assert (group.recv(src=other) == x).all()
        for task in tasks: task.wait()
    """
    assert sandbox.run(WARM_UP + source).lines(0) == ["True None {1} 1", "True"]


@pytest.mark.heavy_after(1)
def test_shortcuts_overtake_no_task_and_no_other_thread(sandbox, backend):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        lengths = [1, 30_000, 400_000] * 8
        def stream(tag):
            for number, length in enumerate(lengths):
                x = np.full(length, number + tag if rank else -1)
                call = group.send if rank else group.recv
                task = call(x, other, tag, wait=number % 5 > 0)
                yield x, task, number + tag
        def check(tag):
            for x, task, value in list(stream(tag)):
                if isinstance(task, oarlock.Task): task.wait()
                assert (x == value).all()
        check(0)
        with ThreadPoolExecutor() as threads:
            list(threads.map(check, [100, 200, 300]))
    """
    sandbox.run(WARM_UP + source)


@pytest.mark.heavy_after(1)
def test_an_interrupt_breaks_off_a_shortcuts_message(sandbox, backend):
    source = """
        from oarlock.kernels.peers.monitor import CallMonitor
        def attempt(call, *arguments):
            try:
                call(*arguments)
            except BaseException as error:
                print(type(error).__name__, str(error).rpartition(": ")[2][:60])
        def handler(*_):
            attempt(group.send, np.ones(1), 1)
            raise KeyboardInterrupt("stop")
        if rank == 0:
            signal.signal(signal.SIGUSR1, handler)
            tick = CallMonitor.tick
            CallMonitor.tick = lambda *_: signal.raise_signal(signal.SIGUSR1)
            attempt(group.send, np.ones(1 << 22), 1)
            CallMonitor.tick = tick
            attempt(group.send, np.ones(1), 1)
            open_gate("a")
        else:
            await_gate("a")
            attempt(group.recv, np.ones(1 << 22), 0)
        group.barrier()
    """
    job = sandbox.run(WARM_UP + source)
    assert job.lines(0) == [
        "Error send cannot run in a signal handler that has interrupted ano",
        "KeyboardInterrupt stop",
        "Error an earlier send with rank 1 stopped in the middle of an arra",
    ]
    assert job.lines(1) == ["PeerLost rank 0 gave up in the middle of a message"]


@pytest.mark.heavy
@pytest.mark.parametrize("stopped", [0, 1])
def test_a_rank_that_is_stopped_inside_a_long_message_writes_nothing_afterwards(sandbox, stopped):
    source = f"""
        import threading
        pids = group.all_gather_object(os.getpid())
        x = np.full(1 << 23, rank)
        timer = threading.Timer(0.2, os.kill, [pids[other], signal.SIGSTOP])
        oarlock.init(timeout=5 if rank == {stopped} else 1)
        if rank != {stopped}:
            timer.start()
        try:
            while True:
                group.send(x, 0) if rank else group.recv(x, 1)
        except oarlock.Error as error:
            print(type(error).__name__)
        x[...] = 7
        if rank != {stopped}:
            timer.join()
            os.kill(pids[other], signal.SIGCONT)
        oarlock.init(timeout=100).barrier()
        assert (x == 7).all()
    """
    job = sandbox.run(WARM_UP + source)
    assert job.lines(1 - stopped) == ["CollectiveTimeout"]
    # If the stop falls between two messages, the recv gives nothing up, and the send waits on.
    assert job.lines(stopped) in (["PeerLost"], ["CollectiveTimeout"])


@pytest.mark.heavy
def test_long_arrays_arrive_where_single_copies_are_forbidden(sandbox):
    job = sandbox.oarlock("launch", "-n", 2, RANKS / "single_copy.py", "readv", "writev")
    assert job.lines(1) == ["tried"]


@pytest.mark.heavy
def test_a_receiver_reads_the_half_that_its_sender_may_not_write(sandbox):
    sandbox.oarlock("launch", "-n", 2, RANKS / "single_copy.py", "writev")


@pytest.mark.heavy
def test_messages_use_sockets_if_the_limit_on_files_leaves_no_room_for_arenas(sandbox):
    source = """
        import resource, numpy as np, oarlock
        from oarlock.kernels.backends import _native
        resource.setrlimit(resource.RLIMIT_FSIZE, [_native.segment_size(2)] * 2)
        group = oarlock.init("shm")
        sending = group.send(np.full(10**6, rank), 1 - rank, wait=False)
        print(group.recv().sum())
    """
    job = sandbox.run(source)
    assert [job.lines(0), job.lines(1)] == [["1000000"], ["0"]]


@pytest.mark.heavy
def test_ranks_without_the_c_code_exchange_messages_with_those_that_have_it(sandbox):
    source = f"""
        import runpy
        if rank == 1:
            sys.modules["oarlock.kernels.backends._native"] = None
        sys.argv = ["", "tcp"]
        runpy.run_path({str(RANKS / "messages.py")!r})
    """
    assert sandbox.run(source, n=3).out.count("all matched on tcp") == 3


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [8, pytest.param(24, marks=pytest.mark.slow)])
def test_many_ranks_send_to_all_others_in_a_fixed_memory_for_each(sandbox, ranks):
    source = """
        import numpy as np, oarlock, psutil
        group = oarlock.init("shm")
        def sockets(): return len(psutil.Process().net_connections("all"))
        before = sockets()
        others = [each for each in range(group.size) if each != rank]
        for length in 1, 5000, 50_000:
            x = np.full(length, rank)
            tasks = [group.send(x, dst, length, wait=False) for dst in others]
            assert sorted(group.recv(tag=length)[-1] for _ in others) == others
            for task in tasks: task.wait()
        group.barrier()
        files = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
        [file] = [each for each in files if "memfd:oarlock " in os.path.realpath(each)]
        assert os.stat(file).st_blocks * 512 < group.size * (3.5 * 2**20) and sockets() <= before
    """
    sandbox.run(source, "--preload", "numpy,psutil", n=ranks)
