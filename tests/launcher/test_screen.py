"""What a terminal and a file get of a rank that moves its cursor. pyte is the reference."""

import io
import os
import random

import pyte
import pytest
from rich.console import Console
from rich.live import Live
from rich.progress import Progress
from tqdm import tqdm

from oarlock.launcher.output import rows
from oarlock.launcher.output.display import Display
from oarlock.launcher.output.lines import Lines
from oarlock.launcher.output.screen import Screen

COLUMNS, LINES = 60, 50
TAG_WIDTH = len("[0] ")


class Emulator:
    """A terminal that turns a newline into a carriage return and a line feed, as real ones do."""

    def __init__(self, columns):
        self.screen = pyte.Screen(columns, LINES)
        self.stream = pyte.ByteStream(self.screen)

    def feed(self, data):
        self.stream.feed(data.replace(b"\n", b"\r\n"))

    def rows(self, tag=""):
        """Return the rows that have this tag, without it, as characters with their styles."""
        found = []
        for number in range(LINES):
            cells = [self.screen.buffer[number][at] for at in range(self.screen.columns)]
            if "".join(cell.data for cell in cells).startswith(tag):
                cells = cells[len(tag) :]
                found.append([cell for cell in cells if cell.data != " "])
                found[-1].append("".join(cell.data for cell in cells).rstrip())
        while found and found[-1] == [""]:
            found.pop()
        return found


class Launcher:
    """Gives each rank's bytes to a shared display, and to a terminal that it has to itself."""

    def __init__(self, ranks=1):
        self.display = Display(os.terminal_size((COLUMNS, LINES)))
        self.terminal = Emulator(COLUMNS)
        size = os.terminal_size((COLUMNS - TAG_WIDTH, LINES))
        self.screens = [Screen(lambda: size) for _ in range(ranks)]
        self.bare = [Emulator(size.columns) for _ in range(ranks)]
        self.logs = [""] * ranks

    def write(self, data, rank=0):
        self.bare[rank].feed(data)
        self.pass_on(self.screens[rank].feed(data), rank)

    def pass_on(self, block, rank=0):
        tag = b"[%d] " % rank
        self.logs[rank] += block.file.decode()
        self.display.set_unfinished((rank, 1), tag, self.screens[rank].unfinished)
        lines = b"".join(tag + line for line in rows.expand_tabs(block.terminal).splitlines(True))
        taken_back = [tag + rows.expand_tabs(line) for line in block.taken_back]
        self.terminal.feed(self.display.update(rank, lines, taken_back))

    def check(self):
        for rank, bare in enumerate(self.bare):
            assert self.terminal.rows(f"[{rank}] ") == bare.rows()

    def finish(self):
        for rank, screen in enumerate(self.screens):
            self.pass_on(screen.finish(), rank)
        self.check()
        assert not self.terminal.screen.cursor.hidden


class Recording(io.StringIO):
    def __init__(self):
        super().__init__()
        self.writes = []

    def write(self, text):
        self.writes.append(text.encode())


def rich_console(file):
    return Console(file=file, force_terminal=True, width=COLUMNS - TAG_WIDTH, _environ={})


def rich_progress(file):
    columns = Progress.get_default_columns()[:3]
    with Progress(*columns, console=rich_console(file), auto_refresh=False) as progress:
        for name in "abc":
            task = progress.add_task(name, total=3)
            for _ in range(3):
                progress.update(task, advance=1, refresh=True)
            progress.console.print(f"[red]{name} is done")
    bars = [f"{name} {'━' * 40} 100%" for name in "abc"]
    return ["a is done", "b is done", "c is done", *bars]


def transient_live(file):
    with Live(console=rich_console(file), auto_refresh=False, transient=True) as live:
        for height in 1, 4, 2, 5, 1:
            live.update("\n".join([f"[bold]高さ[/] {height}"] * height), refresh=True)
    file.write("after\n")
    return ["after"]


