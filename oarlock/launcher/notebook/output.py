"""The kernel's end of a job's output.

The session's thread feeds this, and shows the output as it comes. Only a prompt needs the thread
of a cell, because the kernel reads answers there.
"""

import builtins
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from oarlock import interrupts
from oarlock.env.rank_id import name_rank, tag_ranks
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.notebook.cell import Cell, Updatable
from oarlock.launcher.notebook.floods import FloodGate
from oarlock.launcher.notebook.merging import Item, Line, Merger
from oarlock.launcher.output import messages
from oarlock.launcher.requests import AtPrompt, Request, Typed

_INTERVAL = 0.05  # The notebook is sent output at most once in so many seconds.
# A rank that prompts again within this many seconds of an answer keeps its turn, as in a debugger.
_STEP = 0.5
_FOREVER = float("inf")


class NotebookOutput:
    """`request` sends the agent a request, and `record` returns the name of the job's record."""

    def __init__(
        self,
        shell: Any,
        size: int,
        request: Callable[[Request], None],
        record: Callable[[], str | None],
    ) -> None:
        self._shell = shell
        self._size = size
        self._request = request
        self._record = record
        self._lock = interrupts.DeferringLock()  # An interrupt must not leave a change half made.
        self._reader = messages.MessageReader()
        self._merger = Merger()
        self._updatable: Updatable = {}
        self._shown_at = 0.0
        self._prompts: list[messages.Prompted] = []
        self._prompted_at = 0.0  # There have been prompts since this time.
        self._last_answer = -1, -_FOREVER  # This rank was answered at this time.
        self._attended_at = 0.0
        self._asked: messages.Prompted | None = None  # The notebook is showing this prompt.
        self._announced: set[str] = set()  # The user has been told of these prompts.
        self._gates: dict[int, FloodGate] = {}
        self._cell = Cell(shell, self._updatable)
        self.begin()
        self.expect(None, range(size))

    def begin(self) -> None:
        """From now on, output belongs to the cell that is running."""
        with self._lock:
            if self._merger:
                self.flush()
            if self._cell.has_ended:  # A loop of calls in one cell can be a flood too.
                self._gates = {}
            self.print()
            self._cell = Cell(self._shell, self._updatable)
            self._refuses_prompts = False

    def expect(self, call: int | None, ranks: Collection[int]) -> None:
        """Note that these ranks are about to run a pool's call."""
        with self._lock:
            self._call = call
            self._running = set(ranks)
            self._call_size = len(ranks)

    def has_all_of(self, ranks: Collection[int]) -> bool:
        """Say whether all that these ranks have written in the current call has arrived."""
        return self._running.isdisjoint(ranks)

    def add(self, name: str, data: bytes) -> None:
        """Take what was read from the launcher's pipe, which is empty at its end."""
        now = time.monotonic()
        with self._lock:
            for message in self._reader.feed(data):
                self._take(message, now)

    def tick(self) -> float | None:
        """Show what is due. Return in how many seconds to call again, if there is more."""
        with self._lock:
            now = time.monotonic()
            if now >= self._shown_at + _INTERVAL:
                self._show(now)
                self._announce_prompts(now)
            is_holding = self._merger or any(gate.is_closed for gate in self._gates.values())
            if is_holding or len(self._announced) < len(self._prompts):
                return _INTERVAL
            return None

    def flush(self) -> None:
        """Show all that has arrived, without waiting for other ranks to have the same."""
        with self._lock:
            self._show(_FOREVER)

    def say(self, text: str) -> None:
        """Tell the user something in the cell that is running."""
        self.flush()
        Cell(self._shell, {}).say(f"oarlock: {text}")

    def announce(self, text: str) -> None:
        """Tell the user something in the job's own cell, after the output so far."""
        with self._lock:
            self.flush()
            self._cell.say(f"oarlock: {text}")

    def refuse_prompts(self) -> None:
        """Call this to stop the ranks. An interrupted debugger prompts again, unless refused."""
        with self._lock:
            self._refuses_prompts = True
            self._prompts = []
            self._announced.clear()

    def print(self) -> None:
        """A cell calls this whenever it asks about the job."""
        if self._cell.is_unattended:
            with self._lock:
                self._cell.move_here()

    def attend(self) -> None:
        """A cell calls this often while it waits for the job. It may stay here for a prompt."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._attended_at = time.monotonic()
        with self._lock:
            prompt = self._next_prompt()
        if prompt:
            self._ask(prompt)

    def _take(self, message: messages.Message | bytes, now: float) -> None:
        items: list[Item] = []
        match message:
            case bytes():
                self.flush()
                self._cell.say(message.decode(errors="backslashreplace"))
            case messages.Printed(rank, stream, _, taken_back):
                for line in reversed(taken_back):
                    self._merger.take_back(Line(rank, stream, line))
                items = self._gate(rank).pass_lines(message, now)
            case messages.Displayed(rank):
                items = self._gate(rank).pass_display(message, now)
            case messages.Drawn():
                items = [message]
            case messages.Cleared(rank):
                self._gates.pop(rank, None)  # An empty cell has room again.
                items = [message]
            case messages.Prompted(prompt_id=prompt_id) if self._refuses_prompts:
                self._request(Typed(prompt_id, None))
            case messages.Prompted():
                if not self._prompts:
                    self._prompted_at = now
                self._prompts.append(message)
            case messages.PromptClosed(prompt_id):
                self._forget_prompt(prompt_id)
                asked = self._asked
                if asked and asked.prompt_id == prompt_id:  # A kernel cannot take a prompt back.
                    self.announce(f"{name_rank(asked.rank)} has left its prompt; press Enter")
            case messages.CallEnded(rank, call) if call in (None, self._call):
                items = self._gate(rank).empty()
                items += [messages.Drawn(rank, stream, []) for stream in (STDOUT, STDERR)]
                self._running.discard(rank)
        for item in items:
            self._merger.add(item, now)

    def _gate(self, rank: int) -> FloodGate:
        if rank not in self._gates:
            self._gates[rank] = FloodGate(rank, self._call_size, self._advice)
        return self._gates[rank]

    def _advice(self) -> str:
        if key := self._record():
            return f"; see `oarlock logs {key}`, or keep it all with log_dir="
        return "; log_dir= keeps it all"

    def _show(self, now: float) -> None:
        for gate in self._gates.values():
            for item in gate.reopen(now):
                self._merger.add(item, time.monotonic())
        if groups := list(self._merger.take(now, self._running or range(self._size))):
            self._cell.show(groups)
        self._shown_at = time.monotonic()

    def _next_prompt(self) -> messages.Prompted | None:
        last_rank, answered_at = self._last_answer
        for prompt in self._prompts:
            if prompt.rank == last_rank:
                return prompt
        # The last rank may be about to prompt again, or to fail. A lower one may be about to come.
        now = time.monotonic()
        are_all_here = len(self._prompts) >= len(self._running)
        if now < answered_at + _STEP or (now < self._prompted_at + _STEP and not are_all_here):
            return None
        return min(self._prompts, default=None)

    def _ask(self, prompt: messages.Prompted) -> None:
        import getpass

        self.flush()
        text = prompt.text
        if name_rank(prompt.rank) not in text:
            text = f"[{tag_ranks([prompt.rank])}] {text}"
        line = None
        try:
            self._asked = prompt
            self._request(AtPrompt(True))
            if prompt.is_secret:
                line = getpass.getpass(text)
            else:
                line = builtins.input(text)
        except (EOFError, NotImplementedError):  # The second says that the front end cannot ask.
            pass
        finally:
            self._attended_at = time.monotonic()
            self._asked = None
            self._request(AtPrompt(False))
        with self._lock:
            self._forget_prompt(prompt.prompt_id)
            self._last_answer = prompt.rank, time.monotonic()
        self._request(Typed(prompt.prompt_id, line))

    def _forget_prompt(self, prompt_id: str) -> None:
        self._prompts = [each for each in self._prompts if each.prompt_id != prompt_id]
        self._announced.discard(prompt_id)

    def _announce_prompts(self, now: float) -> None:
        """Say that a rank is stuck at a prompt, if no cell is there to show it."""
        # A call that prompts at once may do so before its cell has begun to wait.
        if self._asked or now < max(self._attended_at, self._prompted_at) + 2 * _STEP:
            return
        for prompt in self._prompts:
            if prompt.prompt_id not in self._announced:
                self._announced.add(prompt.prompt_id)
                who = name_rank(prompt.rank)
                self.announce(f"{who} is at a prompt; to answer, wait for it in a cell")
