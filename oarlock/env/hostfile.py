"""Lists of hosts: `--hosts`, and the hostfiles of Open MPI, MPICH and DeepSpeed."""

import codecs
import re
from collections.abc import Iterable
from typing import NamedTuple

from oarlock.env import values
from oarlock.text import printable

_LARGEST = 4 << 20
_FORMS = "expected HOST, HOST:N or HOST slots=N"
_COUNTS = ("slots", "slot", "count", "cpu", "cpus")
_LIMITS = ("max_slots", "max-slots", "slots_max", "slots-max")


class Host(NamedTuple):
    name: str  # as ssh takes it, perhaps with USER@
    slots: int

    @property
    def label(self) -> str:
        return self.name.rpartition("@")[2]


def parse_hosts(text: str) -> tuple[Host, ...]:
    return _added_up(map(_host, values.words(text)))


def read_hostfile(path: str) -> tuple[Host, ...]:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path} ({error.strerror})") from None
    if len(data) > _LARGEST:
        raise ValueError(
            f"{path} is larger than a hostfile's limit of 4 MiB; is it the right file?"
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    lines = re.split(r"\r\n?|\n", data.decode("utf-16" if wide else "utf-8-sig", "replace"))
    hosts = []
    for number, line in enumerate(lines, 1):
        try:
            hosts += [_host(entry)] if (entry := line.partition("#")[0].strip()) else []
        except ValueError as error:
            raise ValueError(f"{path}:{number}: '{printable(line[:100])}': {error}") from None
    try:
        return _added_up(hosts)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _host(entry: str) -> Host:
    if len(entry) > 1000:
        raise ValueError(_FORMS)
    first, *fields = re.sub(r"\s*=\s*", "=", re.sub(r"\s*:\s*(?=[0-9]+\b)", ":", entry)).split()
    user, _, first = first.rpartition("@")
    # A bare IPv6 address has colons of its own.
    found = re.fullmatch(r"(\[.+\]|[^:]+):([^:]*)", first)
    name, counts, limit = (found[1], [found[2]], "") if found else (first, [], "")
    for key, _, value in (field.lower().partition("=") for field in fields):
        if key in _COUNTS:
            counts.append(value)
        elif key in _LIMITS:
            limit = value
        else:
            raise ValueError(f"{_FORMS}; ports and other settings belong in ssh's own config")
    # ssh would take a leading dash for an option.
    if len(counts) > 1 or name.startswith("-") or not re.fullmatch(r"(\w[\w.-]*)?", user):
        raise ValueError(_FORMS)
    try:
        slots = values.integer(0, values.MAX_RANKS)(counts[0] if counts else limit or "1")
    except ValueError as error:
        raise ValueError(f"for its slots, {error}") from None
    name = name if name == "localhost" else values.host(name)
    return Host(f"{user}@{name}" if user else name, slots)


def _added_up(hosts: Iterable[Host]) -> tuple[Host, ...]:
    """A name that comes again adds slots, as in the files that schedulers write."""
    merged: dict[str, Host] = {}
    for host in hosts:
        known = merged.get(host.name.lower(), host._replace(slots=0))
        merged[host.name.lower()] = known._replace(slots=known.slots + host.slots)
    found = tuple(host for host in merged.values() if host.slots)
    if not 1 <= len(found) <= values.MAX_HOSTS:
        raise ValueError(
            f"it lists {len(found)} hosts with slots; a job has 1 to {values.MAX_HOSTS}"
        )
    for host in found:
        if host.slots > values.MAX_RANKS:
            raise ValueError(f"{host.name} has more slots than a host's {values.MAX_RANKS}")
    return found
