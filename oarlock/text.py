"""Formats the counts, sizes and hints that appear in messages all over the project."""

from collections.abc import Iterable


def counted(count: int, noun: str, plural: str = "") -> str:
    """Put a count before a noun, as in '1 rank' or '3 ranks'. Give `plural` if it is irregular."""
    if count == 1:
        return f"{count} {noun}"
    return f"{count} {plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Write a duration in the unit that suits it, as in '0.25 s', '5 min' or '2.5 h'."""
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    if seconds < 3 * 86400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


def size_in_bytes(count: int) -> str:
    """Write a size in the largest unit that it fills, as in '512 B' or '1.5 MiB'."""
    size = float(count)
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def as_ranges(numbers: Iterable[int], shortest: int = 3) -> list[str]:
    """List numbers in order. At least `shortest` in a row are written as a range, such as '0-3'."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts: list[str] = []
    for run in runs:
        if len(run) >= shortest:
            parts.append(f"{run[0]}-{run[-1]}")
        else:
            parts.extend(map(str, run))
    return parts


def percent(value: float | None) -> str:
    """Write a percentage, or '' if it is not known."""
    if value is None:
        return ""
    return f"{value:.0f}%"


def share(value: float | None) -> str:
    """Write a share of 1 as a percentage, or '' if it is not known."""
    if value is None:
        return ""
    return percent(100 * value)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return 'did you mean X?' for the known word that is closest, or '' if none is close."""
    from difflib import get_close_matches

    close = get_close_matches(word, list(known), n=1)
    if not close:
        return ""
    return f"did you mean {close[0]}?"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return '; did you mean X?' to end a message with, or '' if no known word is close."""
    question = did_you_mean(word, known)
    if not question:
        return ""
    return f"; {question}"


def shortened(text: str, longest: int) -> str:
    """Cut the middle out of a text that has more than `longest` characters."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters were cut here]\n{text[-half:]}"


def printable(text: str) -> str:
    """Escape control characters and undecodable bytes, so that the text stays on one line."""
    if text.isprintable():
        return text
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()
