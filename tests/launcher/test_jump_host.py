"""Jobs whose hosts are behind a real sshd that refuses logins while it is busy."""

import sys

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]


def test_dropped_logins_are_tried_again(sandbox, hosts):
    """The jump host allows one login at a time, and the test holds that place at first."""
    hosts.start_ssh()
    sshd = "$(command -v sshd) -D -e -f sshd_config -p 2222 -o MaxStartups=1"
    hosts.daemon("node1", sshd)
    source = """
        import socket, time
        def connect():
            connection = socket.socket()
            if not connection.connect_ex(("node1", 2222)) and b"SSH" in connection.recv(100):
                return connection
        while not (connection := connect()):
            time.sleep(0.1)
        print("held", flush=True)
        await_gate("a")
    """
    holder = hosts.popen("login", sys.executable, sandbox.script(source)).expect("held")
    flags = "--hosts=node2,node3", "--ssh=ssh -J node1:2222", "--master=login"
    job = hosts.launch("login", *flags, "printenv", "WORLD_SIZE").expect("dropped a login")
    sandbox.open_gate("a")
    holder.finish(0)
    assert job.finish(0).lines(0) == job.lines(1) == ["2"]

    # No number of tries would help here, though the jump host hangs up as well.
    job = hosts.launch("login", "--hosts=node9", *flags[1:], "true").finish(126)
    assert "cannot start on node9" in job.err
