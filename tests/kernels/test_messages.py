"""The transports, and what is built on them: tags, contexts, objects and any source."""

from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent.parent / "ranks" / "messages.py"

pytestmark = pytest.mark.timeout(180)


@pytest.mark.heavy_after(1)
def test_messages_match_by_context_and_tag(sandbox, backend):
    job = sandbox.oarlock("launch", "-n", 3, PROGRAM, backend)
    assert job.out.count(f"all matched on {backend}") == 3
    assert not job.err


@pytest.mark.heavy
def test_messages_match_between_hosts(sandbox):
    job = sandbox.oarlock("launch", "-n", 3, "--env", "HOSTS=0,0,1", PROGRAM, "auto")
    assert job.out.count("all matched on shm+tcp") == 3


@pytest.mark.heavy
@pytest.mark.slow_after(1)  # No MPI carries their bytes.
def test_messages_match_on_mpi(mpiexec):
    assert mpiexec(2, PROGRAM, "mpi").out.count("all matched on mpi") == 2


@pytest.mark.peers
def test_messages_match_on_gpus(gpus):
    job = gpus.oarlock("launch", "-n", 3, PROGRAM, "nccl")
    assert job.out.count("all matched on nccl") == 3
    assert not job.err


@pytest.mark.heavy_after(1)
def test_a_send_fails_once_its_receiver_has_given_up_inside_a_message(sandbox, backend):
    source = """
        import numpy as np, oarlock
        from oarlock.kernels.backends.transport import StreamTransport
        from unittest import mock
        group = oarlock.init(os.environ["BACKEND"])
        try:
            if rank == 0:
                group.send(np.ones(1), 1)
                open_gate("a"); await_gate("b")
                group.send(np.ones(1), 1)
            else:
                await_gate("a")
                try:
                    with mock.patch.object(StreamTransport, "move", side_effect=KeyboardInterrupt):
                        group.recv(None, 0)
                except KeyboardInterrupt:
                    open_gate("b")
                group.recv(np.ones(1), 0)
        except oarlock.Error as error:
            print(type(error).__name__, str(error).rpartition(": ")[2])
        group.barrier()
    """
    job = sandbox.run(source)
    assert job.lines(0) == ["PeerLost rank 1 gave up in the middle of a message"]
    assert job.lines(1) == ["Error an earlier recv with rank 0 stopped in the middle of an array"]


@pytest.mark.heavy_after(1)
def test_a_send_to_a_rank_that_has_exited_fails(sandbox, backend):
    source = """
        import numpy as np, oarlock
        group = oarlock.init(os.environ["BACKEND"])
        if rank:
            group.recv(np.ones(1), 0)
            os._exit(0)
        group.send(np.ones(1), 1)
        for call in group.barrier, lambda: group.send(np.ones(1), 1):
            try:
                call()
            except oarlock.PeerLost as error:
                print(str(error).partition("finish: ")[2])
    """
    assert sandbox.run(source).lines(0) == ["rank 1 exited with code 0"] * 2


@pytest.mark.heavy_after(1)
def test_a_recv_from_any_rank_says_why_nothing_can_come(sandbox, backend):
    source = """
        import numpy as np, oarlock
        group = oarlock.init(os.environ["BACKEND"])
        if rank == 1: sys.exit()
        if rank == 2:
            await_gate("a")
            group.send(np.array(2), 0)
            os._exit(0)
        def attempt(call):
            try:
                print(call())
            except oarlock.Error as error:
                print(type(error).__name__, str(error).split()[0], str(error).rpartition(": ")[2])
        attempt(group.probe(1, wait=False).wait)
        attempt(oarlock.init(timeout=0.1).recv)
        oarlock.init(timeout=100)
        open_gate("a")
        attempt(group.recv)
        attempt(group.probe)
    """
    assert sandbox.run(source, n=3).lines(0) == [
        "PeerLost probe(src=1) rank 1 exited with code 0",
        "CollectiveTimeout recv(src=None) no such message came from rank 2",
        "2",
        "PeerLost probe(src=None) rank 2)",
    ]


@pytest.mark.heavy
def test_a_recv_that_is_interrupted_at_any_line_holds_up_no_later_one(sandbox, backend):
    source = """
        import itertools, numpy as np, oarlock
        group, x = oarlock.init(os.environ["BACKEND"]), np.zeros(1)
        if rank == 1:
            group.send(x, 0)
            await_gate("a")
            group.send(x + 7, 0)
            sys.exit()
        group.recv(x, 1)
        for lines_before in range(100):
            lines = itertools.count()
            def interrupt(frame, event, argument):
                if frame.f_code.co_name == "tick": raise KeyboardInterrupt  # It is waiting by now.
                is_matching = frame.f_code.co_filename.endswith(("p2p.py", "inbox.py"))
                if is_matching and event == "line" and next(lines) == lines_before:
                    raise KeyboardInterrupt
                return interrupt
            try:
                sys.settrace(interrupt)
                group.recv(x, 1)
            except KeyboardInterrupt:
                pass
        open_gate("a")
        print(group.recv(x, 1))
    """
    assert sandbox.run(source).lines(0) == ["[7.]"]


@pytest.mark.heavy
def test_a_recv_that_waits_behind_others_begins_its_timeout_anew_with_each_message(sandbox):
    source = """
        import numpy as np, oarlock
        from oarlock.kernels.peers.monitor import CallMonitor
        group = oarlock.init()
        if rank == 1:
            for tag, gate in enumerate("abc"):
                await_gate(gate)
                group.send(np.full(1, tag), 0, tag)
            sys.exit()
        waits, tick = set(), CallMonitor.tick
        def tick_and_tell(monitor, *arguments, **keywords):
            tick(monitor, *arguments, **keywords)
            if "tag=2" in monitor.title:
                waits.add(monitor._wait)
                open_gate("abc"[min(len(waits), 3) - 1])
        CallMonitor.tick = tick_and_tell
        tasks = [group.recv(np.zeros(1, int), 1, tag, wait=False) for tag in range(3)]
        print([int(task.wait()[0]) for task in tasks], len(waits) >= 3)
    """
    assert sandbox.run(source).lines(0) == ["[0, 1, 2] True"]


@pytest.mark.heavy
@pytest.mark.parametrize("error", ["PeerLost", "CollectiveTimeout"])
def test_a_crowd_of_recvs_gets_its_messages_and_the_rest_all_fail(sandbox, error):
    source = f"""
        import numpy as np, oarlock
        group = oarlock.init()
        if rank == 1:
            group.barrier()
            for tag in reversed(range(50)):
                group.send(np.full(1, tag), 0, tag)
            if "{error}" == "CollectiveTimeout":
                await_gate("a")
            sys.exit()
        tasks = [group.recv(None, 1, tag, wait=False) for tag in range(50)]
        group.barrier()
        assert [task.wait()[0] for task in tasks] == list(range(50))
        if "{error}" == "CollectiveTimeout":
            oarlock.init(timeout=1)
        tasks = [group.recv(None, 1, tag, wait=False) for tag in range(50)]
        print(*{{type(task.exception()).__name__ for task in tasks}})
        open_gate("a")
    """
    assert sandbox.run(source).lines(0) == [error]
