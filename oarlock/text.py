"""Wording that messages all over the project share."""

from collections.abc import Iterable

FIRST_SERVER = 1_000_000  # parameter servers are numbered from here, apart from the ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0-2, 5 and server 1'."""
    numbers = sorted(set(ranks))
    servers = [number - FIRST_SERVER for number in numbers if number >= FIRST_SERVER]
    others = numbers[: len(numbers) - len(servers)]
    parts = [_named("rank", others)] if others or not servers else []
    return " and ".join([*parts, _named("server", servers)] if servers else parts)


def name_rank(rank: int) -> str:
    return name_ranks([rank])


def rank_tag(rank: int) -> str:
    """For a column or a line's tag: '3', or 's0'."""
    return f"s{rank - FIRST_SERVER}" if rank >= FIRST_SERVER else str(rank)


def _named(noun: str, ordered: list[int]) -> str:
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{noun}{'s' * (len(ordered) != 1)} {', '.join(parts)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size_in_bytes(count: int) -> str:
    power = min(3, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """'; did you mean X?' for the closest known word, or nothing."""
    from difflib import get_close_matches

    close = get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def printable(text: str) -> str:
    """With control characters and undecodable bytes spelt out, so that it stays on its line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
