"""How bytes are cut into lines, and what a terminal and a file get of a progress bar."""

import random

import pytest

from oarlock.launcher.output.lines import MAX_LINE, Block, Lines


def feed_all(data, chunk):
    """Feed the data in chunks of this size, and return all the output as one block."""
    lines = Lines()
    blocks = [lines.feed(data[at : at + chunk]) for at in range(0, len(data), chunk)]
    blocks.append(lines.finish())
    terminal = b"".join(block.terminal for block in blocks)
    file = b"".join(block.file for block in blocks)
    return Block(terminal, file)


BAR = b"".join(b"\r%d%%" % n for n in range(5000))


@pytest.mark.parametrize("chunk", [1, 7, 65536])
@pytest.mark.parametrize(
    ("data", "terminal", "file"),
    [
        (b"a\n\nb", b"a\n\nb\n", b"a\n\nb\n"),
        (b"a\r\n\r\nb\r\n", b"a\r\n\r\nb\r\n", b"a\r\n\r\nb\r\n"),
        (b"abc\rdef\n", b"def\n", b"abc\ndef\n"),
        (b"\xff\r\x00\n", b"\xff\r\x00\n", b"\xff\r\x00\n"),
        (BAR + b"\nafter\n", b"4999%\nafter\n", b"0%\n1%\n4999%\nafter\n"),
        (b"\xff" + BAR + b"\r", b"4999%\n", b"\xff\n0%\n4999%\n"),
        (b"\rbar\r   \rmessage\n", b"message\n", b"bar\nmessage\n"),
        (b"\rbar\r   \r", b"", b"bar\n"),
    ],
    ids=[
        "text",
        "crlf",
        "stray-return",
        "binary",
        "bar",
        "bar-with-bad-byte",
        "tqdm-write",
        "cleared",
    ],
)
def test_lines_and_bars(data, terminal, file, chunk):
    assert feed_all(data, chunk) == Block(terminal, file)


def test_stacked_bars_do_not_flood():
    lines = Lines()
    writes = [b"\router"]
    for step in range(999):
        writes += [b"\n", b"\rinner %d" % step, b"\x1b[A"]
    writes.append(b"\n")
    written = b"".join(lines.feed(data).file for data in writes) + lines.finish().file
    assert written == b"outer\ninner 0\ninner 1\ninner 998\n"


def test_a_line_is_torn_only_past_the_limit_and_between_characters():
    exact = b"x" * MAX_LINE + b"\n"
    assert feed_all(exact, 65536).file == exact
    pieces = feed_all("€".encode() * MAX_LINE, 65536).file.decode().split("\n")
    assert "".join(pieces) == "€" * MAX_LINE
    assert max(len(piece.encode()) for piece in pieces) <= MAX_LINE


def test_a_running_bar_is_sampled_for_files():
    lines = Lines()
    lines.feed(BAR)
    assert lines.snapshot() == b"0%\n1%\n4999%\n"
    assert lines.snapshot() == b""
    lines.feed(b"\rlater")
    assert lines.snapshot() == b"later\n"
    assert lines.feed(b"\rdone\n").file == b"done\n"


def test_binary_lines_pass_unchanged():
    noise = random.Random(0).randbytes(1 << 20).split(b"\n")
    data = b"".join(b"\xff" + line + b"\n" for line in noise)
    assert feed_all(data, 4099) == Block(data, data)
