"""Chooses the ports that ranks are told about, and keeps other programs off them.

A socket that is bound but not listening keeps the kernel from handing out its port. The framework
that the port is meant for can still bind it with SO_REUSEADDR, as they all do.
"""

import contextlib
import errno
import resource
import socket
from collections.abc import Iterator
from typing import NamedTuple

from oarlock import linux
from oarlock.env.source import Source
from oarlock.env.spec import Spec
from oarlock.env.values import LOOPBACK
from oarlock.errors import MachineError, SettingError

# An agent keeps this many files open for itself, and this many for each rank.
_OWN_FILES = 64
_FILES_PER_RANK = 10
_STORE_PORTS = 3  # one each for JAX, Paddle and PyTorch


class Ports(NamedTuple):
    """The ports of a job. Each framework's store has its own, as one script may use several."""

    master: int  # PyTorch's MASTER_PORT
    paddle: int
    jax: int
    endpoints: tuple[int, ...]  # host by host: one for each rank, then one for each server
    gloo: int = 0  # where real Paddle's first server lets the trainers meet; 0 without servers
    lacks_other_hosts: bool = False  # In a huge job, the ports of other hosts' ranks are 0.


class _ChosenPort(NamedTuple):
    """A port that the user chose, as opposed to any free port."""

    number: int
    source: Source
    is_optional: bool = False  # If it is busy, a free port takes its place.


@contextlib.contextmanager
def reserved(spec: Spec, *, check: bool = True) -> Iterator[Ports]:
    """Hold this host's ports. Without `check`, the user's ports and addresses are trusted."""
    processes = spec.host.size
    if spec.is_remote_launcher:
        processes = 0
    _allow_descriptors(processes)
    wanted = _wanted_ports(spec, processes)
    if spec.host.roles.servers:
        wanted.append(_gloo_port(spec, after=len(wanted)))
    with contextlib.ExitStack() as held:
        if check:
            _check_addresses(spec)
            # The chosen ports come first, or a free port could turn out to be one of them.
            sources = {port.number: port.source for port in wanted if port and not port.is_optional}
            for number, source in sources.items():
                _hold_chosen(held, number, source)
            wanted = [_if_free(held, port) for port in wanted]
        numbers = []
        for port in wanted:
            if port:
                numbers.append(port.number)
            else:
                numbers.append(_hold(held, 0))
        gloo = 0
        if spec.host.roles.servers:
            gloo = numbers.pop()
        *endpoints, jax, paddle, master = numbers
        yield Ports(master, paddle, jax, tuple(endpoints), gloo)


def ranks_within(open_files: int) -> int:
    """Return how many ranks an agent can run under this limit on its open files."""
    return (open_files - _OWN_FILES) // _FILES_PER_RANK


def _wanted_ports(spec: Spec, processes: int) -> list[_ChosenPort | None]:
    """List the ports of each process, then of JAX, Paddle and PyTorch. None is any free port."""
    count = processes + _STORE_PORTS
    wanted: list[_ChosenPort | None] = [None] * count
    if spec.start_port:
        source = spec.sources["start_port"]
        if spec.start_port + count - 1 > 65535:
            raise source.error(f"the job needs {count} ports", "start lower")
        wanted = [_ChosenPort(spec.start_port + offset, source) for offset in range(count)]
    for position, (_, number) in enumerate(spec.host.endpoints[:processes]):
        if number:
            wanted[position] = _ChosenPort(number, _list_source(spec, position))
    if spec.master_port:
        source = spec.sources["master_port"]
        for port in wanted[:-1]:
            if port and port.number == spec.master_port:
                problem = f"{source} is among the ports from {port.source}"
                flags = source.flags + port.source.flags
                raise SettingError(problem, "change one", source.option, flags)
        wanted[-1] = _ChosenPort(spec.master_port, source, spec.may_change_master_port)
    return wanted


def _gloo_port(spec: Spec, after: int) -> _ChosenPort | None:
    """Return --gloo-port, or the one that follows `after` ports from --start-port.

    Paddle learns this port only from a variable, so any other will do as well.
    """
    if spec.gloo_port:
        return _ChosenPort(spec.gloo_port, spec.sources["gloo_port"], is_optional=True)
    if spec.start_port and spec.start_port + after <= 65535:
        return _ChosenPort(spec.start_port + after, spec.sources["start_port"], is_optional=True)
    return None


def _list_source(spec: Spec, position: int) -> Source:
    """Return the source of one of this host's listed endpoints, without the list's long text."""
    if position < spec.host.nprocs:
        return spec.sources["trainers"]._replace(text=None)
    return spec.sources["servers"]._replace(text=None)


def _allow_descriptors(ranks: int) -> None:
    """Raise the limit on open files. Ports are the first files that an agent opens for a rank."""
    needed = _OWN_FILES + _FILES_PER_RANK * ranks
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise MachineError(
            f"the job needs {needed} open files and the limit is {hard}",
            "raise it (ulimit -Hn), or start fewer ranks",
        )
    linux.allow_descriptors(needed)


def _if_free(held: contextlib.ExitStack, port: _ChosenPort | None) -> _ChosenPort | None:
    """Hold an optional port, or return None if it is busy. Any other is returned as it is."""
    if port and port.is_optional:
        try:
            _hold_chosen(held, port.number, port.source)
        except SettingError:
            return None
    return port


def _hold_chosen(held: contextlib.ExitStack, port: int, source: Source) -> None:
    try:
        # SO_REUSEADDR lets two jobs hold one port, so each also takes a name that only one can get.
        claim = held.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(linux.fileless_address(f"oarlock-port-{port}"))
        _hold(held, port)
    except OSError as error:
        problem = f"port {port} cannot be had ({error.strerror})"
        if error.errno == errno.EADDRINUSE:
            problem = f"port {port} is in use"
        raise source.error(problem, "choose another, or leave it out to get a free one") from None


def _hold(held: contextlib.ExitStack, port: int) -> int:
    """Bind a port on every address, as the frameworks' stores will. Port 0 picks a free one."""
    try:
        holder = held.enter_context(socket.socket(socket.AF_INET6))
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        holder = held.enter_context(socket.socket(socket.AF_INET))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", port))
    return int(holder.getsockname()[1])


def _check_addresses(spec: Spec) -> None:
    """Check that every address on which this host's ranks are to listen is this host's."""
    host = spec.host
    from_list = Source("flag", "--ips", None, "ips")
    if host.address != LOOPBACK:
        _check_local(host.address, spec.sources.get("address", from_list))
    if spec.master_addr != LOOPBACK:
        _check_local(spec.master_addr, spec.sources.get("master_addr", from_list))
    checked = {host.address}
    for position, (address, _) in enumerate(host.endpoints):
        if address not in checked:
            checked.add(address)
            _check_local(address, _list_source(spec, position))


def _check_local(address: str, source: Source) -> None:
    from oarlock.env.addresses import is_local, is_numeric

    # Resolving a name could stall, so that is left to the ranks.
    if is_numeric(address) and not is_local(address):
        raise source.error(
            f"{address} is not an address of this host",
            "leave it out, or for a job on several hosts pass --nnodes",
            flags=("--nnodes",),
        )
