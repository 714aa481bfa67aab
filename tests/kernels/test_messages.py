"""The transports, and what is built on them: tags, contexts, objects and the uneven all-to-all."""

from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent.parent / "ranks" / "messages.py"

pytestmark = pytest.mark.timeout(180)


def test_messages_match_by_context_and_tag(sandbox, backend):
    job = sandbox.oarlock("launch", "-n", 3, PROGRAM, backend)
    assert job.out.count(f"all matched on {backend}") == 3
    assert not job.err


def test_messages_match_between_hosts(sandbox):
    job = sandbox.oarlock("launch", "-n", 3, "--env", "HOSTS=0,0,1", PROGRAM, "auto")
    assert job.out.count("all matched on shm+tcp") == 3


@pytest.mark.peers
def test_messages_match_on_gpus(gpus):
    job = gpus.oarlock("launch", "-n", 3, PROGRAM, "nccl")
    assert job.out.count("all matched on nccl") == 3
    assert not job.err


def test_shm_makes_a_ring_for_a_pairs_first_message_and_keeps_no_socket(sandbox):
    source = """
        import numpy as np, oarlock, psutil
        group = oarlock.init("shm")
        def count():
            group.barrier()
            return np.array([open("/proc/self/maps").read().count("memfd:oarlock"), psutil.Process().num_fds()])
        before = count()
        group.barrier()
        for length in 1, 10**6:
            if rank == 0: group.send(np.ones(length), 1)
            if rank == 1: group.recv(np.ones(length), 0)
        print(before[0], count() - before)
    """
    job = sandbox.run(source, n=3)
    assert [job.lines(rank) for rank in range(3)] == [["1 [1 0]"], ["1 [1 0]"], ["1 [0 0]"]]


def test_a_send_fails_once_its_receiver_has_given_up_inside_a_message(sandbox, backend):
    source = """
        import numpy as np, oarlock
        from oarlock.kernels.p2p import Envelope
        from oarlock.kernels.calls import Call
        group = oarlock.init(os.environ["BACKEND"])
        def interrupt(length): raise KeyboardInterrupt
        try:
            if rank == 0:
                group.send(np.ones(1), 1)
                open_gate("a"); await_gate("b")
                group.send(np.ones(1), 1)
            else:
                await_gate("a")
                call = Call("recv", ("", 0), np.dtype(float), (1,))
                try:
                    group._state.messages.take(call, Envelope(0, 0), interrupt)  # after the header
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
