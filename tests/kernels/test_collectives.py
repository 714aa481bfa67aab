"""What collectives do when something is wrong: bad arguments, mismatches, lost and late ranks."""

import os
import signal

import numpy as np
import pytest
from harness import FIRST_LINE

import oarlock


def test_a_barrier_holds_every_rank(on_both):
    source = """
        for round in range(30):
            open(f"{group.backend}-{round}-{rank}", "w").close()
            group.barrier()
            assert all(os.path.exists(f"{group.backend}-{round}-{other}") for other in range(3))
        print(oarlock.init() is oarlock.init("shm"), group.rank, group.size, group.local_rank)
    """
    assert on_both(source, n=3)[2] == ["True 2 3 2"]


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
        (lambda g: g.reduce(np.ones(2), dst=-1), ValueError, "dst must be a rank"),
        (lambda g: g.send(np.ones(2), "0"), ValueError, "dst must be a rank"),
        (lambda g: g.reduce_scatter(np.ones(())), ValueError, "cuts axis 0"),
        (lambda g: g.all_gather(np.ones(2), out=np.ones(2)), ValueError, r"be float64\[1, 2\]"),
        (lambda g: g.all_to_all(np.ones(2), out=np.ones(2, "f")), ValueError, "not float32"),
        (lambda g: g.all_gather_object(i for i in ()), TypeError, "cannot pickle this generator"),
        (lambda g: g.split(0.5), TypeError, "color must be"),
        (lambda g: g.subgroup([]), ValueError, "only its members"),
        (lambda g: g.subgroup([0, 0]), ValueError, "each member once"),
        (lambda g: g.empty((2, -1)), ValueError, "negative"),
        (lambda g: g.empty(2**50), MemoryError, "more than this host has"),
        (lambda g: oarlock.init(backend="gloo"), ValueError, "'auto', 'cpu', 'shm'"),
        (lambda g: oarlock.init(timeout=0), ValueError, "positive"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(oarlock.init())


def test_an_invalid_call_fails_its_peers_and_the_group_lives_on(on_both):
    source = """
        for bad in [rank == 1, rank == 1, True, False]:
            try:
                print(group.broadcast(np.array(rank + 5), src=9 if bad else 1))
            except (ValueError, oarlock.CollectiveMismatch) as error:
                print(type(error).__name__, str(error).splitlines()[-1].strip())
    """
    own = "ValueError src must be a rank from 0 to 1, not 9"
    told = f"CollectiveMismatch rank 1: broadcast at job.py:{FIRST_LINE + 4}: {own[11:]}"
    assert on_both(source) == [[told, told, own, "6"], [own, own, own, "6"]]


def test_every_kind_of_disagreement_raises_on_every_rank(on_both):
    source = """
        x = np.ones((2, 3), "float32")
        for usual, odd in [
            (lambda: group.all_reduce(x),
             lambda: group.barrier()),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(x, "max")),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(x.T)),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(x.view("int32"))),
            (lambda: group.all_reduce(x), lambda: group.all_reduce(np.ones(10**6, "float32"))),
            (lambda: group.broadcast(x), lambda: group.broadcast(x, 2)),
            (lambda: group.broadcast(x.view("S4")), lambda: group.broadcast(x.view("U1"))),
            (lambda: group.all_gather_object(0), lambda: group.split(0)),
            (lambda: group.scatter(x.T), lambda: group.scatter(x.T, 1)),
            (lambda: group.empty(5), lambda: group.empty(6)),
            (lambda: group.gather(x), lambda: group.all_gather(x, wait=False).wait()),
        ]:
            try:
                (odd if rank == 1 else usual)()
            except oarlock.CollectiveMismatch as error:
                print(*str(error).splitlines()[1:], sep=";")
        print(group.all_reduce(x).sum())
    """
    first, second, third = on_both(source, n=3)
    assert first == second == third
    *errors, total = first
    assert errors[0] == (
        f"  ranks 0, 2: all_reduce(float32[2, 3], op='sum') at job.py:{FIRST_LINE + 4};"
        f"  rank 1: barrier() at job.py:{FIRST_LINE + 5}"
    )
    odd = [
        "barrier()",
        "op='max'",
        "float32[3, 2]",
        "int32[2, 3]",
        "float32[1000000]",
        "src=2",
        "U1",
        "split()",
        "src=1",
        "empty(float64[6])",
        f"all_gather(float32[2, 3]) at job.py:{FIRST_LINE + 15}",
    ]
    assert all(
        part in error.partition("rank 1:")[2] for part, error in zip(odd, errors, strict=True)
    )
    assert total == "18.0"


@pytest.mark.heavy_after(1)
def test_other_threads_run_while_a_rank_waits(sandbox, backend):
    source = """
        import oarlock, threading
        group = oarlock.init(os.environ["BACKEND"])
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
    assert sandbox.run(source).lines(0) == [
        "another call on this group is in progress; make one call at a time"
    ]


def test_a_forked_child_cannot_disturb_the_group(on_both):
    source = """
        if not os.fork():
            try:
                group.barrier()
            except oarlock.Error as error:
                sys.exit(print(error))
        os.wait()
        group.barrier()
    """
    assert "a forked child cannot use" in on_both(source)[1][0]


@pytest.mark.heavy
def test_a_signal_handler_runs_during_a_wait_which_then_goes_on(sandbox, backend):
    source = """
        import oarlock
        signal.signal(signal.SIGUSR1, signal.SIG_IGN if rank else lambda *_: open_gate("a"))
        group = oarlock.init(os.environ["BACKEND"])
        if rank == 1: await_gate("a")
        group.barrier()
        print("passed")
    """
    job = sandbox.start(source)
    sandbox.status(job, lambda ranks: ranks[0]["state"] == "waiting")
    assert job.signal(signal.SIGUSR1).finish(0).out.count("passed") == 2


@pytest.mark.heavy
def test_a_long_wait_survives_a_removed_working_directory_and_a_scalar_source(sandbox, backend):
    source = """
        import numpy as np, oarlock
        group = oarlock.init(os.environ["BACKEND"])
        if rank == 1:
            await_gate("a")
        else:
            os.mkdir("gone"); os.chdir("gone"); os.rmdir("../gone")
        print(group.broadcast(np.zeros(()) if rank else np.float64(3)))
    """
    job = sandbox.start(source)
    sandbox.status(job, lambda ranks: ranks[0]["state"] == "waiting")
    sandbox.open_gate("a")
    assert job.finish(0).lines(1) == ["3.0"]


@pytest.mark.heavy
def test_a_child_that_imports_the_script_again_is_told_to_guard_init(sandbox):
    source = """
        import multiprocessing, oarlock
        oarlock.init()
        if __name__ == "__main__" and rank == 0:
            multiprocessing.get_context("spawn").Process(target=print).start()
    """
    assert "a child of rank 0, which has joined" in sandbox.run(source).err


ON_HOSTS = 'os.environ["GROUP_RANK"] = "00112"[rank]; group = oarlock.init()'
STARTS = {
    "shm": 'group = oarlock.init("shm")',
    "tcp": 'group = oarlock.init("tcp")',
    "hosts": ON_HOSTS,
}


@pytest.fixture(params=STARTS.values(), ids=STARTS)
def five(request, sandbox):
    """Run a script on 5 ranks. Over TCP, most then wait for the others only by way of a third."""

    def run(source, code):
        start = f"        import numpy as np, oarlock\n        {request.param}; group.barrier()"
        return sandbox.run(start + source, "--preload", "numpy", n=5, code=code)

    return run


@pytest.mark.heavy
def test_a_rank_that_is_killed_in_a_transfer_is_blamed(five):
    source = """
        x = np.ones(10**6)
        if rank == 3: signal.setitimer(signal.ITIMER_REAL, 0.3)
        while True: group.all_reduce(x, "max")
    """
    assert "rank 3 was killed by SIGALRM" in five(source, 142).report


@pytest.mark.heavy
def test_every_waiter_names_the_rank_that_left(five):
    source = """
        if rank != 3:
            try:
                group.barrier()
            except oarlock.PeerLost as error:
                print(str(error).partition("finish: ")[2])
    """
    job = five(source, 0)
    assert all(job.lines(rank)[0].startswith("rank 3 exited with code 0") for rank in (0, 1, 2, 4))


@pytest.mark.heavy
def test_every_waiter_names_the_rank_that_is_late(five):
    source = """
        oarlock.init(timeout=2)
        try:
            if rank != 3: group.barrier()
        except oarlock.CollectiveTimeout as error:
            print(str(error).partition(" s: ")[2])
        oarlock.Store().barrier()
    """
    assert five(source, 0).out.count("] rank 3 did not arrive\n") == 4


@pytest.mark.heavy
def test_the_odd_one_out_is_blamed(five):
    report = five("\n        group.all_reduce(np.ones(3 if rank == 3 else 10**5))", 1).report
    assert "rank 3 made a different collective call" in report
    assert "ranks 0-2, 4: all_reduce(float64[100000]" in report


@pytest.mark.heavy_after(1)
def test_an_interrupted_rank_fails_its_peers_while_it_lives(sandbox, backend):
    source = """
        import numpy as np, oarlock
        group, x = oarlock.init(os.environ["BACKEND"]), np.ones(10**6)
        group.barrier()
        if rank: await_gate("a")
        for _ in range(2):
            try:
                group.all_reduce(x)
            except (KeyboardInterrupt, oarlock.Error) as error:
                print(type(error).__name__, str(error).rpartition(": ")[2])
                open_gate("a")
        oarlock.Store().barrier()
    """
    job = sandbox.start(source)
    entry = sandbox.status(job, lambda ranks: "all_reduce" in str(ranks[0]))
    os.kill(entry["ranks"][0]["pid"], signal.SIGINT)
    job.finish(0)
    assert job.lines(0)[1].endswith("because an earlier call was interrupted")
    assert job.lines(1) == ["PeerLost rank 0 gave up on an earlier call"] * 2
