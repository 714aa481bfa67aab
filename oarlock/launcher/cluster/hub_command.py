"""`oarlock rendezvous`: a hub on a host that runs no ranks."""

import os
import signal
import sys
from functools import partial

from oarlock import linux
from oarlock.env import addresses, values
from oarlock.env.cluster import DEFAULT_PORT
from oarlock.launcher.base.loop import Loop
from oarlock.rendezvous.hub.server import Hub
from oarlock.rendezvous.keys import find_token, keys_from


def serve(place: str) -> int:
    """Until a signal. Raises ValueError if it cannot listen."""
    loop, stops = Loop(), list[int]()
    linux.allow_descriptors(values.MAX_HOSTS + 256)
    try:
        host, port = values.endpoint(place) if place else (addresses.everywhere(), None)
        port = port or (0 if place.endswith(":0") else DEFAULT_PORT)
        address = f"tcp://{values.join_endpoint(addresses.to_listen_on(host), port)}"
    except (ValueError, OSError) as error:
        raise ValueError(f"--listen {place!r}: {error}") from None
    try:
        hub = Hub(address, keys_from(find_token(os.environ)), loop.after, _say)
    except OSError as error:
        raise ValueError(
            f"cannot listen on {address[6:]} ({error.strerror}); "
            "give --listen an address of this host, and a free port"
        ) from None
    for descriptor in hub.descriptors:
        loop.watch(descriptor, hub.serve)
    for number in signal.SIGINT, signal.SIGTERM:
        loop.on_signal(number, partial(stops.append, number))
    _say(f"listening on {hub.address.removeprefix('tcp://')}")
    hub.serve()
    loop.run_until(lambda: stops)
    hub.close()
    return 128 + stops[0]


def _say(message: str) -> None:
    print(f"oarlock: {message}", file=sys.stderr, flush=True)
