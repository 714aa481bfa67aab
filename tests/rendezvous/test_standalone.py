"""The store of ranks that were started by hand, with no agent, on one host and as if on several."""

import os
import signal
import socket
import sys

import pytest

from oarlock import linux
from oarlock.errors import Error
from oarlock.rendezvous import protocol
from oarlock.rendezvous.standalone import join, messages, server

# Rank 0 sets a key and leaves. Rank 1 must still get the key, and then learn of the exit.
OUTLIVE_RANK_0 = """
    import oarlock
    store = oarlock.Store()
    print(oarlock.init().all_gather_object(rank))
    store.barrier()
    if rank == 0:
        store.set("last", "words")
        os._exit(0)
    try:
        store.barrier()
    except oarlock.PeerLost as error:
        print(error, store.get("last"))
"""

# Ranks 1 and 2 first speak to each other when the store has gone, as it does with rank 0's host.
OUTLIVE_THE_STORE = """
    import numpy, oarlock
    group = oarlock.init()
    oarlock.Store().barrier()
    print("ready")
    await_gate("a")
    array = numpy.array([rank])
    if rank == 1:
        group.send(array, 2)
    elif rank == 2:
        group.recv(array, 1)
    print(array)
"""


# This stands in for mpi4py, and broadcasts through a named pipe.
FAKE_MPI4PY = """
    import pickle
    class World:
        size = 2
        def bcast(self, value):
            if rank == 0:
                with open("broadcast", "wb") as pipe:
                    pickle.dump(value, pipe)
                return value
            with open("broadcast", "rb") as pipe:
                return pickle.load(pipe)
    class MPI:
        COMM_WORLD = World()
"""


def one_host(sandbox):
    return {"TORCHELASTIC_RUN_ID": str(sandbox.folder)}


def several_hosts(sandbox):
    """Return variables under which each rank believes that it is alone on its host."""
    return {
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(sandbox.port() - 1),  # The store takes the port after this one.
        "OARLOCK_TOKEN": "a token",
    }


def several_hosts_under_mpirun(sandbox):
    """Return variables under which the ranks learn the port and the token over MPI."""
    sandbox.script(FAKE_MPI4PY, "mpi4py.py")
    os.mkfifo(sandbox.folder / "broadcast")
    return {
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MPI_LOCALRANKID": "0",
    }


def start(sandbox, script, rank, variables):
    env = {"RANK": str(rank), "WORLD_SIZE": "2", "PYTHONUNBUFFERED": "1"} | variables
    return sandbox.popen([sys.executable, script], env=env)


@pytest.mark.parametrize("layout", [one_host, several_hosts, several_hosts_under_mpirun])
@pytest.mark.heavy_after(1)
def test_the_store_outlives_rank_0_and_reports_its_exit(sandbox, layout):
    script = sandbox.script(OUTLIVE_RANK_0)
    variables = layout(sandbox)
    second = start(sandbox, script, 1, variables)
    first = start(sandbox, script, 0, variables)
    assert first.finish(0).out == "[0, 1]\n"
    assert second.finish(0).out.splitlines() == [
        "[0, 1]",
        "barrier('') cannot finish: rank 0 has exited b'words'",
    ]


@pytest.mark.heavy
def test_ranks_can_first_connect_after_the_store_has_gone(sandbox):
    script = sandbox.script(OUTLIVE_THE_STORE)
    variables = several_hosts(sandbox) | {"WORLD_SIZE": "3"}
    ranks = [
        start(sandbox, script, rank, variables | {"GROUP_RANK": str(rank)}) for rank in range(3)
    ]
    for rank in ranks:
        rank.expect("ready")
    (store,) = [each for each in sandbox.processes() if script not in each.cmdline()]
    store.kill()
    sandbox.open_gate("a")
    assert [rank.finish(0).out for rank in ranks] == ["ready\n[0]\n"] + ["ready\n[1]\n"] * 2


