"""Shows the ranks' merged output in one cell, from any thread and whichever cell is running."""

import contextlib
import contextvars
import functools
import json
import os
import re
import sys
from collections import defaultdict, deque
from typing import Any, cast

from oarlock.env.rank_id import tag_ranks
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.notebook.merging import Item, Line
from oarlock.launcher.output.messages import Cleared, Displayed, Drawn

_LINK = re.compile(r"\x1b\]8;[^\x07\x1b\n]*(?:\x07|\x1b\\)")  # Jupyter knows only colours.
_MOST_JOINABLE = 16  # A late rank can join so many of the latest displays.
# Updates reach so many of a job's latest displays, counting each rank's, or so many bytes of them.
_MOST_UPDATABLE, _MOST_UPDATABLE_BYTES = 4096, 128 << 20


class MergedDisplay:
    """What ranks have displayed together. After an update, their bundles may differ."""

    def __init__(self, position: int) -> None:
        self.position = position  # So many things were shown in its cell before it.
        self.bundles: dict[int, str] = {}  # These are by rank.
        self.parts: list[tuple[str, str]] = []  # Each is a Jupyter display's id and its bundle.

    def layout(self) -> list[str]:
        """Return each different bundle once, behind the tag of its ranks."""
        ranks_by_bundle: dict[str, list[int]] = defaultdict(list)
        for rank, bundle in sorted(self.bundles.items()):
            ranks_by_bundle[bundle].append(rank)
        bundles = []
        for bundle, ranks in ranks_by_bundle.items():
            data, _ = json.loads(bundle)
            if list(data) == ["text/plain"]:
                bundles.append(_as_bundle(_tagged(ranks, str(data["text/plain"]))))
            elif data:
                bundles += [_as_bundle(_tag(*ranks)), bundle]
        return bundles or [_as_bundle("")]


# A later cell may update a display, so a job's cells share this. Its keys are a rank and an id.
Updatable = dict[tuple[int, str], deque[MergedDisplay]]


