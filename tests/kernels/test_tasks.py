"""Calls with `wait=False`, the promises of send and recv, and groups that are made from groups."""

import sys

import pytest

START = """
        import numpy as np, oarlock
        group = oarlock.init(os.environ.get("BACKEND", "shm"))
"""


def run(sandbox, source, **options):
    return sandbox.run(START + source, **options)


def test_a_task_returns_before_its_peers_have_called(sandbox):
    source = """
        import asyncio
        if rank: await_gate("a")
        task = group.all_reduce(np.ones(1), wait=False)
        if not rank:
            try:
                task.wait(0.01)
            except TimeoutError as error:
                print(error, task.done(), task.cancel(), isinstance(task, oarlock.Task))
            open_gate("a")
        async def main(): return await asyncio.wrap_future(task)
        print(asyncio.run(main()), task.wait())
    """
    assert run(sandbox, source).lines(0) == [
        "the call is still in progress after 0.01 s False False True",
        "[2.] [2.]",
    ]


@pytest.mark.heavy_after(1)
def test_a_script_that_ends_still_does_its_part(sandbox, backend):
    source = """
        x = np.ones(10**6)
        if rank == 0:
            group.all_reduce(x, wait=False)
            group.send(np.arange(10**6), 1, wait=False)
            group.recv(np.ones(1), 1, wait=False)  # No other rank needs this one.
        else:
            print(group.all_reduce(x)[-1], group.recv(np.empty(10**6, int), 0)[-1])
    """
    assert run(sandbox, source).lines(1) == ["2.0 999999"]


@pytest.mark.heavy
def test_sends_that_nobody_receives_end_in_a_warning_and_no_hang(sandbox, backend):
    job = run(sandbox, "        group.send(np.ones(10**7), 1 - rank, wait=False)")
    assert job.err.count("nobody waited for a call that failed: PeerLost: send(") == 2


@pytest.mark.heavy
def test_a_mutual_exchange_of_any_size_and_the_order_of_messages(on_both):
    source = """
        other, sizes = 1 - rank, [3, 5_000_000, 0, 70_000, 1]
        sends = [group.send(np.full(size, rank + size), other, wait=False) for size in sizes]
        group.barrier()  # The pending sends hold up no collective.
        for size in sizes:
            assert (group.recv(np.empty(size, int), other) == other + size).all()
        assert [send.wait() for send in sends] == [None] * 5
        for count in 1, 32:  # The manual says that a send buffers this much.
            for _ in range(count): group.send(np.zeros(65536 // count, "B"), other)
            for _ in range(count): group.recv(np.zeros(65536 // count, "B"), other)
            group.barrier()
    """
    on_both(source)


@pytest.mark.heavy_after(1)
def test_a_message_outlives_its_sender(sandbox, backend):
    source = """
        if rank:
            group.send(np.array(7), 0)
            os._exit(0)
        try:
            group.barrier()
        except oarlock.PeerLost:
            print(group.recv(np.array(0), 1))
        try:
            group.recv(np.array(0), 1)
        except oarlock.PeerLost as error:
            print(str(error).partition("finish: ")[2])
    """
    assert run(sandbox, source).lines(0) == ["7", "rank 1 exited with code 0"]


def test_a_bad_send_or_recv_leaves_no_peer_waiting_and_the_next_one_works(on_both):
    source = """
        big = np.ones(10**6)
        for sent, room in (big, np.ones(3)), (np.ones(1, object), big), (big, bytes(8 * 10**6)), (np.array(5), np.array(0)):
            try:
                print(group.recv(room, 0) if rank else group.send(sent, 1))
            except (TypeError, ValueError, oarlock.CollectiveMismatch) as error:
                print(type(error).__name__, *str(error).splitlines()[1:])
    """
    sender, (unfit, invalid, read_only, fine) = on_both(source)
    assert sender == ["None", "TypeError", "None", "None"]
    assert "rank 0: send(float64[1000000], dst=1) at job.py" in unfit
    assert "rank 1: recv(float64[3], src=0) at job.py" in unfit
    assert "holds pointers" in invalid
    assert (read_only, fine) == ("ValueError", "5")