def nested_tqdm(file):
    options = {"file": file, "mininterval": 0, "bar_format": "{desc}{n}/{total}", "nrows": LINES}
    for epoch in tqdm(range(2), "outer", **options):
        for _ in tqdm(range(2), "middle", leave=False, **options):
            for _ in tqdm(range(3), "inner", leave=False, **options):
                pass
        tqdm.write(f"epoch {epoch}", file=file)
    return ["epoch 0", "epoch 1", "outer2/2"]


def backspaces(file):
    for frame in "1/3 [=..] ETA", "2/3 [==.] ETA", "3/3 [===] 1.5":
        file.write("\b" * 13 + frame)
    file.write("\n")
    return ["3/3 [===] 1.5"]


def lines_that_are_printed_again(file):
    file.write("\x1b[32mtitle\nstill green\x1b[39m\tplain\n")
    for step in range(5):
        file.write(f"loss {step}\x1b[K\nrate {step}\x1b[K\n")
        if step < 4:
            file.write("\x1b[2A")
    return ["title", "still green\tplain", "loss 4", "rate 4"]


PROGRAMS = rich_progress, transient_live, nested_tqdm, backspaces, lines_that_are_printed_again


def record(program):
    file = Recording()
    expected_log = program(file)
    return [data for data in file.writes if data], expected_log


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_frame_looks_as_it_does_without_a_launcher_and_the_log_has_few(program):
    writes, expected_log = record(program)
    launcher = Launcher()
    for data in writes:
        launcher.write(data)
        launcher.check()
        assert launcher.terminal.screen.cursor.hidden == launcher.bare[0].screen.cursor.hidden
    launcher.finish()
    log = launcher.logs[0].splitlines()
    assert [line for line in log if line in expected_log] == expected_log
    # Nothing tells the first frame from text, unless the cursor is hidden.
    assert len(log) <= len(expected_log) + 2
    assert launcher.logs[0].replace("\n", "").replace("\t", "").isprintable()


@pytest.mark.parametrize("seed", range(10))
def test_ranks_draw_at_once_however_their_bytes_are_cut(seed):
    chance = random.Random(seed)
    unwritten = [b"".join(record(program)[0]) for program in chance.sample(PROGRAMS, 3)]
    launcher = Launcher(ranks=3)
    while any(unwritten):
        rank = chance.randrange(3)
        count = chance.choice([1, 2, 5, 30, 400])
        launcher.write(unwritten[rank][:count], rank)
        unwritten[rank] = unwritten[rank][count:]
        if chance.random() < 0.2:
            launcher.pass_on(launcher.screens[rank].tick(), rank)
    launcher.finish()


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"kept\n\x1b[?1049h\x1b[Hone\ntwo\x1b[Hthree\x1b[?1049lafter\n", "kept\nafter\n"),
        (b"kept\n" + b"\x1b[H\x1b[2Jone\ntwo\n" * 3, "kept\none\ntwo\n"),
        (b"a\x1b7bcd\x1b8X\x1b[2CY\n", "aXcdY\n"),
        (b"abcd\x1b[3D\x1b[P\x1b[2@\n", "a  cd\n"),
        (b"\x1b]0;title\x07a\x07\x1b[6n\x1b(B\x1b[?2004h\r\n", "a\n"),
        (b"\x1b[%sCa\x1b[%sA\n" % (b"9" * 5000, b"0" * 5000), None),
    ],
    ids=["alternate-screen", "clear", "saved-cursor", "editing", "unknown", "huge-numbers"],
)
def test_other_sequences(data, shown):
    screen = Screen(lambda: os.terminal_size((80, 24)))
    text = (screen.feed(data).terminal + screen.finish().terminal).decode()
    if shown is None:
        assert text.split() == ["a"]
    else:
        assert text == shown


def test_a_display_that_has_stopped_is_finished_and_one_that_runs_is_sampled():
    screen = Screen(lambda: os.terminal_size((80, 24)))
    assert screen.feed(b"\x1b[?25la 1\nb 1\r\x1b[Aa 2\nb 2").file == b""
    assert screen.snapshot() == b"a 2\nb 2\n"
    assert screen.feed(b"\r\x1b[Aa 2\nb 3\n\x1b[?25h").file == b"b 3\n"
    assert screen.is_idle()
    assert screen.feed(b"c 1\n\x1b[Ac 2\n").file == b""
    assert screen.tick().file + screen.tick().file == b"c 2\n"
    assert screen.is_idle()