class Cell:
    """The cell that is running when this is made.

    A program that runs a notebook unattended, such as nbconvert, drops the output of cells that
    have ended. There, such output is held for the next cell that waits for the job.
    """

    def __init__(self, shell: Any, updatable: Updatable) -> None:
        self.is_unattended = _is_unattended(shell)
        self._shell = shell
        self._result_before = shell.last_execution_result  # This changes when the cell ends.
        self._pending: list[list[Item] | str] = []  # A string is a line of the launcher's own.
        self._updates: dict[tuple[int, str], Displayed] = {}  # These are the latest pending ones.
        # The kernel finds the cell that output belongs to through the context.
        self._context = contextvars.copy_context()
        self._streams = {STDOUT: sys.stdout, STDERR: sys.stderr}
        self._publisher = shell.display_pub
        self._updatable = updatable
        self._lines: list[str] = []  # These have yet to be written,
        self._stream = STDOUT  # to this stream.
        self._position = 0
        self._positions: dict[int, int] = {}  # Each rank was last shown at this position.
        self._joinable: deque[MergedDisplay] = deque(maxlen=_MOST_JOINABLE)
        self._outdated: dict[MergedDisplay, None] = {}
        self._rows: dict[tuple[int, int], list[bytes]] = {}  # These are by rank and stream.
        self._bars = ""  # These are the rows as they are shown,
        self._bars_id = ""  # in this display,
        self._bars_position = -1  # which is at this position.

    @property
    def has_ended(self) -> bool:
        return self._shell.last_execution_result is not self._result_before

    def show(self, groups: list[list[Item]]) -> None:
        """Show each group of equal items once, unless something later has replaced it."""
        for group in groups:
            first = group[0]
            if isinstance(first, Drawn):
                self._rows[first.rank, first.stream] = first.rows
            elif isinstance(first, Cleared):
                self._pending = [group]
            elif isinstance(first, Displayed) and first.is_update:
                for each in cast(list[Displayed], group):
                    self._updates[each.rank, each.display_id] = each._replace(bundle=first.bundle)
            else:
                if isinstance(first, Displayed):
                    for each in cast(list[Displayed], group):
                        self._updates.pop((each.rank, each.display_id), None)
                self._pending.append(group)
        self._send_if_seen()

    def say(self, text: str) -> None:
        """Show a line of the launcher's own."""
        self._pending.append(text)
        self._send_if_seen()

    def move_here(self) -> None:
        """Send further output to the cell that is running now."""
        self._context = contextvars.copy_context()
        self._result_before = self._shell.last_execution_result
        self._send_if_seen()

    def _send_if_seen(self) -> None:
        if not (self.is_unattended and self.has_ended):
            self._context.copy().run(self._send)

    def _send(self) -> None:
        pending, self._pending = self._pending, []
        for group in pending:
            if isinstance(group, str):
                self._write(STDERR, group)
            elif isinstance(first := group[0], Line):
                ranks = [line.rank for line in group]
                self._write(first.stream, _tagged(ranks, _decode(first.text)))
                self._positions.update(dict.fromkeys(ranks, self._position))
            elif isinstance(first, Cleared):
                self._clear(first.wait)
            else:
                self._display(cast(list[Displayed], group))
        while self._updates:
            self._update(self._updates.popitem()[1])
        while self._outdated:
            self._draw(self._outdated.popitem()[0])
        self._draw_bars()
        self._flush()

    def _write(self, stream: int, line: str) -> None:
        if stream != self._stream:
            self._flush()
        self._stream = stream
        self._lines.append(line)
        self._position += 1

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            # The user may have redirected the stream to a file, which is now closed or full.
            with contextlib.suppress(ValueError, OSError):
                print("\n".join([*lines, ""]), end="", file=self._streams[self._stream], flush=True)

    def _display(self, group: list[Displayed]) -> None:
        merged = self._find_earlier(group)
        if merged is None:
            self._position += 1
            merged = MergedDisplay(self._position)
            self._joinable.append(merged)
        for each in group:
            merged.bundles[each.rank] = group[0].bundle  # The ranks' copies are equal, and large.
            self._positions[each.rank] = merged.position
            if each.display_id:
                self._update(each)  # Jupyter shows the same in all displays that have one id.
                key = each.rank, each.display_id
                self._updatable[key] = self._updatable.pop(key, deque(maxlen=_MOST_JOINABLE))
                self._updatable[key].append(merged)
        if group[0].display_id:
            self._forget_old_displays()
        self._draw(merged)

    def _forget_old_displays(self) -> None:
        size = 0
        for count, (key, targets) in enumerate(reversed(list(self._updatable.items()))):
            if count >= _MOST_UPDATABLE or size > _MOST_UPDATABLE_BYTES:
                del self._updatable[key]
            size += len(targets[-1].bundles[key[0]])

    def _find_earlier(self, group: list[Displayed]) -> MergedDisplay | None:
        """Return the same display of quicker ranks, if these have shown nothing since."""
        position = max(self._positions.get(each.rank, 0) for each in group)
        for merged in self._joinable:
            if merged.position > position and group[0].bundle in merged.bundles.values():
                return merged
        return None

    def _update(self, displayed: Displayed) -> None:
        targets = self._updatable.get((displayed.rank, displayed.display_id), ())
        for merged in targets:
            merged.bundles[displayed.rank] = displayed.bundle
            self._outdated[merged] = None
        if not targets and displayed.is_update:  # The kernel may have made this display itself.
            self._publish(displayed.display_id, displayed.bundle, is_update=True)

    def _draw(self, merged: MergedDisplay) -> None:
        bundles = merged.layout()
        bundles += [_as_bundle("")] * (len(merged.parts) - len(bundles))
        for index, bundle in enumerate(bundles):
            if index == len(merged.parts):
                merged.parts.append((_new_id(), bundle))
                self._publish(*merged.parts[index], is_update=False)
            elif bundle != merged.parts[index][1]:
                merged.parts[index] = merged.parts[index][0], bundle
                self._publish(*merged.parts[index], is_update=True)

    def _draw_bars(self) -> None:
        """All unfinished rows share one display. A finished row leaves it, and becomes a line."""
        ranks_by_text: dict[str, list[int]] = defaultdict(list)
        for (rank, _), rows in sorted(self._rows.items()):
            if rows:
                ranks_by_text[_decode(b"\n".join(rows))].append(rank)
        bars = "\n".join(_tagged(ranks, text) for text, ranks in ranks_by_text.items())
        if bars == self._bars:
            return
        is_update = bool(self._bars) or self._bars_position == self._position
        if not is_update:
            self._bars_id = _new_id()
            self._bars_position = self._position
        self._bars = bars
        self._publish(self._bars_id, _as_bundle(bars), is_update)

    def _clear(self, wait: bool) -> None:
        self._flush()
        self._publisher.clear_output(wait)
        self._joinable.clear()
        self._bars = ""
        self._bars_position = -1

    def _publish(self, display_id: str, bundle: str, is_update: bool) -> None:
        self._flush()
        data, metadata = json.loads(bundle)
        transient = {"display_id": display_id}
        try:
            self._publisher.publish(data, metadata, transient=transient, update=is_update)
        except (TypeError, ValueError) as error:  # A rank's bad data must not end the job.
            self._write(STDERR, f"oarlock: the notebook has refused a display ({error!r:.200})")


def _is_unattended(shell: Any) -> bool:
    """A front end that nobody sits at says in each request that it cannot prompt."""
    if not hasattr(shell, "get_parent"):  # This kernel is not ipykernel.
        return False
    request = shell.get_parent() or {}
    return not request.get("content", {}).get("allow_stdin", True)


@functools.lru_cache(maxsize=256)
def _tag(*ranks: int) -> str:
    return f"[{tag_ranks(ranks)}]"


def _tagged(ranks: list[int], text: str) -> str:
    tag = _tag(*ranks) + " "
    return tag + text.replace("\n", "\n" + tag)


def _decode(text: bytes) -> str:
    return _LINK.sub("", text.decode(errors="backslashreplace"))


def _as_bundle(text: str) -> str:
    return json.dumps([{"text/plain": text}, {}])


def _new_id() -> str:
    return os.urandom(16).hex()
