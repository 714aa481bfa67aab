"""Which addresses are this host's. Nothing here sends a packet, but names go to the resolver."""

import contextlib
import ipaddress
import os
import socket


def is_numeric(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False


def is_loopback(host: str) -> bool:
    return is_numeric(host) and ipaddress.ip_address(host).is_loopback


def resolve(host: str) -> str:
    """IPv4 if the name has both, so that all hosts choose alike. Raises OSError."""
    if is_numeric(host):
        return host
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a valid name") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_local(host: str) -> bool:
    with contextlib.suppress(OSError), _socket_for(address := resolve(host)) as probe:
        probe.bind((address, 0))
        return True
    return host == os.uname().nodename


def route_to(address: str) -> str:
    """This host's address on the way to another. Raises OSError if there is no way."""
    with _socket_for(address) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def everywhere() -> str:
    """The address that stands for all of this host's."""
    return "::" if is_local("::") else "0.0.0.0"


def to_listen_on(host: str) -> str:
    """Debian gives a host's own name a loopback address, where no other host could come."""
    address = resolve(host)
    return everywhere() if is_loopback(address) and not is_numeric(host) else address


def interfaces() -> dict[str, list[str]]:
    """Each one's addresses, IPv4 first, without those that need a scope."""
    import psutil

    return {
        name: [
            entry.address
            for entry in sorted(entries)
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def interface_of(address: str) -> str:
    if is_loopback(address):
        return "lo"
    return next((name for name, found in interfaces().items() if address in found), "")


def _socket_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
