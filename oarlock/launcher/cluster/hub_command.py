"""`oarlock rendezvous`, which runs a hub on a host that has no ranks."""

import gc
import os
import signal
import sys
from functools import partial

from oarlock import linux
from oarlock.env import addresses, values
from oarlock.env.cluster import DEFAULT_PORT
from oarlock.errors import SettingError
from oarlock.launcher.base.loop import Loop
from oarlock.rendezvous.hub.server import Hub
from oarlock.rendezvous.keys import find_token, keys_from


def serve(place: str) -> int:
    """Serve until a signal comes, and return the exit code. `place` is the text of --listen."""
    loop = Loop()
    linux.allow_descriptors(values.MAX_HOSTS + 256)
    endpoint = _endpoint_for(place)
    try:
        hub = Hub(f"tcp://{endpoint}", keys_from(find_token(os.environ)), loop.after, _say)
    except OSError as error:
        raise SettingError(
            f"cannot listen on {endpoint} ({error.strerror})",
            "give --listen an address of this host, and a free port",
        ) from None
    for descriptor in hub.descriptors:
        loop.watch(descriptor, hub.serve)
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        loop.on_signal(number, partial(signals.append, number))
    gc.freeze()  # A large job sets off full collections, which need not search the modules too.
    _say(f"listening on {hub.address.removeprefix('tcp://')}")
    hub.serve()
    loop.run_until(lambda: signals)
    hub.close()
    return 128 + signals[0]


def _endpoint_for(place: str) -> str:
    try:
        host = addresses.everywhere()
        port = None
        if place:
            host, port = values.endpoint(place)
        if place.endswith(":0"):  # The kernel then chooses a free port.
            port = 0
        elif not port:
            port = DEFAULT_PORT
        return values.join_endpoint(addresses.to_listen_on(host), port)
    except (ValueError, OSError) as error:
        raise SettingError(f"--listen {place!r}: {error}") from None


def _say(message: str) -> None:
    print(f"oarlock: {message}", file=sys.stderr, flush=True)
