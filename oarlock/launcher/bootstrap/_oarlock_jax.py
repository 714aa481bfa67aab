"""Lets a script choose the port of JAX's coordinator.

oarlock sets JAX_COORDINATOR_BIND_ADDRESS, as JAX would otherwise listen on every interface. But JAX
obeys that variable even if the script names another port, at which the ranks would wait in vain.
"""

import functools
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"


def install(state_class: "Any") -> None:
    """Wrap the method that does the work of `jax.distributed.initialize`."""
    initialize = state_class.initialize

    @functools.wraps(initialize)
    def initialize_at_address(
        state: "Any", coordinator_address: "Any" = None, *args: "Any", **keywords: "Any"
    ) -> "Any":
        address = coordinator_address or os.environ.get("JAX_COORDINATOR_ADDRESS")
        if isinstance(address, str):
            _follow(address)
        return initialize(state, coordinator_address, *args, **keywords)

    state_class.initialize = initialize_at_address


def _follow(address: str) -> None:
    """Make the coordinator listen where the ranks will look for it."""
    host, _, port = address.rpartition(":")
    bound_host, _, bound_port = os.environ.get(_BIND_ADDRESS, "").rpartition(":")
    is_from_oarlock = bound_host.strip("[]") == os.environ.get("MASTER_ADDR")
    if not is_from_oarlock or port == bound_port:
        return
    if host in (bound_host, "localhost", "127.0.0.1", "[::1]"):
        os.environ[_BIND_ADDRESS] = address
    else:  # A name may mean different addresses on different hosts, so JAX's default is needed.
        del os.environ[_BIND_ADDRESS]