@pytest.mark.parametrize("around", [(b"", b""), (b"\x1b[?25l", b"\x1b[?25h")])
def test_a_display_that_only_seems_to_end_does_not_flood_the_log(around):
    """It is slow, or it shows the cursor after each frame."""
    screen = Screen(lambda: os.terminal_size((80, 24)))
    log = screen.feed(b"start\n").file
    for step in range(20):
        log += screen.feed(b"%s\x1b[Astep %d\x1b[K\n%s" % (around[0], step, around[1])).file
        log += screen.tick().file + screen.tick().file
    assert log + screen.finish().file == b"start\nstep 0\nstep 19\n"


@pytest.mark.parametrize("count", [2, 10, 11, 12, 500])
@pytest.mark.parametrize("form", [b"\r%d%%", b"%d%%\r"])
def test_a_log_gets_the_same_frames_of_a_bar_as_from_a_pipe(count, form):
    data = b"".join(form % step for step in range(count)) + b"\nafter\n"
    screen = Screen(lambda: os.terminal_size((80, 24)))
    assert screen.feed(data).file == Lines().feed(data).file


def test_a_print_behind_a_tqdm_bar_is_logged_without_the_bar():
    launcher = Launcher()
    file = Recording()
    for step in tqdm(range(2), file=file, ncols=COLUMNS - TAG_WIDTH - 1, mininterval=0):
        file.write(f"step {step}\n")
    launcher.write(b"".join(file.writes))
    first, second, *_, bar = launcher.logs[0].splitlines()
    assert (first, second, bar[:4]) == ("step 0", "step 1", "100%")


def test_styles_and_bytes_survive_and_end_with_their_row():
    link = b"\x1b]8;;file:///x\x1b\\"
    screen = Screen(lambda: os.terminal_size((80, 24)))
    block = screen.feed(b"\x1b[1;38;2;0;0;0ma\x1b[22m\xff\n\x1b[m" + link + b"b\n")
    first = b"\x1b[1;38;2;0;0;0ma\x1b[0m\x1b[38;2;0;0;0m\xff\x1b[0m\n"
    assert block.terminal == first + link + b"b\x1b]8;;\x1b\\\x1b[0m\n"
    assert block.file == b"a\xff\nb\n"


def test_a_row_that_fills_the_terminal_can_go_on():
    launcher = Launcher()
    launcher.write(b"x" * (COLUMNS - TAG_WIDTH))
    launcher.write(b"yz\n")
    shown = [row.rstrip() for row in launcher.terminal.screen.display[:2]]
    assert shown == ["[0] " + "x" * (COLUMNS - TAG_WIDTH), "yz"]


def test_wide_characters_wrap_whole():
    assert rows.wrap("a高さe\u0301".encode(), 4) == ["a高".encode(), "さe\u0301".encode()]


def test_noise_is_survived():
    pieces = [bytes([byte]) for byte in b"\x1b\x1b[[]8;;?012HJKAFPX@m\r\n\b\t\x07 a\xff"]
    pieces += [
        "高\u0301".encode(),
        b"\x1b[",
        b"\x1b[?1049h",
        b"\x1b[?1049l",
        b"\x1b[?25l",
        b"\x1b7",
    ]
    chance = random.Random(0)
    size = os.terminal_size((7, 4))
    screen, display = Screen(lambda: size), Display(size)
    for _ in range(3000):
        block = screen.feed(b"".join(chance.choices(pieces, k=12)))
        assert not set(block.file) & set(b"\x1b\r\b")
        display.set_unfinished((0, 1), b"", screen.unfinished)
        display.update(0, block.terminal, block.taken_back)
        assert len(screen.unfinished().rows) <= size.lines
