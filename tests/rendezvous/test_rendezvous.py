"""The public Store, in real jobs."""

import sys

import pytest


def test_keys_counters_and_barriers(sandbox):
    source = """
        import oarlock
        store = oarlock.Store()
        if rank == 2:
            store.get("others are waiting")
            store.set("key", b"\\x00value")
        else:
            store.set("others are waiting", "yes")
        assert store.get("key") == b"\\x00value"
        tickets = []
        for round in range(1, 51):
            tickets.append(store.add("count"))
            store.barrier()
            assert int(store.get("count")) == 3 * round
            store.barrier()
        print(*tickets)
    """
    job = sandbox.run(source, n=3)
    assert sorted(int(word) for word in job.out.split() if word.isdigit()) == list(range(1, 151))


def test_a_timeout_says_who_is_missing(sandbox):
    source = """
        import oarlock
        if rank == 0:
            store = oarlock.Store(timeout=0.2)
            for wait in store.barrier, store.get:
                try:
                    wait("x")
                except oarlock.CollectiveTimeout as error:
                    print(error)
            open_gate("a")
        await_gate("a")
        oarlock.Store().barrier("x")  # the abandoned wait does not count
    """
    barrier, get = sandbox.run(source, n=4).lines(0)
    assert barrier.startswith("barrier('x') timed out")
    assert barrier.endswith("ranks 1-3 did not arrive")
    assert get.endswith("no rank has set it, and ranks 1-3 never joined")


@pytest.mark.parametrize(
    "call", ["oarlock.Store().barrier()", "oarlock.Store().get('k')", "oarlock.init()"]
)
@pytest.mark.heavy_after(1)
def test_waiting_for_a_rank_that_has_exited_fails_at_once(sandbox, call):
    job = sandbox.run(f"import oarlock\nif rank == 0: {call}", code=1)
    assert "rank 1 exited with code 0 while others still needed it" in job.report


def test_threads_and_forked_children_can_use_the_store_and_a_cycle_can_free_it(sandbox):
    source = """
        import gc, oarlock, threading
        store = oarlock.Store()
        waiter = threading.Thread(target=lambda: print(store.get("late")))
        waiter.start()
        if not (child := os.fork()):
            store.set("from child", "hello")
            sys.exit()
        store.set("late", store.get("from child"))
        waiter.join()
        assert os.waitpid(child, 0)[1] == 0
        cycle = [oarlock.Store()]
        cycle.append(cycle)
        del cycle
        gc.collect()
    """
    assert sandbox.run(source, n=1).lines(0) == ["b'hello'"]


def test_bad_requests_are_refused_and_the_server_carries_on(sandbox):
    source = """
        import msgpack, oarlock, zmq
        store = oarlock.Store()
        store.set("text", "words")
        for call in (
            lambda: store.add("text"),
            lambda: store.add("n", 0.5),
            lambda: store.set("k" * 2000, b""),
            lambda: store.set("k", bytes(17 << 20)),
            lambda: store.set("k", 3),
            lambda: store.get("k", timeout=-1),
        ):
            try:
                call()
            except (TypeError, ValueError) as error:
                print(error)
        raw = zmq.Context().socket(zmq.DEALER)
        raw.connect(os.environ["OARLOCK_RENDEZVOUS"])
        get, join = ["Request", 1, ["Get", "k"]], ["Request", 1, ["Join", "other", 0, 1, False]]
        for message in [99, get], [3, get], [3, join], [3, 1], "x":
            raw.send(msgpack.packb(message))
            print(msgpack.unpackb(raw.recv())[1][2][1])
        store.set("big", bytes(16 << 20))
        print(len(store.get("big")))
    """
    expected = [
        "not a counter", "64-bit integer", "at most 1024", "limit is 16 MiB", "not int", "positive",
        "version 99", "join the job first", "belongs to another job", "not in oarlock's", "not in oarlock's", "16777216",
    ]  # fmt: skip
    lines = sandbox.run(source, n=1).lines(0)
    assert [part for part, line in zip(expected, lines, strict=True) if part not in line] == []


def test_ranks_meet_again_in_a_new_generation(sandbox):
    source = """
        import oarlock
        from oarlock.rendezvous import api
        from oarlock.rendezvous.store.client import values_by_rank
        client = api.connect()
        client.meet("first", rank)
        try:
            if rank == 0:
                client.meet("step", "abandoned")
        except oarlock.PeerLost as error:
            print(error)
        client.end_generation("was interrupted")
        print(client.generation, sorted(values_by_rank(client.meet("step", "new"), str).items()))
    """
    assert sandbox.run(source).lines(0) == [
        "step cannot finish: rank 1 was interrupted",
        "1 [(0, 'new'), (1, 'new')]",
    ]


def test_without_a_launcher_the_error_says_how_to_start_one(sandbox):
    sandbox.script("import oarlock; oarlock.init()")
    job = sandbox.popen([sys.executable, "job.py"], env={"RANK": "0", "WORLD_SIZE": "2"}).finish(1)
    assert "oarlock launch -n 2" in job.err


def test_a_store_works_outside_a_job(sandbox):
    source = "import oarlock; s = oarlock.Store(); s.set('a', 'b'); s.barrier(); print(s.get('a'))"
    assert sandbox.popen([sys.executable, sandbox.script(source)]).finish(0).out == "b'b'\n"