@pytest.mark.heavy_after(1)
def test_a_recv_that_timed_out_can_be_tried_again(sandbox, backend):
    source = """
        if rank:
            await_gate("a")
            group.send(np.array(3), 0)
        else:
            try:
                oarlock.init(timeout=0.2).recv(np.array(0), 1)
            except oarlock.CollectiveTimeout as error:
                print(str(error).partition(" s: ")[2])
            open_gate("a")
            print(oarlock.init(timeout=40).recv(np.array(0), 1))
    """
    assert run(sandbox, source).lines(0) == ["rank 1 did not arrive", "3"]


@pytest.mark.heavy
def test_split_orders_by_key_and_nests(sandbox):
    source = """
        part = group.split(None if rank == 2 else "even" if rank % 2 == 0 else 1, key=-rank)
        if part:
            again = part.split(0, wait=False).wait()
            print(part.rank, part.ranks, again.all_gather(np.array(rank)), part.subgroup([part.rank]).size)
        else:
            print(part)
    """
    job = run(sandbox, source, n=5)
    assert [job.lines(rank)[0] for rank in (0, 2, 3)] == [
        "1 (4, 0) [4 0] 1",
        "None",
        "0 (3, 1) [3 1] 1",
    ]


@pytest.mark.heavy
def test_a_subgroup_needs_only_its_members(sandbox):
    source = """
        if rank == 1: sys.exit()
        await_gate("a")
        try:
            group.subgroup([rank, 2 - rank])
        except oarlock.CollectiveMismatch as error:
            print(str(error).splitlines()[-1].split(" at ")[0])
        pair = group.subgroup([2, 0])
        print(pair.broadcast(np.array(rank)))
        if rank == 0:
            try:
                pair.barrier()
            except oarlock.PeerLost as error:
                print(str(error).partition("finish: ")[2])
    """
    job = sandbox.start(START + source, n=3)
    sandbox.status(job, lambda ranks: len(ranks) == 3 and ranks[1]["state"].startswith("exit"))
    sandbox.open_gate("a")
    assert job.finish(0).lines(0) == [
        "  rank 2: subgroup(ranks of the job [2, 0])",
        "2",
        "rank 2 exited with code 0",
    ]


@pytest.mark.heavy
def test_groups_that_are_dropped_leave_nothing(sandbox, backend):
    source = """
        import gc, psutil
        def use(times):
            for _ in range(times):
                part = group.split(0)
                part.all_reduce(part.empty(1000))
                part.recv(np.ones(1), 1) if rank == 0 else part.send(np.ones(1), 0)
            del part
            gc.collect()
            group.barrier()
            return psutil.Process().num_fds(), open("/proc/self/maps").read().count("memfd:oarlock")
        assert use(1) == use(20)
    """
    run(sandbox, source)


def test_a_callback_may_wait_for_a_later_call(sandbox):
    source = """
        def callback(task):
            print(group.all_reduce(task.result(), wait=False).wait())
            open_gate("ab"[rank])
        if rank: await_gate("c")
        group.all_reduce(np.ones(1), wait=False).add_done_callback(callback)
        open_gate("c")
        await_gate("ab"[rank])
    """
    assert run(sandbox, source).lines(0) == ["[4.]"]


@pytest.mark.heavy
def test_an_exit_with_a_task_left_behind_keeps_its_code(sandbox):
    source = """
        if rank == 0:
            task = group.all_reduce(np.ones(4), wait=False)
            sys.exit(3)
        forever()
    """
    assert "rank 0 called exit(3)" in run(sandbox, source, code=3).report


@pytest.mark.heavy
def test_threads_may_send_to_one_rank(on_both):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        def send(value):
            for _ in range(10): group.send(np.full(10**6, value), 1)
        if rank == 0:
            with ThreadPoolExecutor() as threads: list(threads.map(send, [1, 2]))
        else:
            print(sorted(group.recv(np.empty(10**6, int), 0).mean() for _ in range(20)) == [1] * 10 + [2] * 10)
    """
    assert on_both(source)[1] == ["True"]


def test_a_call_that_gets_no_thread_counts_as_never_made(sandbox):
    script = sandbox.script("""
        import threading, numpy as np, oarlock
        from unittest import mock
        group, x = oarlock.init(), np.zeros(1)
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
            for call in lambda: group.barrier(wait=False), lambda: group.send(x + 1, 0, wait=False), lambda: group.recv(x, 0, wait=False):
                try:
                    call()
                except oarlock.Error as error:
                    print("threads" in str(error))
        group.send(x + 2, 0)
        print(group.recv(x, 0))
    """)
    assert sandbox.popen([sys.executable, script]).finish(0).out.split() == ["True"] * 3 + ["[2.]"]
