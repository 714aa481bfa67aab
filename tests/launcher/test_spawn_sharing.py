"""Arguments of spawn() that stand for something in the caller: pipes, locks and shared memory.

Most callers here are programs of their own, because multiprocessing leaves a process running.
"""

import multiprocessing
import socket
import threading

import numpy as np
import pytest
from harness import NEVER, set_constant

from oarlock.launcher.spawn import pickling

CALLER = """
    import multiprocessing, oarlock
    context = multiprocessing.get_context("spawn")
    def my_rank(): return int(os.environ["RANK"])
    def attempt(): return int(os.environ["OARLOCK_ATTEMPT"])
"""


def check(sandbox, source):
    """Run a caller that makes its own assertions, and that must leave nothing in /dev/shm."""
    job = sandbox.python(CALLER + source).finish(0)
    assert "resource_tracker" not in job.err
    return job


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("spawn", ""),
        ("fork", "preload=['colorsys'], max_restarts=1"),
        pytest.param("fork", "", marks=pytest.mark.slow),
        pytest.param("spawn", "preload=['colorsys'], max_restarts=1", marks=pytest.mark.slow),
    ],
)
@pytest.mark.heavy_after(1)
def test_all_of_multiprocessings_objects_are_shared(sandbox, method, options):
    source = f"""
    context = multiprocessing.get_context({method!r})
    import ctypes, socket
    from multiprocessing import shared_memory
    class Point(ctypes.Structure):
        _fields_ = [("x", ctypes.c_double), ("tags", ctypes.c_int * 2)]
    ours, pipe = multiprocessing.Pipe()
    our_socket, their_socket = socket.socketpair()
    queues = [context.Queue(), context.SimpleQueue(), context.JoinableQueue()]
    count, point = context.Value("i", 0), context.Value(Point)
    array, raw = context.Array("d", 2), multiprocessing.RawArray("i", 2)
    barrier, event, condition = context.Barrier(2), context.Event(), context.Condition()
    semaphore, lock = context.Semaphore(0), context.Lock()
    memory = shared_memory.SharedMemory(create=True, size=2)
    manager = multiprocessing.get_context("fork").Manager()
    table = manager.dict()
    options = dict({options})

    def make_work(event):
        def work(nested, *, table):
            assert attempt() == options.get("max_restarts", 0)
            rank = my_rank()
            barrier.wait()
            with lock:
                pipe.send(rank)
            their_socket.send(b"%d" % rank)
            for queue in nested["queues"]:
                queue.put(rank)
            with count.get_lock():
                count.value += 1
            point.tags[rank] = array[rank] = raw[rank] = memory.buf[rank] = rank + 5
            table[rank] = "here"
            semaphore.release()
            with condition:
                condition.notify_all()
                assert condition.wait_for(lambda: count.value == 2)
            event.set()
            return nested["queues"][0], count, raw, memory, table
        return work

    work = make_work(event)
    job = oarlock.spawn(work, [dict(queues=queues)], 2, kwargs=dict(table=table), **options)
    for get in ours.recv, lambda: int(our_socket.recv(1)), *(queue.get for queue in queues):
        assert sorted([get(), get()]) == [0, 1]
    assert point.tags[:] == array[:] == raw[:] == list(memory.buf) == [5, 6]
    assert (count.value, semaphore.get_value(), event.is_set()) == (2, 2, True)
    assert dict(table) == {{0: "here", 1: "here"}}
    originals = queues[0], count, raw, memory, table
    assert list(map(id, job.results[1])) == list(map(id, originals))
    memory.unlink()
    """
    check(sandbox, source)


def test_a_pipe_ends_when_its_users_have_closed_it(sandbox):
    source = """
    def work(writer):
        writer.send(my_rank())
        writer.close()
        await_gate("a")
    reader, writer = multiprocessing.Pipe(duplex=False)
    job = oarlock.spawn(work, [writer], 2, join=False)
    del writer
    assert {reader.recv(), reader.recv()} == {0, 1}
    try:
        reader.recv()
    except EOFError:
        open_gate("a")
    job.join()
    """
    check(sandbox, source)


