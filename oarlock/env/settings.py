"""Decides each setting from its flag, or else from its variable, and remembers which it was.

An option is something that a user gives, and a setting is a value that follows from it. Several
options may lead to one setting: `-n 2` and `--nproc-per-node 2` both set `nprocs`.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.env import values
from oarlock.env.kinds import CPU
from oarlock.env.migration import IGNORED_IF_STANDALONE, MPIRUN, PADDLE, TORCHRUN
from oarlock.env.options import NOTE, OPTIONS, Option
from oarlock.env.source import Source
from oarlock.errors import SettingError
from oarlock.text import printable

# An earlier option wins over a later one, both for its flag's name and for its variables.
_ALL = (*OPTIONS, *PADDLE, *TORCHRUN, *MPIRUN)
FLAGS = {option.name: option for option in reversed(_ALL)}
VARIABLES = frozenset(name for option in _ALL for name in option.variables)


def full_name(spelling: str) -> str:
    """Return the name in FLAGS of a flag that has underscores, or is cut short as in argparse."""
    name = spelling.replace("_", "-")
    if name in FLAGS or len(name) == 1:
        return name
    # Only the other launchers' flags can be cut short, so a new option never breaks a command.
    # A launcher for which the spelling is ambiguous would refuse it, so it has no say.
    meanings = {}
    for launcher in (PADDLE, TORCHRUN):
        candidates = [option for option in launcher if option.name.startswith(name)]
        if len({option.setting for option in candidates}) == 1:
            meanings[candidates[0].setting] = candidates[0].name
    if len(meanings) == 1:
        return meanings.popitem()[1]
    return name


class Settings:
    """The values that flags and variables have set. Defaults are left to whoever reads them."""

    def __init__(self, flags: Iterable[tuple[str, str]], environ: Mapping[str, str]) -> None:
        """Read `flags`, which are pairs of a name in FLAGS and its text, and then `environ`."""
        self.sources: dict[str, Source] = {}
        self.env: dict[str, str] = {}  # the assignments of --env
        self.notes: list[str] = []  # what the user asked for and will not get
        self._values: dict[str, Any] = {}
        # A flag hides its setting's variables even if it sets nothing, as `--rank -1` does.
        self._decided_by_flags: set[str] = set()
        flags = list(flags)
        self.is_standalone = _is_standalone(dict(flags), environ)
        # A flag that overrides others is taken after them, wherever it was typed.
        for name, text in sorted(flags, key=lambda flag: bool(FLAGS[flag[0]].overrides)):
            if not self._is_ignored(name, text):
                self._take_flag(FLAGS[name], text)
        if self.get("device") == CPU:
            self._decided_by_flags.add("devices")
        for option in _ALL:
            for variable in option.variables:
                text = environ.get(variable, "")
                if text and not self._is_ignored(option.name, text):
                    self._take_variable(option, variable, text)

    def get(self, setting: str, default: Any = None) -> Any:
        return self._values.get(setting, default)

    @property
    def is_dynamic(self) -> bool:
        """True if torchrun would choose the node ranks, MASTER_ADDR and MASTER_PORT by itself."""
        return self.is_standalone or self.get("rdzv_backend", "static") != "static"

    def is_from_flag(self, setting: str) -> bool:
        return setting in self.sources and self.sources[setting].kind == "flag"

    def note(self, source: Source, text: str) -> None:
        """Tell the user what oarlock will not do for a flag or a variable, in one line."""
        self.notes.append(printable(f"note: {source}: {text}"))

    def derive(self, setting: str, value: Any, source: Source) -> None:
        """Give a setting the value that follows from another one's."""
        self._values[setting] = value
        self.sources[setting] = source

    def _is_ignored(self, name: str, text: str) -> bool:
        """Say whether --standalone leaves no use for an option. It fits any range from 1 host."""
        is_range_from_one = name == "nnodes" and text.startswith("1:")
        return self.is_standalone and (name in IGNORED_IF_STANDALONE or is_range_from_one)

    def _take_flag(self, option: Option, text: str) -> None:
        source = _flag_source(option, text)
        found = self._read(option, text, source)
        if option.repeatable:
            self.env.update(found.values())
            return
        for setting, value in found.items():
            if setting in self._values and self._values[setting] != value:
                earlier = self.sources[setting]
                if earlier.option not in option.overrides:
                    raise source.conflict(earlier, "give only one")
                self.note(earlier, f"{source} overrides it")
            self._values[setting] = value
            self.sources[setting] = source
        self._decided_by_flags.add(option.setting)

    def _take_variable(self, option: Option, variable: str, text: str) -> None:
        if option.setting in self._decided_by_flags or option.setting in self.sources:
            return
        source = Source("variable", variable, text, option.name)
        for setting, value in self._read(option, text, source).items():
            self._values.setdefault(setting, value)
            self.sources.setdefault(setting, source)

    def _read(self, option: Option, text: str, source: Source) -> dict[str, Any]:
        """Turn an option's text into settings. An error names the source of the text."""
        try:
            found = option.read(text)
        except SettingError as error:
            raise source.error(error.problem, error.fix, error.flags) from None
        if not _suits_the_system(text):
            shown = source._replace(text=printable(text))
            raise shown.error("it has a character that no path, argument or variable can hold")
        if NOTE in found:
            self.note(source, found.pop(NOTE))
        return found


def _is_standalone(flags: Mapping[str, str], environ: Mapping[str, str]) -> bool:
    """Say whether the job has torchrun's --standalone. Its variable gives way to --nnodes."""
    text = flags.get("standalone", "")
    if not text and "nnodes" not in flags:
        text = environ.get("PET_STANDALONE", "")
    return text.strip().lower() in values.ON


def _flag_source(option: Option, text: str) -> Source:
    # Messages use a short flag only if --help shows it.
    name = option.flag
    if option.short and option.help:
        name = option.short
    if option.metavar is None:
        return Source("flag", name, None, option.name)
    return Source("flag", name, text, option.name)


def _suits_the_system(text: str) -> bool:
    """Say whether a system call accepts this text. Only spawn() can give text that fails."""
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False
