"""Choose the ports that ranks are told about, and keep other programs off them.

A socket that is bound but not listening keeps its port from being handed out, while the
framework that the port is meant for can still bind it with SO_REUSEADDR, as they all do.
"""

import contextlib
import errno
import resource
import socket
from collections.abc import Iterator
from typing import NamedTuple

from oarlock import linux
from oarlock.env.spec import Spec
from oarlock.env.values import LOOPBACK

_OWN_FILES, _FILES_PER_RANK = 64, 10  # that a launcher keeps open


class Ports(NamedTuple):
    master: int
    paddle: int  # Paddle and PyTorch each host a store, and one script may use both
    jax: int
    endpoints: tuple[int, ...]  # host by host: one for each rank, then one for each server


@contextlib.contextmanager
def reserved(spec: Spec, *, check: bool = True) -> Iterator[Ports]:
    """Hold the job's ports. Without `check`, those that the user chose are taken on trust."""
    count = 0 if spec.is_remote_launcher else spec.host.size
    _allow_descriptors(count)
    wanted = [(0, "")] * (count + 3)
    if spec.start_port:
        wanted = [(spec.start_port + n, spec.sources["start_port"]) for n in range(count + 3)]
        if wanted[-1][0] > 65535:
            raise ValueError(f"{wanted[0][1]}: the job needs {count + 3} ports; start lower")
    listed_by = " and ".join(f"--{n}" for n in ("servers", "trainers") if n in spec.sources)
    for position, (_, port) in enumerate(spec.host.endpoints[:count]):
        wanted[position] = (port, listed_by) if port else wanted[position]
    if spec.master_port:
        if any(port == spec.master_port for port, _ in wanted[:-1]):
            raise ValueError(
                f"{spec.sources['master_port']} is among the ports from "
                f"{dict(wanted[:-1])[spec.master_port]}; change one"
            )
        wanted[-1] = (spec.master_port, spec.sources["master_port"])
    if check:
        for setting, address in ("address", spec.host.address), ("master_addr", spec.master_addr):
            if address != LOOPBACK:
                _check_local(address, spec.sources.get(setting, "--ips"))
        for address in {address for address, _ in spec.host.endpoints} - {spec.host.address}:
            _check_local(address, listed_by)

    with contextlib.ExitStack() as held:
        # These first, or a free port could turn out to be one of them.
        for port, source in dict(wanted).items():
            if port and check:
                _hold_chosen(held, port, source)
        *endpoints, jax, paddle, master = [port or _hold(held, 0) for port, _ in wanted]
        yield Ports(master, paddle, jax, tuple(endpoints))


def ranks_within(open_files: int) -> int:
    return (open_files - _OWN_FILES) // _FILES_PER_RANK


def _allow_descriptors(ranks: int) -> None:
    """The ports are the first of the descriptors that a launcher keeps open for each rank."""
    needed = _OWN_FILES + _FILES_PER_RANK * ranks
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < needed:
        raise RuntimeError(
            f"{ranks} ranks need {needed} open files and the limit is {hard}; "
            "raise it (ulimit -Hn), or start fewer ranks"
        )
    linux.allow_descriptors(needed)


def _hold_chosen(held: contextlib.ExitStack, port: int, source: str) -> None:
    try:
        # Two jobs could hold one port at once, so they settle it through a name.
        claim = held.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(linux.fileless_address(f"oarlock-port-{port}"))
        _hold(held, port)
    except OSError as error:
        state = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be had ({error.strerror})"
        )
        raise ValueError(
            f"{source}: port {port} {state}; choose another, or leave it out to get a free one"
        ) from None


def _hold(held: contextlib.ExitStack, port: int) -> int:
    """Bind on every address, as the frameworks' stores will."""
    try:
        holder = held.enter_context(socket.socket(socket.AF_INET6))
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        holder = held.enter_context(socket.socket(socket.AF_INET))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", port))
    return int(holder.getsockname()[1])


def _check_local(address: str, source: str) -> None:
    from oarlock.env.addresses import is_local, is_numeric

    # Resolving a name could stall, so that is left to the ranks.
    if is_numeric(address) and not is_local(address):
        raise ValueError(
            f"{source}: {address} is not an address of this host; leave it out, or for a job on "
            "several hosts pass --nnodes"
        )