@pytest.mark.heavy
def test_locks_of_the_fork_context_exclude_ranks_threads_and_forked_children_alike(sandbox):
    source = """
    import threading
    context = multiprocessing.get_context("fork")
    count, start, taken = context.Value("i", 0), context.Barrier(7), context.Lock()
    def add():
        start.wait()
        for _ in range(100):
            with count.get_lock():
                before = count.value
                os.sched_yield()
                count.value = before + 1
    def work():
        helpers = [context.Process(target=add), threading.Thread(target=add)]
        for helper in helpers:
            helper.start()
        add()
        for helper in helpers:
            helper.join()
        assert not taken.acquire(False) and not taken.acquire(timeout=0.01)
        errors = []
        try:
            multiprocessing.get_context("spawn").Process(target=print, args=[taken]).start()
        except RuntimeError as error:
            errors.append(type(error))
        for lock in count.get_lock(), spare:
            try:
                lock.release()
            except (AssertionError, ValueError) as error:
                errors.append(type(error))
        return errors
    spare = context.BoundedSemaphore()
    earlier = context.Process(target=add)
    earlier.start()
    with taken:
        results = oarlock.spawn(work, nprocs=2).results
    earlier.join()
    assert count.value == 700
    assert results == [[RuntimeError, AssertionError, ValueError]] * 2
    """
    check(sandbox, source)


@pytest.mark.heavy
def test_an_interrupt_during_a_request_leaves_a_lock_of_the_fork_context_free(sandbox):
    source = """
    import signal
    def work(lock):
        ask = lock._semlock._ask
        def ask_and_interrupt(operation):
            lock._semlock._ask = ask
            signal.raise_signal(signal.SIGINT)
            return ask(operation)
        lock._semlock._ask = ask_and_interrupt
        try:
            lock.acquire()
        except KeyboardInterrupt:
            return "interrupted"
    lock = multiprocessing.get_context("fork").Lock()
    assert oarlock.spawn(work, [lock]).results == ["interrupted"]
    assert lock.acquire(False)
    """
    check(sandbox, source)


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_rank_that_is_stopped_while_it_waits_does_not_block_the_next_attempt(sandbox, method):
    source = f"""
    import time
    context = multiprocessing.get_context({method!r})
    tasks, barrier = context.Queue(), context.Barrier(3)
    def work():
        if attempt() == 1:
            barrier.wait()
            tasks.put(7)
            return tasks.get()
        if my_rank() == 0:
            tasks.get()
        if my_rank() == 1:
            barrier.wait()
        while not barrier.n_waiting or not tasks._rlock._semlock._is_zero():
            time.sleep(0.001)
        raise KeyError
    assert oarlock.spawn(work, nprocs=3, max_restarts=1).results == [7] * 3
    """
    assert "rank 2 raised KeyError" in check(sandbox, source).err


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_shared_objects_stay_usable_wherever_sigterm_finds_a_rank(sandbox, method):
    """Python runs a handler as a function begins or a C function returns, so this tries each."""
    patient = set_constant("oarlock.launcher.spawn.unwinding._MOST_TRIES", NEVER)
    source = f"""
    import itertools, queue, signal, threading
    context = multiprocessing.get_context({method!r})
    tasks, barrier, event = context.Queue(), context.Barrier(1), context.Event()
    count, messages = context.Value("i", 0), context.SimpleQueue()
    message = bytes(20_000)  # At this size, its length is written separately.
    def get():
        try:
            tasks.get(timeout=0.001)
        except queue.Empty:
            pass
    def pass_message():
        messages.put(message)
        assert messages.get() == message
    def is_stopped_at(place, use):
        places, signalled = itertools.count(), []
        def profile(frame, kind, argument):
            module = frame.f_globals.get("__name__", "")
            is_tried = module.startswith(("multiprocessing", "threading"))
            is_tried |= frame.f_code.co_name in ("getvalue", "use_lock")
            if kind in ("call", "c_return") and is_tried and next(places) == place:
                sys.setprofile(None)
                signalled.append(True)
                signal.getsignal(signal.SIGTERM)(signal.SIGTERM, frame)
        try:
            sys.setprofile(profile)
            use()
            while signalled:  # A rank must exit, however busy it is with the object.
                use()
        except SystemExit:
            for thread in threading.enumerate():
                if isinstance(thread, threading.Timer):
                    thread.join()
            return True
        sys.setprofile(None)
        return False
    def assert_usable():
        for lock in tasks._rlock, messages._rlock, messages._wlock, count.get_lock():
            assert lock._semlock._get_value() == 1
        assert (barrier._state, barrier._count) == (0, 0)
        for condition in barrier._cond, event._cond:
            assert condition._lock._semlock._get_value() == 1
            assert condition._sleeping_count.get_value() == condition._woken_count.get_value()
        pass_message()
        while not messages.empty():
            assert messages.get() == message
    def work():
        exec({patient!r})
        waits = get, barrier.wait, lambda: event.wait(0.001)
        for use in *waits, event.is_set, lambda: count.value, pass_message:
            place = 0
            while is_stopped_at(place, use):
                assert_usable()
                place += 1
            assert place > 1
        return attempt()
    assert oarlock.spawn(work, max_restarts=1).results == [0]
    """
    check(sandbox, source)


