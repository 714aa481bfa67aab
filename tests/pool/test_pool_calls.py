"""A pool's calls, as made from the tests' own process. Each test checks much, to start few pools."""

import concurrent.futures
import dataclasses
import gc
import multiprocessing
import os
import select
import sys
import threading
import weakref

import numpy as np
import psutil
import pytest

import oarlock

pytestmark = pytest.mark.usefixtures("inside")


def rank():
    return int(os.environ["RANK"])


def await_gate(name):
    select.select([os.open(f"gate-{name}", os.O_RDWR)], [], [])


def define(source, **variables):
    """Return the globals of source that has been run as a notebook's cell would be."""
    scope = {"__name__": "__main__", **variables}
    exec(source, scope)
    return scope


def test_calls_variables_and_definitions(inside, monkeypatch):
    async def later(value, func):
        return value + func

    @dataclasses.dataclass
    class Point:
        x: int

        def double(self):
            return 2 * self.x

    with oarlock.Pool(2, env={"COLOUR": "red"}) as pool:
        assert pool.run(lambda: (rank(), os.environ["COLOUR"])) == [(0, "red"), (1, "red")]
        for source in "def f(n): return [n + len(x) for x in ['a']][0]", "def f(n): return 2":
            assert pool.run(define(source)["f"], 1) == [2, 2]
        assert pool.run(later, 1, func=2) == [3, 3]
        pool.push(rate=0.5, self=1)
        pool.execute("import os\nown = rate * int(os.environ['RANK'])")
        assert pool.pull("own") == [0, 0.5]
        assert pool.on([1, 0]).run(lambda: oarlock.namespace()["own"]) == [0.5, 0]
        pool.on(1).push(own=7)
        assert pool.pull("own") == [0, 7]

        # A function sees the caller's globals first, then the namespace, where it also assigns.
        source = "def f():\n global made\n made = rate\n return [own + rate for _ in 'a']"
        assert pool.run(define(source, rate=10)["f"]) == [[10], [17]]
        assert (pool.pull("made"), pool.pull("rate")) == ([10, 10], [0.5, 0.5])
        pool.push(latest=define("f = lambda: own")["f"])
        pool.execute("own = 3; seen = latest()")
        assert pool.pull("seen") == [3, 3]

        # A class of the caller's comes back as itself and untouched, in any later call.
        method = Point.double
        pool.push(point=Point(1))
        assert pool.pull("point") == [Point(1), Point(1)]
        assert Point.double is method

        # A redefinition takes effect, also for plain pickle.
        for version in 1, 2:
            kind = define(f"class Net:\n version = {version}")["Net"]
            pool.push(net=kind())
            pool.execute("import pickle; version = pickle.loads(pickle.dumps(net)).version")
            assert pool.pull("version") == [version, version]
        dropped = weakref.ref(kind)
        del kind
        gc.collect()
        assert dropped() is None

        # A class of the ranks' can visit the caller, and still sees their namespace afterwards.
        pool.execute("class Own:\n def get(self): return own\nthing = Own()")
        (thing,) = pool.on(0).pull("thing")
        assert thing.get() == 3
        pool.on(0).push(back=thing, own=4)
        pool.on(0).execute("assert type(back) is Own and back.get() == thing.get() == 4")

        # A child that is not forked finds the namespace's definitions, as a data loader's must.
        pool.on(0).execute(
            "import multiprocessing\n"
            "def begin(): global own; own = 1.5\n"
            "def collect(item): return item, Own(), own\n"
            "with multiprocessing.get_context('spawn').Pool(1, begin) as children:\n"
            "    assert list(map(type, children.apply(collect, [net]))) == [Net, Own, float]"
        )

        (inside.folder / "more").mkdir()
        (inside.folder / "more" / "added_late.py").write_text("def answer(): return 42")
        monkeypatch.syspath_prepend(inside.folder / "more")
        assert pool.run(__import__("added_late").answer) == [42, 42]
        del sys.modules["added_late"]

        # A notebook's path has the working folder, which `%cd` changes.
        (inside.folder / "other").mkdir()
        (inside.folder / "other" / "after_cd.py").write_text("def answer(): return 43")
        monkeypatch.syspath_prepend("")
        pool.execute("\n    if True:\n        indented = 1\n")
        monkeypatch.chdir("other")
        assert pool.run(__import__("after_cd").answer) == [43, 43]
        del sys.modules["after_cd"]


@pytest.mark.heavy
def test_each_rank_has_its_own_copy_of_a_large_argument():
    def change(array, other):
        array[:10] += rank() + 1
        return array, other, array.ctypes.data % 16

    with oarlock.Pool(2) as pool:
        for size in 10, 20_000, 1_000_000:  # in the message, read from a file, and mapped
            array = np.arange(size)
            other = [bytes(size), np.asfortranarray(np.eye(200)), array[::2]]
            for number, (got, same, misalignment) in enumerate(pool.run(change, array, other)):
                assert (got[:10] == array[:10] + number + 1).all()
                assert (got[10:] == array[10:]).all()
                assert got.flags.writeable
                assert all(map(np.array_equal, same[1:], other[1:]))
                assert same[0] == other[0]
                assert not misalignment
        future = pool.submit(lambda array: await_gate("a") or array[-1], array)
        array[-1] = 0
        os.write(os.open("gate-a", os.O_RDWR), b".")
        assert future.result() == [999_999, 999_999]


