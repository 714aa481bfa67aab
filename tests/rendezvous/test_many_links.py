"""One process can hold as many connections as a host may have parameter servers."""

import resource

import pytest


@pytest.mark.heavy
def test_a_trainer_reaches_1024_servers(sandbox):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 8 * 1024:
        pytest.skip("the hard limit on open files is too low")
    source = """
        import os, zmq
        from oarlock import linux
        from oarlock.rendezvous.links import Link
        linux.allow_descriptors(8 * 1024)
        address = f"ipc://@oarlock-test-{os.getpid()}"
        server = zmq.Context().socket(zmq.ROUTER)
        server.backlog = 1024
        server.bind(address)
        links = [Link(address, None, 100) for _ in range(1024)]
        for link in links:
            link.socket.send(b"hello")
        print(len({server.recv_multipart()[0] for _ in links}), flush=True)
        os._exit(0)
    """
    assert sandbox.python(source).finish(0).out == "1024\n"
