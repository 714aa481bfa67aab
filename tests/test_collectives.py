import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import FIRST_LINE

import oarlock

SUITE = Path(__file__).parent / "ranks" / "collectives.py"


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_results_equal_numpys(shop, ranks):
    assert (
        shop.oarlock("launch", "-n", ranks, SUITE, "shm").out.count("all correct on shm") == ranks
    )


def test_a_script_runs_alone_without_branches(shop):
    assert "all correct" in shop.popen([sys.executable, SUITE, "auto"]).finish(0).out


def test_a_barrier_holds_every_rank(shop):
    source = """
        import oarlock
        group = oarlock.init()
        for round in range(30):
            open(f"{round}-{rank}", "w").close()
            group.barrier()
            assert all(os.path.exists(f"{round}-{other}") for other in range(3))
        print(group is oarlock.init(), group.rank, group.size, group.local_rank)
    """
    assert shop.run(source, n=3).lines(2) == ["True 2 3 2"]


def test_a_plain_array_reaches_c_without_running_python(shop):
    source = """
        import numpy as np, oarlock
        group, x, calls = oarlock.init(), np.ones(4), []
        # A long wait does call into Python, so take the quickest of many tries.
        for _ in range(200):
            calls.append(0)
            sys.setprofile(lambda frame, event, _: calls.append(calls.pop() + (event == "call")))
            group.all_reduce(x, op="max"); group.broadcast(x, 1); group.barrier()
            sys.setprofile(None)
        print(min(calls))
    """
    assert shop.run(source).lines(0) == ["0"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.all_reduce([1.0]), TypeError, "pass a NumPy array"),
        (lambda g: g.all_reduce(1.5), TypeError, "numpy.array"),
        (lambda g: g.all_reduce(np.float32(1)), ValueError, "numpy.array"),
        (lambda g: g.all_reduce(np.ones(2), op="mean"), ValueError, "'avg'.*not 'mean'"),
        (lambda g: g.all_reduce(np.ones(2, int), op="avg"), TypeError, "float type"),
        (lambda g: g.all_reduce(np.ones(2, complex), op="max"), TypeError, "not defined"),
        (lambda g: g.all_reduce(np.frombuffer(bytes(8))), ValueError, "read-only"),
        (lambda g: g.broadcast(np.ones(2, object)), TypeError, "pointers"),
        (lambda g: g.broadcast(np.ones(2), src=1), ValueError, "from 0 to 0, not 1"),
        (lambda g: oarlock.init(backend="gloo"), ValueError, "'auto', 'shm'"),
        (lambda g: oarlock.init(timeout=0), ValueError, "positive"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(oarlock.init())


def test_an_invalid_call_fails_its_peers_and_the_group_lives_on(shop):
    source = """
        import numpy as np, oarlock
        group = oarlock.init()
        for bad in [rank == 1, rank == 1, True, False]:
            try:
                print(group.broadcast(np.array(rank + 5), src=9 if bad else 1))
            except (ValueError, oarlock.CollectiveMismatch) as error:
                print(type(error).__name__, str(error).splitlines()[-1].strip())
    """
    job = shop.run(source)
    own = "ValueError src must be a rank from 0 to 1, not 9"
    told = f"CollectiveMismatch rank 1: broadcast at job.py:{FIRST_LINE + 4}: {own[11:]}"
    assert job.lines(0) == [told, told, own, "6"]
    assert job.lines(1) == [own, own, own, "6"]


def test_every_kind_of_disagreement_raises_on_every_rank(shop):
    source = """
        import numpy as np, oarlock
        group, x = oarlock.init(), np.ones((2, 3), "float32")
        for usual, odd in [
            (lambda: group.all_reduce(x),
             lambda: group.barrier()),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(x, "max")),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(x.T)),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(x.view("int32"))),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(np.ones(10**6, "float32"))),
            (lambda: group.broadcast(x), lambda: group.broadcast(x, 2)),
            (lambda: group.broadcast(x.view("S4")), lambda: group.broadcast(x.view("U1"))),
        ]:
            try:
                (odd if rank == 1 else usual)()
            except oarlock.CollectiveMismatch as error:
                print(*str(error).splitlines()[1:], sep=";")
        print(group.all_reduce(x).sum())
    """
    job = shop.run(source, n=3)
    assert job.lines(0) == job.lines(1) == job.lines(2)
    *errors, total = job.lines(0)
    assert errors[0] == (
        f"  ranks 0, 2: all_reduce(float32[2, 3], op='sum') at job.py:{FIRST_LINE + 3};"
        f"  rank 1: barrier() at job.py:{FIRST_LINE + 4}"
    )
    odd = [
        "barrier()",
        "op='max'",
        "float32[3, 2]",
        "int32[2, 3]",
        "float32[1000000]",
        "src=2",
        "U1",
    ]
    assert all(
        part in error.partition("rank 1:")[2] for part, error in zip(odd, errors, strict=True)
    )
    assert total == "18.0"


def test_other_threads_run_while_a_rank_waits(shop):
    source = """
        import oarlock, threading
        group = oarlock.init()
        def intrude():
            try:
                group.barrier()
            except oarlock.Error as error:
                print(error)
                open_gate("a")
        threads = [threading.Thread(target=intrude) for _ in range(2)]
        if rank == 0:
            for thread in threads: thread.start()
        else:
            await_gate("a")
            group.barrier()
    """
    assert shop.run(source).lines(0) == [
        "another call on this group is in progress; make one call at a time"
    ]


def test_a_forked_child_cannot_disturb_the_group(shop):
    source = """
        import oarlock
        group = oarlock.init()
        if not os.fork():
            try:
                group.barrier()
            except oarlock.Error as error:
                sys.exit(print(error))
        os.wait()
        group.barrier()
    """
    assert "a forked child cannot use" in shop.run(source).lines(1)[0]


def test_a_signal_handler_runs_during_a_wait_which_then_goes_on(shop):
    source = """
        import oarlock
        group = oarlock.init()
        signal.signal(signal.SIGUSR1, lambda *_: rank == 0 and open_gate("a"))
        if rank == 1: await_gate("a")
        group.barrier()
        print("passed")
    """
    job = shop.start(source)
    shop.status(job, lambda ranks: ranks[0]["state"] == "waiting")
    assert job.signal(signal.SIGUSR1).finish(0).out.count("passed") == 2


def test_shared_memory_is_anonymous_and_fixed(shop):
    source = """
        import numpy as np, oarlock
        group = oarlock.init()
        def segments():
            return [line for line in open("/proc/self/maps") if line.split()[1].endswith("s") and "oarlock" in line]
        before = segments()
        for size in range(200):
            group.all_reduce(np.ones(size * 997))
        print(segments() == before, *before[0].split()[5:])
    """
    assert shop.run(source).lines(0) == ["True /memfd:oarlock (deleted)"]


def test_a_long_wait_survives_a_removed_working_directory_and_a_scalar_source(shop):
    source = """
        import numpy as np, oarlock
        group = oarlock.init()
        if rank == 1:
            await_gate("a")
        else:
            os.mkdir("gone"); os.chdir("gone"); os.rmdir("../gone")
        print(group.broadcast(np.zeros(()) if rank else np.float64(3)))
    """
    job = shop.start(source)
    shop.status(job, lambda ranks: ranks[0]["state"] == "waiting")
    shop.open_gate("a")
    assert job.finish(0).lines(1) == ["3.0"]


def test_a_child_that_imports_the_script_again_is_told_to_guard_init(shop):
    source = """
        import multiprocessing, oarlock
        oarlock.init()
        if __name__ == "__main__" and rank == 0:
            multiprocessing.get_context("spawn").Process(target=print).start()
    """
    assert "a child of rank 0, which has joined" in shop.run(source).err
