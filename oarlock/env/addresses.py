"""Finds out which addresses belong to this host.

Nothing here sends a packet, except that a host name is looked up through the resolver.
"""

import contextlib
import ipaddress
import os
import socket

_DISCARD_PORT = 9


def is_numeric(host: str) -> bool:
    """Say whether `host` is an IP address, as opposed to a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Say whether `host` is a loopback address. A name is not resolved, so it never is."""
    return is_numeric(host) and ipaddress.ip_address(host).is_loopback


def resolve(host: str) -> str:
    """Return a host's address, or raise OSError.

    If a name has addresses of both kinds, IPv4 is preferred, so that all hosts choose alike.
    """
    if is_numeric(host):
        return host
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a valid name") from None
    addresses = [str(address) for *_, (address, *_) in found]
    ipv4_addresses = [address for address in addresses if ":" not in address]
    return (ipv4_addresses or addresses)[0]


def is_local(host: str) -> bool:
    """Say whether a name or an address is this host's, by trying to bind a socket to it."""
    with contextlib.suppress(OSError):
        address = resolve(host)
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
        return True
    return host == os.uname().nodename


def route_to(address: str) -> str:
    """Return the address from which this host reaches another, or raise OSError if it cannot."""
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, _DISCARD_PORT))  # For UDP this only looks up the route.
        return str(probe.getsockname()[0])


def everywhere() -> str:
    """Return the wildcard address, which stands for all of this host's addresses."""
    if is_local("::"):
        return "::"
    return "0.0.0.0"


def to_listen_on(host: str) -> str:
    """Return the address on which to listen so that other hosts can connect to `host`."""
    address = resolve(host)
    # Debian gives a host's own name a loopback address, which no other host could reach.
    if is_loopback(address) and not is_numeric(host):
        return everywhere()
    return address


def interfaces() -> dict[str, list[str]]:
    """List each network interface's addresses, IPv4 first, without those that need a scope."""
    import psutil

    addresses_by_name = {}
    for name, entries in psutil.net_if_addrs().items():
        addresses_by_name[name] = [
            entry.address
            for entry in sorted(entries)
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
    return addresses_by_name


def interface_of(address: str) -> str:
    """Return the name of the interface that has this address, or '' if none has it."""
    if is_loopback(address):
        return "lo"
    for name, addresses in interfaces().items():
        if address in addresses:
            return name
    return ""


def family_of(address: str) -> socket.AddressFamily:
    if ":" in address:
        return socket.AF_INET6
    return socket.AF_INET