@pytest.mark.heavy
def test_a_forked_child_does_not_hide_its_parents_exit(sandbox):
    script = sandbox.script("""
        import oarlock
        store = oarlock.Store()
        store.barrier()
        if rank == 0:
            if os.fork() == 0:
                await_gate("a")
            os._exit(0)
        try:
            store.barrier()
        finally:
            open_gate("a")
    """)
    first, second = (start(sandbox, script, rank, one_host(sandbox)) for rank in (0, 1))
    assert "rank 0 has exited" in second.finish(1).err
    first.finish(0)


def test_a_second_process_with_the_same_rank_is_refused(sandbox):
    script = sandbox.script("import oarlock; oarlock.Store(); print('joined'); forever()")
    first = start(sandbox, script, 0, one_host(sandbox)).expect("joined")
    second = start(sandbox, script, 0, one_host(sandbox))
    assert "a process that has its rank already" in second.finish(1).err
    first.signal(signal.SIGKILL).finish()


@pytest.mark.heavy
def test_a_rank_with_another_token_is_refused(sandbox):
    script = sandbox.script("import oarlock; oarlock.Store(); print('joined'); forever()")
    variables = several_hosts(sandbox)
    first = start(sandbox, script, 0, variables)
    second = start(sandbox, script, 1, variables | {"OARLOCK_TOKEN": "another token"})
    assert "refuses this job's token" in second.finish(1).err
    first.expect("joined").signal(signal.SIGKILL).finish()


def test_a_port_that_is_taken_is_named(sandbox):
    script = sandbox.script("import oarlock; oarlock.Store()")
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        variables = several_hosts(sandbox) | {"MASTER_PORT": str(port - 1)}
        error = start(sandbox, script, 0, variables).finish(1).err
    assert f"cannot listen on tcp://127.0.0.1:{port}" in error


class TestUnixLifelines:
    """Both ends of a lifeline, in this process."""

    @pytest.fixture
    def listener(self):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(linux.fileless_address(f"oarlock-test-{os.urandom(8).hex()}"))
            listener.listen()
            yield listener

    @pytest.fixture
    def lifeline(self, listener):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as lifeline:
            lifeline.connect(listener.getsockname())
            yield lifeline

    @pytest.fixture
    def another_user(self, monkeypatch):
        """Make the other end of every Unix socket seem to belong to another user."""
        monkeypatch.setattr(linux, "peer_of", lambda connection: (1, os.geteuid() + 1))

    def accept(self, listener):
        return server.UnixLifelines(listener, 2, messages.Admitted("address", "secret"))

    def test_a_rank_is_admitted_and_its_exit_is_found(self, listener, lifeline):
        lifelines = self.accept(listener)
        lifeline.send(protocol.encode(messages.Admit(1, 2)))
        assert lifelines.find_exits() == []
        assert protocol.decode(lifeline.recv(4096), messages.Admitted).job_id == "secret"
        lifeline.shutdown(socket.SHUT_RDWR)
        assert lifelines.find_exits() == [1]
        assert lifelines.are_all_closed()

    def test_a_rank_of_another_job_does_not_learn_the_secret(self, listener, lifeline):
        lifelines = self.accept(listener)
        lifeline.send(protocol.encode(messages.Admit(1, 3)))
        lifelines.find_exits()
        answer = lifeline.recv(4096)
        assert b"met another job" in answer
        assert b"secret" not in answer

    def test_a_malformed_message_only_closes_its_lifeline(self, listener, lifeline):
        lifelines = self.accept(listener)
        lifeline.send(protocol.encode(messages.Admit("one", 2)))
        assert lifelines.find_exits() == []
        assert lifeline.recv(4096) == b""

    def test_the_server_drops_another_users_process(self, listener, lifeline, another_user):
        assert self.accept(listener).are_all_closed()
        assert lifeline.recv(4096) == b""

    def test_a_rank_tells_another_users_server_nothing(self, lifeline, another_user):
        with pytest.raises(Error, match="another user holds this job's address"):
            join._ask_for_admission(lifeline, 0, 2)