def test_mistakes_get_clear_errors_and_the_pool_lives_on(inside, capsys):
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(ValueError, match=r"Pool\(\) has no option 'prelaod'; did you mean preload"):
        oarlock.Pool(2, prelaod=["numpy"])
    with pytest.raises(oarlock.Error, match="only a rank of a pool has"):
        oarlock.namespace()
    pool = oarlock.Pool(2)
    pids = pool.run(os.getpid)
    pool.execute("import threading; lock = threading.Lock()")
    failed = oarlock.RankFailed
    for kind, message, mistake in [
        (TypeError, r"args\[0\], a lock, cannot be sent", lambda: pool.run(id, threading.Lock())),
        (TypeError, r"^a\[0\], a Pool, cannot be sent", lambda: pool.push(a=[pool])),
        (TypeError, "share nothing with the caller", lambda: pool.push(a=multiprocessing.Pipe())),
        (failed, "lock, a lock, cannot be sent back", lambda: pool.pull("lock")),
        (failed, "result, a generator, cannot be sent", lambda: pool.run(lambda: (x for x in ""))),
        (failed, "rank 0 raised ValueError: invalid", lambda: pool.run(id, Unloadable())),
        (oarlock.Error, "rank 0 returned cannot be unpickled", lambda: pool.run(Unloadable)),
        (failed, "'lok' is not defined; did you mean lock", lambda: pool.pull("lok")),
        (failed, "rank 0 raised SyntaxError", lambda: pool.execute("1 +")),
        (failed, "rank 0 raised SystemExit: 2", lambda: pool.run(sys.exit, 2)),
        (failed, "characters were cut", lambda: pool.run(getattr, 1, "x" * 200_000)),
        (TypeError, "give source code to execute", lambda: pool.run("1")),
        (TypeError, "pass it uncalled", lambda: pool.submit(None)),
        (ValueError, "no rank 2; the pool has ranks 0, 1", lambda: pool.on([0, 2])),
        (ValueError, "no rank -1", lambda: pool.on(-1)),
        (ValueError, "rank 0 is listed twice", lambda: pool.on([0, 0])),
        (ValueError, "empty", lambda: pool.on([])),
        (TypeError, "not as '0,1'", lambda: pool.on("0,1")),
    ]:
        with pytest.raises(kind, match=message):
            mistake()
        assert pool.run(os.getpid) == pids

    future = pool.submit(await_gate, "a")
    assert pool.busy
    assert "of 2 ranks: busy" in repr(pool)
    with pytest.raises(oarlock.Error, match="busy with an earlier call"):
        pool.run(rank)
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(0.01)
    inside.open_gate("a")
    assert concurrent.futures.wait([future]).done == {future}
    assert future.result() == [None, None]

    def call_often(number):
        for _ in range(25):
            try:
                assert pool.run(lambda: number) == [number, number]
            except oarlock.Error as error:
                if "busy" not in str(error):
                    raise

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(call_often, range(4)))

    concurrent.futures.wait([pool.submit(divmod, 1, 0)])
    pool.run(rank)
    assert "submitted call, in which rank 0 raised ZeroDivisionError" in capsys.readouterr().err

    future = pool.submit(await_gate, "b")
    pool.restart()
    assert "closed or restarted" in str(future.exception())
    assert not any(map(psutil.pid_exists, pids))
    assert pool.run(lambda: "lock" in oarlock.namespace()) == [False, False]
    pool.close()
    pool.close()
    assert "closed" in repr(pool)
    for call in (lambda: pool.run(rank)), pool.restart:
        with pytest.raises(oarlock.Error, match="the pool is closed"):
            call()


def test_a_block_does_not_hide_the_failure_of_its_submitted_call(capsys):
    with oarlock.Pool(1) as pool:
        assert isinstance(pool.submit(int, "seen").exception(), oarlock.RankFailed)
        pool.submit(divmod, 1, 0)
    err = capsys.readouterr().err
    assert "submitted call, in which rank 0 raised ZeroDivisionError" in err
    assert "seen" not in err


@pytest.mark.heavy
def test_a_pool_that_cannot_start_says_why(inside):
    (inside.folder / "sitecustomize.py").write_text("import os; os._exit(3)")
    with pytest.raises(oarlock.RankFailed, match=r"rank \d exited with code 3"):
        oarlock.Pool(2, env={"PYTHONPATH": inside.folder})


@pytest.mark.heavy
def test_memory_and_descriptors_stay_flat():
    def fail(array):
        if rank() == 1:
            raise KeyError(len(array))
        oarlock.init().barrier()

    def work(calls, errors):
        for number in range(calls):
            pool.execute(f"x = {number}")
        for _ in range(errors):
            with pytest.raises(oarlock.RankFailed):
                pool.run(fail, np.zeros(1 << 20))
        pool.run(gc.collect)
        gc.collect()

    def measure():
        return np.array([(each.num_fds(), each.memory_info().rss) for each in processes])

    with oarlock.Pool(2) as pool:
        ranks = list(map(psutil.Process, pool.run(os.getpid)))
        processes = [psutil.Process(), ranks[0].parent(), *ranks]
        work(10, 3)
        before = measure()
        work(1000, 15)
        descriptors, memory = (measure() - before).max(axis=0)
        assert descriptors <= 4  # A thread may be about to close some.
        assert memory < 8 << 20
