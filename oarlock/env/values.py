"""Parses the values of options.

Each parser takes the text that a user gave. It returns the value, or raises a SettingError that
says what it expected. The caller adds which flag, variable or file the text came from.
"""

import contextlib
import re
import shlex
from collections.abc import Callable

from oarlock.env.kinds import KINDS, Kind
from oarlock.errors import SettingError
from oarlock.text import did_you_mean

MAX_RANKS = 1024  # on one host
MAX_HOSTS = 10_000
LOOPBACK = "127.0.0.1"

ON = ("1", "true", "t", "yes", "y", "on")
OFF = ("0", "false", "f", "no", "n", "off")

Endpoint = tuple[str, int | None]  # an address, and a port unless any free port will do

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
LONGEST_DURATION = 365 * 86400
_BYTES_PER_UNIT = {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_LARGEST_SIZE = 64 << 30


def integer(low: int, high: int) -> Callable[[str], int]:
    """Return a parser for the whole numbers from `low` to `high`, both included."""

    def parse(text: str) -> int:
        text = text.strip()
        if not re.fullmatch(r"[+-]?[0-9]{1,18}", text) or not low <= int(text) <= high:
            raise SettingError(f"expected a whole number from {low} to {high}")
        return int(text)

    return parse


port = integer(1, 65535)
port_or_any = integer(0, 65535)
restart_count = integer(0, 1_000_000)
rank_count = integer(1, MAX_RANKS)
role_count = integer(0, MAX_RANKS)  # A host may lack trainers or servers if others have some.


def host_counts(text: str) -> tuple[int, int]:
    """Parse N or MIN:MAX into the least and the most hosts of a job."""
    match = re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", text)
    if match:
        least = int(match[1])
        most = int(match[2] or match[1])
        if 1 <= least <= most <= MAX_HOSTS:
            return least, most
    raise SettingError(f"expected N or MIN:MAX, from 1 to {MAX_HOSTS}")


def seconds(text: str) -> float:
    """Parse a duration, which is a number of seconds or a number followed by s, m, h or d."""
    match = re.fullmatch(r"\s*([0-9.]+(?:e[+-]?[0-9]+)?)\s*(s|m|min|h|d|)\s*", text)
    if match:
        with contextlib.suppress(ValueError):  # The pattern lets "1.2.3" through.
            value = float(match[1]) * _SECONDS_PER_UNIT[match[2]]
            if value <= LONGEST_DURATION:
                return value
    raise SettingError("expected a duration of up to a year, such as 30, 90s, 5m, 2h or 3d")


def positive_seconds(text: str) -> float:
    value = seconds(text)
    if value == 0:
        raise SettingError("expected more than 0 seconds", "leave it out to have no limit")
    return value


def size(text: str) -> int:
    """Parse a number of bytes. The suffixes K, M and G are powers of 1,024."""
    match = re.fullmatch(r"([0-9]{1,12}) ?(?:([kmg])i?)?b?", text.strip().lower())
    if match:
        count = int(match[1]) * _BYTES_PER_UNIT[match[2]]
        if 1 <= count <= _LARGEST_SIZE:
            return count
    raise SettingError("expected a size from 1 to 64G, such as 512, 64K or 128M")


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word in ON:
        return True
    if word in OFF:
        return False
    raise SettingError("expected true or false")


def job_id(text: str) -> str:
    """Any characters will do, because whatever prints or stores an id escapes it."""
    if not 1 <= len(text) <= 255:
        raise SettingError("expected 1 to 255 characters")
    return text


def name(text: str) -> str:
    if not text or not text.isprintable() or len(text) > 255:
        raise SettingError("expected 1 to 255 printable characters")
    return text


def command(text: str) -> tuple[str, ...]:
    """Split a command into its words, as a shell would."""
    with contextlib.suppress(ValueError):
        split = shlex.split(text)
        if split:
            return tuple(split)
    raise SettingError("expected a command, quoted as for a shell")


def path(text: str) -> str:
    if not text:
        raise SettingError("expected a path")
    return text


def kind(text: str) -> Kind:
    """Parse the name of a kind of device. PyTorch's word 'cuda' means 'gpu'."""
    word = text.strip().lower()
    if word == "cuda":
        word = "gpu"
    if word in KINDS:
        return KINDS[word]
    problem = f"expected one of {', '.join(KINDS)}"
    if word[-1:].isdigit():
        fix = "to choose devices by number, use --devices"
        raise SettingError(problem, fix, flags=("--devices",))
    raise SettingError(problem, did_you_mean(word, KINDS))


def words(text: str) -> tuple[str, ...]:
    """Split a list at its commas. Spaces and a trailing comma are forgiven."""
    items = tuple(item.strip() for item in text.strip().removesuffix(",").split(","))
    if not all(items):
        raise SettingError("expected a list separated by commas")
    return items


def modules(text: str) -> tuple[str, ...]:
    """Parse a list whose items are MODULE or MODULE:ATTRIBUTE."""
    items = words(text)
    for item in items:
        parts = re.split("[.:]", item)
        if item.count(":") > 1 or not all(part.isidentifier() for part in parts):
            raise SettingError(
                "expected MODULE or MODULE:ATTRIBUTE, such as torch,transformers:Trainer"
            )
    return items


def ranks(text: str) -> frozenset[int]:
    """Parse a list of ranks and ranges of ranks, such as '0,4-7', or the word 'none'."""
    if text == "none":
        return frozenset()
    chosen: set[int] = set()
    for item in words(text):
        chosen.update(_rank_range(item))
    return frozenset(chosen)


def _rank_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", text)
    if match:
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise SettingError("expected ranks such as 0 or 0,4-7, or none")


def assignment(text: str) -> tuple[str, str]:
    """Parse KEY=VALUE into the name and the value of a variable."""
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key) or "\0" in value:
        raise SettingError("expected KEY=VALUE, with letters, digits and _ in the key")
    return key, value


