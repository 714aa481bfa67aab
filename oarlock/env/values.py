"""Parsers for the values of options. Each one's ValueError says what it expected."""

import contextlib
import math
import re
import shlex
from collections.abc import Callable

from oarlock.env.kinds import KINDS, Kind
from oarlock.text import suggestion

MAX_RANKS = 1024  # on one host
MAX_HOSTS = 10_000
LOOPBACK = "127.0.0.1"
OFF = "0", "false", "f", "no", "n", "off"


def integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if (
            not re.fullmatch(r"[+-]?[0-9]{1,18}", text := text.strip())
            or not low <= int(text) <= high
        ):
            raise ValueError(f"expected a whole number from {low} to {high}")
        return int(text)

    return parse


port = integer(1, 65535)
port_or_any = integer(0, 65535)
restart_count = integer(0, 1_000_000)
rank_count = integer(1, MAX_RANKS)
role_count = integer(0, MAX_RANKS)  # one of several hosts may lack a role


def host_counts(text: str) -> tuple[int, int]:
    """N, or MIN:MAX."""
    found = re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", text)
    least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= least <= most <= MAX_HOSTS:
        raise ValueError(f"expected N or MIN:MAX, from 1 to {MAX_HOSTS}")
    return least, most


def seconds(text: str) -> float:
    """A duration: seconds, or a number with s, m, h or d."""
    match = re.fullmatch(r"\s*([0-9.]+(?:e[+-]?[0-9]+)?)\s*(s|m|min|h|d)?\s*", text)
    try:
        unit = {"m": 60, "min": 60, "h": 3600, "d": 86400}.get(match[2], 1) if match else math.nan
        value = float(match[1] if match else "") * unit
    except ValueError:
        value = math.nan
    if not value <= 365 * 86400:
        raise ValueError("expected a duration of up to a year, such as 30, 90s, 5m, 2h or 3d")
    return value


def positive_seconds(text: str) -> float:
    if not (value := seconds(text)):
        raise ValueError("expected more than 0 seconds; leave it out to have no limit")
    return value


def size(text: str) -> int:
    """Bytes. K, M and G count in 1,024s."""
    found = re.fullmatch(r"([0-9]{1,12}) ?(?:([kmg])i?)?b?", text.strip().lower())
    count = int(found[1]) * 1024 ** " kmg".index(found[2] or " ") if found else 0
    if not 1 <= count <= 64 << 30:
        raise ValueError("expected a size from 1 to 64G, such as 512, 64K or 128M")
    return count


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word in ("1", "true", "t", "yes", "y", "on"):
        return True
    if word in OFF:
        return False
    raise ValueError("expected true or false")


def name(text: str) -> str:
    if not text or not text.isprintable() or len(text) > 255:
        raise ValueError("expected 1 to 255 printable characters")
    return text


def command(text: str) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        if found := shlex.split(text):
            return tuple(found)
    raise ValueError("expected a command, quoted as for a shell")


def path(text: str) -> str:
    if not text:
        raise ValueError("expected a path")
    return text


def kind(text: str) -> Kind:
    word = text.strip().lower()
    word = "gpu" if word == "cuda" else word
    if word not in KINDS:
        hint = "; to choose devices by number, use --devices" if word[-1:].isdigit() else ""
        raise ValueError(f"expected one of {', '.join(KINDS)}{hint or suggestion(word, KINDS)}")
    return KINDS[word]


def words(text: str) -> tuple[str, ...]:
    """A comma-separated list, forgiving spaces and a trailing comma."""
    items = tuple(item.strip() for item in text.strip().removesuffix(",").split(","))
    if not all(items):
        raise ValueError("expected a list separated by commas")
    return items


def modules(text: str) -> tuple[str, ...]:
    for item in words(text):
        if item.count(":") > 1 or not all(part.isidentifier() for part in re.split("[.:]", item)):
            raise ValueError(
                "expected MODULE or MODULE:ATTRIBUTE, such as torch,transformers:Trainer"
            )
    return words(text)


def ranks(text: str) -> frozenset[int]:
    chosen: set[int] = set()
    for item in () if text == "none" else words(text):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("expected ranks such as 0 or 0,4-7, or none")
        chosen.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(chosen)


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key) or "\0" in value:
        raise ValueError("expected KEY=VALUE, with letters, digits and _ in the key")
    return key, value


def host(text: str) -> str:
    bare = text.strip().removeprefix("[").removesuffix("]")
    if re.fullmatch(r"[0-9.]+", bare) and not all(n and int(n[:4]) < 256 for n in bare.split(".")):
        raise ValueError("that is not a valid IP address")
    if not re.fullmatch(r"[A-Za-z0-9_.-]+|[0-9A-Fa-f.]*(:[0-9A-Fa-f.]*){2,}(%\w+)?", bare):
        raise ValueError("expected a host name or an IP address")
    return LOOPBACK if bare == "localhost" else bare


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def endpoints(text: str) -> tuple[tuple[str, int | None], ...]:
    found = tuple(map(endpoint, words(text)))
    with_ports = [join_endpoint(host, port) for host, port in found if port]
    if len(set(with_ports)) < len(with_ports):
        raise ValueError("an endpoint is listed twice; give each process a port of its own")
    return found


def endpoint(text: str) -> tuple[str, int | None]:
    """HOST, HOST:PORT or [IPv6]:PORT. Port 0 stands for any free port."""
    match = re.fullmatch(r"(\[.+\]|[^:]+)(?::([^:]*))?", text.strip())
    if not match:
        raise ValueError("expected HOST:PORT, with an IPv6 address in brackets")
    return host(match[1]), None if match[2] in (None, "0") else port(match[2])
