"""The rules by which a notebook gets equal output once, and is spared a flood."""

import random

import pytest

from oarlock.launcher.notebook import merging
from oarlock.launcher.notebook.floods import FloodGate
from oarlock.launcher.notebook.merging import HOLD, Line, Merger
from oarlock.launcher.output import messages


def merger_with(*outputs, now=0.0):
    """Each output has a rank's lines, as the letters of a word."""
    merger = Merger()
    for rank, letters in enumerate(outputs):
        for letter in letters:
            merger.add(Line(rank, 1, letter.encode()), now)
    return merger


def taken(merger, now, running=(0, 1)):
    groups = merger.take(now, running)
    return [group[0].text.decode() + "".join(str(line.rank) for line in group) for group in groups]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (["ab", "ab"], ["a01", "b01"]),
        (["xz", "yz"], ["x0", "y1", "z01"]),
        (["z", "xyz"], ["x1", "y1", "z01"]),
        (["aa", "a"], ["a01", "a0"]),
        (["ab", "ba"], ["a0", "b01", "a1"]),
    ],
)
def test_equal_lines_are_joined_around_the_others(outputs, expected):
    assert taken(merger_with(*outputs), HOLD) == expected


def test_only_a_rank_that_writes_alone_waits_for_the_whole_time():
    alone = merger_with("a", "")
    assert taken(alone, HOLD * 0.9) == []
    assert taken(alone, HOLD) == ["a0"]
    assert taken(merger_with("a", "a"), HOLD / 2) == ["a01"]
    assert taken(merger_with("a", "b"), HOLD / 2) == ["a0", "b1"]
    assert taken(merger_with("a"), HOLD / 2, running=[0]) == ["a0"]


def test_values_are_shown_in_the_order_of_their_ranks():
    merger = Merger()
    for now, rank in enumerate([2, 0, 1]):
        merger.add(messages.Displayed(rank, str(rank), "", "", False), now / 100)
    assert [group[0].rank for group in merger.take(HOLD, range(3))] == [0, 1, 2]


def test_a_bar_takes_back_what_looked_like_a_line():
    merger = merger_with("ab", "")
    merger.take_back(Line(0, 1, b"a"))
    merger.take_back(Line(0, 1, b"b"))
    assert taken(merger, HOLD) == ["a0"]


@pytest.mark.parametrize("seed", range(20))
def test_every_rank_keeps_its_lines_in_order_and_none_waits_too_long(seed):
    choose = random.Random(seed)
    merger = Merger()
    written, shown = [], []
    for step in range(200):
        now = step * 0.02
        for _ in range(choose.randrange(3) * (step < 150)):
            written.append((now, Line(choose.randrange(3), 1, choose.choice([b"a", b"b", b"c"]))))
            merger.add(written[-1][1], now)
        for group in merger.take(now, range(3)):
            assert len({line.text for line in group}) == 1
            shown += group
        for rank in range(3):
            own = [line for line in shown if line.rank == rank]
            assert own == [line for _, line in written if line.rank == rank][: len(own)]
            due = [line for at, line in written if line.rank == rank and at + merging.HOLD < now]
            assert len(own) >= len(due)
    assert not merger


def test_a_flood_is_cut_but_counted_and_its_end_is_kept():
    gate = FloodGate(0, 2, lambda: "")
    block = b"".join(b"%d\n" % number for number in range(10_000))
    items = []
    for step in range(500):
        items += gate.pass_lines(messages.Printed(0, 1, block, []), 100 + step / 100)
        items += gate.reopen(100 + step / 100)
    items += gate.reopen(float("inf"))
    notices = [item.text.split() for item in items if item.text.startswith(b"oarlock")]
    skipped = sum(int(word) for words in notices for word in words if word.isdigit())
    assert len(items) - len(notices) + skipped == 500 * 10_000
    assert len(items) < 100_000
    assert items[-1].text == b"9999"


def test_a_flood_of_displays_is_cut_but_one_display_passes_a_flood_of_lines():
    gate = FloodGate(0, 1, lambda: "")
    display = messages.Displayed(0, "[{}, {}]", "", "", False)
    for _ in range(3):
        gate.pass_lines(messages.Printed(0, 1, b"x" * (2 << 20) + b"\n", []), 100)
    assert gate.pass_display(display, 100)[-1] == display
    items = []
    for step in range(100_000):
        items += gate.pass_display(display, 100 + step / 10_000) + gate.reopen(100 + step / 10_000)
    assert 1000 < len(items) < 1500


def test_messages_of_two_hosts_survive_any_cuts_and_other_text():
    large = messages.Displayed(0, "x" * 600_000, "", "", False)
    small = messages.Printed(1, 2, b"\xff\x1eoarlock a AAAA\n", [])
    first, *rest = messages.as_lines("a", large).splitlines(keepends=True)
    data = b"".join([first, b"Welcome\nno newline", messages.as_lines("b", small), *rest, b"end"])
    reader = messages.MessageReader()
    found = []
    for start in range(0, len(data), 50_001):
        found += reader.feed(data[start : start + 50_001])
    assert found + reader.feed(b"") == [b"Welcome", b"no newline", small, large, b"end"]
