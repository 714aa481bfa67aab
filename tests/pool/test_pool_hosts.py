"""A pool on several hosts, each of which is a set of Linux namespaces. That needs root."""

import gc
import os
import signal
import socket
import sys

import psutil
import pytest
from harness import PATIENCE, wait_until

import oarlock
from oarlock.pool import parcels, server

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]


@pytest.fixture
def hosts(hosts):
    hosts.start_ssh()
    return hosts


def test_calls_errors_and_replacements_over_ssh(sandbox, hosts):
    source = """
        import numpy as np, oarlock, psutil
        def fails(source, kind=oarlock.RankFailed):
            try:
                pool.execute(source)
            except kind as error:
                print(error, flush=True)
        def check():
            pool.execute("import oarlock, os; group = oarlock.init(); me = group.rank")
            assert pool.run(lambda: group.all_reduce(np.ones(1))[0]) == [3, 3, 3]
        def sent():
            return psutil.net_io_counters(pernic=True)["br0"].bytes_sent
        pool = oarlock.Pool(hosts=["node1", "node2:2"])
        assert pool.run(lambda: os.uname().nodename) == ["node1", "node2", "node2"]
        check()
        before = sent()
        sums = pool.run(lambda x: np.add(x, me, out=x).sum(), np.zeros(10**7, np.uint8))
        assert sums == [0, 10**7, 2 * 10**7]
        assert 2 * 10**7 < sent() - before < 2.5 * 10**7
        fails("1 / (me - 2); group.barrier()")
        check()
        fails("me == 2 and os._exit(3); group.barrier()")
        assert pool.run(lambda: "me" in oarlock.namespace()) == [True, True, False]
        check()
        pool.on(1).run(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGINT])
        stuck = "print('stuck', flush=True); import time; me == 1 and time.sleep(999)"
        fails(stuck, KeyboardInterrupt)
        assert pool.run(lambda: "me" in oarlock.namespace()) == [True, False, True]
        check()
        # This ends the agent of node2, which is then started again.
        fails("me == 1 and os.kill(os.getppid(), 9); import time; time.sleep(999)")
        assert pool.run(lambda: "me" in oarlock.namespace()) == [True, False, False]
        check()
    """
    job = hosts.popen("login", sys.executable, sandbox.script(source))
    job.expect("stuck", 3).signal(signal.SIGINT)
    job.expect("interrupt again").signal(signal.SIGINT).finish(0)
    assert "rank 2 raised ZeroDivisionError" in job.out
    assert "rank 2 exited with code 3" in job.out
    assert "ranks 1, 2, whose variables are lost" in job.out


def test_a_peer_without_the_token_is_not_let_in(inside):
    with oarlock.Pool(hosts=["localhost"], master="127.0.0.1") as pool:
        (address,) = [
            each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"
        ]
        assert address.ip == "127.0.0.1"
        with socket.create_connection(address, PATIENCE) as stranger:
            assert stranger.recv(16)
            stranger.sendall(bytes(68))
            assert stranger.recv(1) == b""
        assert pool.run(lambda: 1) == [1]


def test_a_rank_that_dies_with_its_hosts_arguments_is_blamed_and_not_their_reader(inside):
    """A dying process closes its files one by one, so the caller may hear of the death last."""

    def read_too_late():
        read_file = parcels.read_file

        def await_closing(path, sizes):
            parcels.read_file = read_file
            wait_until(lambda: not os.path.exists(path), "the file to close")
            return read_file(path, sizes)

        parcels.read_file = await_closing

    def die_slowly(padding):
        (own_server,) = [each for each in gc.get_objects() if type(each) is server._Server]
        try:
            own_server._kept.close()
            signal.pause()  # The caller interrupts this once it has the other rank's error.
        finally:
            os._exit(3)

    with oarlock.Pool(hosts=["localhost:2"], master="127.0.0.1") as pool:
        pool.on(0).run(read_too_late)
        with pytest.raises(oarlock.RankFailed, match="rank 1 exited with code 3") as caught:
            pool.run(die_slowly, bytes(2 * parcels.LARGE))
        assert caught.value.rank == 1
        assert pool.run(len, bytes(2 * parcels.LARGE)) == [2 * parcels.LARGE] * 2
