"""Reads requests from the process to which the agent owes its life."""

import os
import signal

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.requests import Request, RequestRouter, Stop
from oarlock.rendezvous.protocol import FrameReader


def follow_requests(loop: Loop, descriptor: int, requests: RequestRouter) -> None:
    """Submit each request that comes on a pipe or a socket.

    The keeper, the caller of spawn() or a remote launcher holds the other end. When that end
    closes, its holder has been killed, and the job must not outlive it.
    """
    reader = FrameReader(Request)

    def read() -> None:
        try:
            data = os.read(descriptor, 1 << 16)
        except OSError:
            data = b""
        if not data:
            loop.unwatch(descriptor)
            requests.submit(Stop(signal.SIGKILL))
        for request in reader.feed(data):
            requests.submit(request)

    loop.watch(descriptor, read)