def host(text: str) -> str:
    """Parse a host name or an IP address. Brackets go, and 'localhost' becomes 127.0.0.1."""
    bare = text.strip().removeprefix("[").removesuffix("]")
    if re.fullmatch(r"[0-9.]+", bare):
        for number in bare.split("."):
            if not number or int(number[:4]) > 255:
                raise SettingError("that is not a valid IP address")
    is_name_or_ipv4 = re.fullmatch(r"[A-Za-z0-9_.-]+", bare)
    is_ipv6 = ":" in bare and re.fullmatch(r"[0-9A-Fa-f.]*(:[0-9A-Fa-f.]*){2,}(%\w+)?", bare)
    if not is_name_or_ipv4 and not is_ipv6:
        raise SettingError("expected a host name or an IP address")
    if bare == "localhost":
        return LOOPBACK
    return bare


def endpoint(text: str) -> Endpoint:
    """Parse HOST, HOST:PORT or [IPv6]:PORT. Port 0 stands for any free port, as no port does."""
    match = re.fullmatch(r"(\[.+\]|[^:]+)(?::([^:]*))?", text.strip())
    if not match:
        raise SettingError("expected HOST:PORT, with an IPv6 address in brackets")
    if match[2] in (None, "0"):
        return host(match[1]), None
    return host(match[1]), port(match[2])


def endpoints(text: str) -> tuple[Endpoint, ...]:
    """Parse a list of endpoints. Only those that have no port may repeat."""
    found = tuple(map(endpoint, words(text)))
    with_ports = [(address, number) for address, number in found if number]
    if len(set(with_ports)) < len(with_ports):
        raise SettingError("an endpoint is listed twice", "give each process a port of its own")
    return found


def join_endpoint(host: str, port: int) -> str:
    """Write HOST:PORT, with an IPv6 address in brackets."""
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host}:{port}"
