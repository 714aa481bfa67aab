"""The rules by which a notebook gets equal output once, and is spared a flood."""

import random
from unittest import mock

import pytest

from oarlock.launcher.notebook import formats, merging, output
from oarlock.launcher.notebook.cell import Cell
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
    items += gate.empty()
    shown = [item for item in items if item == display]
    notices = [item.text.split() for item in items if item != display]
    assert 2000 < len(shown) < 2100
    assert len(shown) + sum(int(words[5].replace(b",", b"")) for words in notices) == 100_000


def test_large_displays_are_cut_by_their_size_and_the_last_is_kept():
    gate = FloodGate(0, 2, lambda: "")
    bundle = "x" * (10 << 20)
    items = []
    for step in range(600):
        now = 100 + step / 10
        items += gate.pass_display(messages.Displayed(0, bundle, "", str(step), False), now)
        items += gate.reopen(now)
    items += gate.empty()
    assert sum(isinstance(item, messages.Displayed) for item in items) < 10
    assert items[-1].display_id == "599"


def test_one_display_cannot_be_of_any_size(monkeypatch):
    monkeypatch.setattr(formats, "_LONGEST_TEXT", 3)
    monkeypatch.setattr(formats, "_LARGEST_BUNDLE", 100)
    assert "abc... (2 more characters)" in formats.as_json({"text/plain": "abcde"}, {})
    assert "was left out" in formats.as_json({"text/html": "x" * 100}, {})


def test_output_for_an_unattended_cell_outlasts_a_long_bar(capsys):
    shell = mock.Mock(last_execution_result=1)
    shell.get_parent.return_value = {"content": {"allow_stdin": False}}
    cell = Cell(shell, {})
    shell.last_execution_result = 2
    cell.show([[Line(0, 1, b"first")], [messages.Displayed(0, '[{"a": 0}, {}]', "", "id", False)]])
    for step in range(5000):
        update = messages.Displayed(0, f'[{{"a": {step}}}, {{}}]', "", "id", True)
        cell.show([[messages.Drawn(0, 2, [b"%d" % step])], [update]])
    assert capsys.readouterr().out == ""
    cell.move_here()
    assert capsys.readouterr().out == "[0] first\n"
    shown = [call.args[0] for call in shell.display_pub.publish.call_args_list]
    assert shown == [{"text/plain": "[0]"}, {"a": 0}, {"a": 4999}, {"text/plain": "[0] 4999"}]


def test_a_prompt_is_announced_only_if_no_cell_comes_for_it(monkeypatch, capsys):
    clock = mock.Mock()
    monkeypatch.setattr(output, "time", clock)
    notebook = output.NotebookOutput(mock.MagicMock(), 1, mock.Mock(), mock.Mock())
    clock.monotonic.return_value = 100
    notebook.add("stdout", messages.as_lines("a", messages.Prompted(0, "id", "name? ", False)))
    notebook.tick()
    assert capsys.readouterr().err == ""
    clock.monotonic.return_value = 102
    assert notebook.tick() is None
    assert "rank 0 is at a prompt" in capsys.readouterr().err


def test_a_loop_of_calls_in_one_cell_is_cut_like_one_call(capsys):
    shell = mock.MagicMock(last_execution_result=1)
    notebook = output.NotebookOutput(shell, 1, mock.Mock(), lambda: None)

    def call():
        notebook.begin()
        printed = messages.Printed(0, 1, (b"x" * 10_000 + b"\n") * 300, [])
        notebook.add("stdout", messages.as_lines("a", printed))
        notebook.flush()
        return "too much output" in capsys.readouterr().err

    assert [call(), call()] == [False, True]
    shell.last_execution_result = 2
    assert not call()


def test_messages_of_two_hosts_survive_any_cuts_and_other_text():
    large = messages.Displayed(0, "x" * 600_000, "", "", False)
    small = messages.Printed(1, 2, b"\xff\x1eoarlock a 0 AAAA\n", [])
    first, *rest = messages.as_lines("a", large).splitlines(keepends=True)
    data = b"".join([first, b"Welcome\nno newline", messages.as_lines("b", small), *rest, b"end"])
    reader = messages.MessageReader()
    found = []
    for start in range(0, len(data), 50_001):
        found += reader.feed(data[start : start + 50_001])
    assert found + reader.feed(b"") == [b"Welcome", b"no newline", small, large, b"end"]


@pytest.mark.parametrize("missing", range(2, 7))
def test_a_line_that_was_cut_short_costs_only_its_message(missing):
    message = messages.Printed(1, 2, b"text\n", [])
    line = messages.as_lines("a", message)
    assert messages.MessageReader().feed(line[: -missing - 2] + b"\n" + line) == [message]
