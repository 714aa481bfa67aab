"""Parses lists of hosts: `--hosts`, and the hostfiles of Open MPI, MPICH and DeepSpeed."""

import codecs
import re
from collections.abc import Iterable
from typing import NamedTuple

from oarlock.env import values
from oarlock.errors import SettingError
from oarlock.text import printable

_LARGEST_FILE = 4 << 20
_LONGEST_ENTRY = 1000
_EXPECTED = "expected HOST, HOST:N or HOST slots=N"
_COUNT_KEYS = ("slots", "slot", "count", "cpu", "cpus")
_LIMIT_KEYS = ("max_slots", "max-slots", "slots_max", "slots-max")


class Host(NamedTuple):
    """A host from a list, and the number of ranks that the list gives it."""

    name: str  # as ssh takes it, perhaps with USER@ before it
    slots: int

    @property
    def label(self) -> str:
        """The name without its user, for messages and tags."""
        return self.name.rpartition("@")[2]


def parse_hosts(text: str) -> tuple[Host, ...]:
    """Parse the value of --hosts, such as 'a,b' or 'a:4,me@b:2'."""
    return _merge_repeats(map(_parse_entry, values.words(text)))


def read_hostfile(path: str) -> tuple[Host, ...]:
    """Read a file that has one host on each line. A comment starts with #."""
    try:
        return _read_hosts(path)
    except SettingError as error:
        raise SettingError(error.problem, error.fix, option="hostfile") from None


def _read_hosts(path: str) -> tuple[Host, ...]:
    hosts = []
    for number, line in enumerate(_read_lines(path), start=1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        try:
            hosts.append(_parse_entry(entry))
        except SettingError as error:
            raise error.within(f"{path}:{number}: '{printable(line[:100])}'") from None
    try:
        return _merge_repeats(hosts)
    except SettingError as error:
        raise error.within(path) from None


def _read_lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise SettingError(f"cannot read the hostfile {path} ({error.strerror})") from None
    if len(data) > _LARGEST_FILE:
        problem = f"{path} is larger than a hostfile's limit of 4 MiB"
        raise SettingError(problem, "is it the right file?")
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell writes these.
        encoding = "utf-16"
    return re.split(r"\r\n?|\n", data.decode(encoding, "replace"))


def _parse_entry(entry: str) -> Host:
    """Parse one host, such as 'a', 'me@a:4' or 'a slots=4 max_slots=8'."""
    if len(entry) > _LONGEST_ENTRY:
        raise SettingError(_EXPECTED)
    entry = re.sub(r"\s*:\s*(?=[0-9]+\b)", ":", entry)
    entry = re.sub(r"\s*=\s*", "=", entry)
    first, *fields = entry.split()
    user, _, name = first.rpartition("@")

    counts = []
    # A bare IPv6 address has several colons, so it does not match.
    with_count = re.fullmatch(r"(\[.+\]|[^:]+):([^:]*)", name)
    if with_count:
        name = with_count[1]
        counts.append(with_count[2])
    limit = ""
    for field in fields:
        key, _, value = field.lower().partition("=")
        if key in _COUNT_KEYS:
            counts.append(value)
        elif key in _LIMIT_KEYS:
            limit = value
        else:
            raise SettingError(_EXPECTED, "ports and other settings belong in ssh's own config")
    # ssh would take a name or a user with a leading dash for an option.
    if len(counts) > 1 or name.startswith("-") or not re.fullmatch(r"(\w[\w.-]*)?", user):
        raise SettingError(_EXPECTED)

    if counts:
        slots = _parse_slots(counts[0])
    else:
        slots = _parse_slots(limit or "1")
    if name != "localhost":  # `values.host` would turn this name into an address.
        name = values.host(name)
    if user:
        name = f"{user}@{name}"
    return Host(name, slots)


def _parse_slots(text: str) -> int:
    try:
        return values.integer(0, values.MAX_RANKS)(text)
    except SettingError as error:
        raise SettingError(f"for its slots, {error.problem}") from None


def _merge_repeats(hosts: Iterable[Host]) -> tuple[Host, ...]:
    """Add up the slots of a repeated name, as schedulers write one line for each slot.

    Hosts that end up with no slots are dropped.
    """
    merged: dict[str, Host] = {}
    for host in hosts:
        key = host.name.lower()
        if key in merged:
            merged[key] = Host(merged[key].name, merged[key].slots + host.slots)
        else:
            merged[key] = host
    usable = tuple(host for host in merged.values() if host.slots)
    if not 1 <= len(usable) <= values.MAX_HOSTS:
        problem = f"it lists {len(usable)} hosts with slots"
        raise SettingError(problem, f"a job has 1 to {values.MAX_HOSTS}")
    for host in usable:
        if host.slots > values.MAX_RANKS:
            raise SettingError(f"{host.name} has more slots than a host's {values.MAX_RANKS}")
    return usable