@pytest.mark.heavy
def test_shared_objects_outlive_the_callers_names_and_its_last_line(sandbox):
    source = """
    import atexit
    oarlock.spawn  # This registers its exit hook before multiprocessing registers its own.
    def work(value, table):
        await_gate("a")
        assert attempt() == 1
        print(value.value, table["key"])
    manager = multiprocessing.get_context("fork").Manager()
    oarlock.spawn(work, [context.Value("i", 3), manager.dict(key=4)], join=False, max_restarts=1)
    reused = context.Value("i", 9)
    atexit.register(open_gate, "a")
    """
    assert check(sandbox, source).out == "[0] 3 4\n"


@pytest.mark.heavy
def test_a_rank_passes_shared_objects_on_to_its_own_processes(sandbox):
    source = """
    ours, theirs = multiprocessing.Pipe()
    count = context.Value("i", 0)
    def child(pipe):
        count.value += 1
        try:
            theirs.send("not passed on")
        except OSError as error:
            pipe.send(str(error))
    def work():
        process = context.Process(target=child, args=[theirs])
        process.start()
        process.join()
    oarlock.spawn(work)
    assert count.value == 1
    assert "pass it on as the process's argument" in ours.recv()
    """
    check(sandbox, source)


@pytest.mark.heavy
def test_memory_that_a_rank_opens_by_name_or_makes_is_not_lost(sandbox):
    source = """
    from multiprocessing.shared_memory import SharedMemory
    try:
        oarlock.spawn(lambda: SharedMemory(create=True, size=1))
    except oarlock.RankFailed as error:
        print(error.__cause__)
    memory = SharedMemory(create=True, size=1)
    oarlock.spawn(lambda name: SharedMemory(name).close(), [memory.name])
    SharedMemory(memory.name).unlink()
    """
    job = sandbox.python(CALLER + source).finish(0)
    assert "result, a SharedMemory, cannot be sent back" in job.out


@pytest.mark.heavy
def test_a_reducer_that_is_registered_with_multiprocessing_is_used(sandbox):
    source = """
    from multiprocessing import reduction
    class Log:
        def __init__(self, descriptor): self.descriptor = descriptor
    def rebuild(received): return Log(received.detach())
    reduction.register(Log, lambda log: (rebuild, (reduction.DupFd(log.descriptor),)))
    reader, writer = os.pipe()
    oarlock.spawn(lambda log: os.write(log.descriptor, b"line"), [Log(writer)])
    assert os.read(reader, 9) == b"line"
    """
    check(sandbox, source)


def refusal(*args, local=True, **kwargs):
    with pytest.raises(TypeError) as caught:
        pickling.dump_call(pickling.Call(print, args, kwargs), local=local)
    return str(caught.value)


def test_what_is_shared_only_on_this_host_is_refused_for_others():
    reader, writer = multiprocessing.Pipe()
    with reader, writer, socket.socket() as sock:
        for value in writer, sock, multiprocessing.get_context("fork").Event():
            message = refusal(local=False, nested=[1, value])
            assert message.startswith(f"kwargs['nested'][1], a {type(value).__name__}, cannot be")
            assert "only on this host" in message


