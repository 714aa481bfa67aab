"""Lets the agent serve PyTorch's TCPStore. The other side is in `launcher/agent/torch_store/`.

This is loaded when a rank imports torch.distributed. From then on, each TCPStore first asks the
agent where to connect. If the agent serves that port, a master does not start a server, and
connects as a client. No other rank needs to know of that, so a process that has no bootstrap can
take either part in the usual way.
"""

import contextlib
import functools
import operator
import socket
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection

# These are the first parameters of TCPStore, in order.
_PARAMETERS = (
    "host_name",
    "port",
    "world_size",
    "is_master",
    "timeout",
    "wait_for_workers",
    "multi_tenant",
    "master_listen_fd",
    "use_libuv",
)
# A TCPStore with any other public name may send requests that the agent does not know.
_KNOWN_NAMES = """
    add append barrier check clone collect_client_counters compare_set delete_key get
    has_extended_api host libuvBackend list_keys multi_get multi_set num_keys port queue_len
    queue_pop queue_push set set_timeout timeout wait
"""


def install(agent: "AgentConnection", c10d: "Any") -> None:
    """Replace the constructor of the TCPStore in `c10d`, which is PyTorch's extension module."""
    construct = c10d.TCPStore.__init__
    is_known = _speaks_known_protocol(c10d.TCPStore)

    @functools.wraps(construct)
    def construct_with_agent(store: "Any", *args: "Any", **keywords: "Any") -> None:
        question = None
        try:
            options = _named(args, keywords)
            is_for_group = _is_called_by("init_process_group")
            (host, port, is_served), question = _ask_agent(agent, options, is_for_group, is_known)
        except Exception:  # PyTorch says what is wrong with the arguments, if anything is.
            pass
        if question is None:
            construct(store, *args, **keywords)
            return
        with contextlib.closing(question):
            options.update(host_name=host, port=int(port))
            if is_served != "True":
                construct(store, **options)
                return
            _tell_agent_of_binds(agent, int(port))
            construct(store, **{**options, "is_master": False})
            if options.get("is_master"):
                _wait_for_clients(store, options)
            elif is_for_group and store.check(["oarlock/served"]):
                store.wait(["oarlock/group"])

    c10d.TCPStore.__init__ = construct_with_agent


def _speaks_known_protocol(store_class: type) -> bool:
    version = tuple(int(part) for part in sys.modules["torch.version"].__version__.split(".")[:2])
    names = {name for name in dir(store_class) if not name.startswith("_")}
    return (2, 3) <= version < (3, 0) and names <= set(_KNOWN_NAMES.split())


def _named(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "dict[str, Any]":
    """Return all arguments by name. Raises an exception if one is surplus, or is given twice."""
    return dict(**{_PARAMETERS[index]: value for index, value in enumerate(args)}, **keywords)


def _is_called_by(name: str) -> bool:
    """Say whether this function of PyTorch's is among the callers."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_name == name and frame.f_globals["__name__"].startswith("torch."):
            return True
    return False


def _ask_agent(
    agent: "AgentConnection", options: "dict[str, Any]", is_for_group: bool, is_known: bool
) -> "tuple[list[str], Any]":
    """Send a MakesStore, which `launcher/ranks/reports.py` describes together with its answer."""
    if options.get("master_listen_fd") is not None:
        raise ValueError("the script has a socket for the server already")
    host, port = options["host_name"], operator.index(options["port"])
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = " ".join(str(entry[4][0]) for entry in found)
    is_master = bool(options.get("is_master"))
    is_multi_tenant = bool(options.get("multi_tenant"))
    flags = is_master, is_multi_tenant, is_for_group, is_known
    return agent.ask("store", host, addresses, port, _awaited(options), *flags)


def _awaited(options: "dict[str, Any]") -> int:
    """Return how many clients a master waits for, itself included."""
    if not options.get("wait_for_workers", True):
        return 0
    return max(0, int(options.get("world_size") or 0))


def _wait_for_clients(store: "Any", options: "dict[str, Any]") -> None:
    """Wait as a master does. The agent also learns from this which connection is the master's."""
    try:
        store.wait(["oarlock/clients"])
    except RuntimeError as error:
        if "timeout" not in str(error).lower():
            raise
        seconds = store.timeout.total_seconds()
        raise type(error)(
            f"Timed out after {seconds:g} seconds waiting for clients: "
            f"fewer than {_awaited(options)} have connected to port {options['port']}"
        ) from None


@functools.lru_cache(None)  # Once is enough.
def _tell_agent_of_binds(agent: "AgentConnection", port: int) -> None:
    """Have the agent let go of the port before the script binds it.

    The agent would let go by itself once the master has closed, but the script may be quicker.
    """
    bind = socket.socket.bind

    def bind_after_agent(self: socket.socket, address: "Any") -> None:
        if isinstance(address, tuple) and address[1:2] == (port,):
            with contextlib.suppress(OSError):
                _, question = agent.ask("bind")
                question.close()
        bind(self, address)

    socket.socket.bind = bind_after_agent  # type: ignore[assignment,method-assign]
