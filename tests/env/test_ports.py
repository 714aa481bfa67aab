"""Checks that a job's ports are free, are held until ranks use them, and are not exposed."""

import socket

import psutil
import pytest

HOSTS_A_STORE = """
    import socket
    if rank == 0:
        server = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()  # Closing first leaves the port in TIME_WAIT.
    print("ready", os.environ["MASTER_PORT"])
    await_gate("a")
"""


@pytest.mark.heavy
def test_jobs_started_together_do_not_collide(sandbox):
    sandbox.script(HOSTS_A_STORE)
    jobs = [sandbox.launch("-n", "2", "job.py") for _ in range(4)]
    ports = {job.expect("ready", 2).lines(0)[0] for job in jobs}
    sandbox.open_gate("a")
    assert [job.finish().code for job in jobs] == [0] * 4
    assert len(ports) == 4


def test_a_busy_port_is_refused_by_name(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        job = sandbox.run("print('started')", "--master-port", port, code=2)
    assert f"--master-port {port}: port {port} is in use" in job.err
    assert not job.out


def test_two_jobs_cannot_hold_one_port(sandbox):
    port = sandbox.port()
    first = sandbox.start("print('ready'); await_gate('a')", "--master-port", port)
    first.expect("ready", 2)
    assert "is in use" in sandbox.oarlock("launch", "--master-port", port, "true", code=2).err
    sandbox.open_gate("a")
    first.finish(0)


def test_a_chosen_port_can_be_used_again_at_once(sandbox):
    port = sandbox.port()
    sandbox.open_gate("a")
    for _ in range(2):
        assert sandbox.run(HOSTS_A_STORE, "--master-port", port).lines(1) == [f"ready {port}"]


def test_advertised_ports_are_held_until_they_are_used(sandbox):
    source = """
        names = "MASTER_PORT PADDLE_MASTER JAX_COORDINATOR_ADDRESS PADDLE_CURRENT_ENDPOINT"
        print(*(os.environ[name].split(":")[-1] for name in names.split()), "ready")
        await_gate("a")
    """
    job = sandbox.start(source).expect("ready", 2)
    ports = {int(word) for word in job.out.split() if word.isdigit()}
    assert len(ports) == 5
    for port in ports:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
    sandbox.open_gate("a")
    job.finish(0)


def test_start_port_numbers_the_endpoints(sandbox):
    rank = sandbox.planned("-n", "2", "--start_port", "6070")[0]
    assert rank["PADDLE_TRAINER_ENDPOINTS"] == "127.0.0.1:6070,127.0.0.1:6071"


def test_a_job_listens_on_no_network_port(sandbox):
    job = sandbox.start("import oarlock; oarlock.init(); print('ready'); await_gate('a')")
    job.expect("ready", 2)
    connections = [c for process in sandbox.processes() for c in process.net_connections("inet")]
    assert [c for c in connections if c.status == psutil.CONN_LISTEN] == []
    (folder,) = sandbox.sockets.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    sandbox.open_gate("a")
    job.finish(0)