def test_what_cannot_be_shared_is_refused_with_a_fix(tmp_path):
    class Wrapper:
        def __init__(self, descriptor):
            self.descriptor = descriptor

        def fileno(self):
            return self.descriptor

    assert "share one from multiprocessing" in refusal(threading.Event())
    with open(tmp_path / "log", "w+") as file:
        assert "pass its path" in refusal(file)
        assert "args[0], a Wrapper, cannot be sent" in refusal(Wrapper(file.fileno()))
    assert multiprocessing.context.get_spawning_popen() is None


def test_a_ranks_own_pipe_is_not_sent_back():
    reader, writer = multiprocessing.Pipe()
    with reader, writer:
        message = pickling.explain_result({"pipe": writer}, [])
    assert message.startswith("result['pipe'], a Connection, cannot be sent back")


def test_an_array_whose_writes_would_be_lost_gets_a_warning(tmp_path):
    def warnings(array):
        return pickling.dump_call(pickling.Call(print, [array], {}), local=True).warnings

    mapped = np.memmap(tmp_path / "data", mode="w+", shape=4)
    assert "will not see its writes" in warnings(mapped[1:])[0]
    assert warnings(np.memmap(tmp_path / "data", mode="r")) == warnings(np.zeros(4)[1:]) == []


@pytest.mark.peers
@pytest.mark.timeout(300)  # On a busy machine, importing the framework can take minutes.
@pytest.mark.parametrize(
    "strategy", ["file_descriptor", pytest.param("file_system", marks=pytest.mark.slow)]
)
def test_pytorchs_shared_tensors_are_shared_and_its_others_are_copied(sandbox, strategy):
    source = f"""
    import torch
    torch.multiprocessing.set_sharing_strategy({strategy!r})
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20))).share_memory()
    model[19].bias.data.zero_()
    table = torch.zeros(2, 2, dtype=torch.bfloat16).share_memory_()
    mapped = torch.from_file("mapped", shared=True, size=2)
    private, empty = torch.zeros(2), torch.zeros(0).share_memory_()
    queue = context.Queue()
    def work(model, column):
        assert attempt() == 1 and empty.shape == (0,)
        assert isinstance(model[19].bias, torch.nn.Parameter)
        for tensor in model[19].bias.data, column, mapped, private:
            tensor[my_rank()] += 1
        queue.put(torch.ones(1))
        await_gate("a")  # The receiver fetches a tensor from its sender.
        return column
    job = oarlock.spawn(work, [model, table[:, 1]], 2, False, max_restarts=1, preload=["torch"])
    assert queue.get() + queue.get() == 2
    open_gate("a")
    assert [column.tolist() for column in job.results] == [[1, 1]] * 2
    assert model[19].bias.tolist() == mapped.tolist() == [1, 1]
    assert table.tolist() == [[0, 1], [0, 1]]
    assert private.tolist() == [0, 0] and not private.is_shared()
    try:
        oarlock.spawn(print, [model], hosts=["elsewhere.invalid"], ssh="false")
    except TypeError as error:
        print(error)
    """
    assert "only on this host" in check(sandbox, source).out


@pytest.mark.peers
@pytest.mark.timeout(300)  # On a busy machine, importing the framework can take minutes.
def test_a_paddle_model_keeps_its_parameters(sandbox):
    source = """
    import paddle
    model = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.BatchNorm1D(2))
    model[0].bias.trainable = False
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    def describe(model):
        return [(type(p), p.name, p.trainable, p.optimize_attr) for p in model.parameters()]
    def work(model, optimizer):
        paddle.distributed.init_parallel_env()
        assert paddle.nn.Linear(1, 1).weight.name != model[0].weight.name
        parallel = paddle.DataParallel(model)
        parallel(paddle.rand([4, 2])).abs().sum().backward()
        optimizer.step()
        return model
    first, second = oarlock.spawn(work, [model, optimizer], 2, backend="gloo").results
    assert describe(first) == describe(model)
    assert first[0].weight.tolist() == second[0].weight.tolist() != model[0].weight.tolist()
    """
    check(sandbox, source)
