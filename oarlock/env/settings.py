"""Settle each setting: from its flag, else its variable. Remembers which, for messages."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.env.kinds import CPU
from oarlock.env.migration import MPIRUN, PADDLE, TORCHRUN
from oarlock.env.options import OPTIONS, Option

_ALL = (*OPTIONS, *PADDLE, *TORCHRUN, *MPIRUN)  # also the order in which variables are consulted
FLAGS = {option.name: option for option in reversed(_ALL)}
VARIABLES = frozenset(name for option in _ALL for name in option.variables)


def full_name(spelling: str) -> str:
    """A flag's name from any spelling: with underscores, or cut short as argparse allows."""
    name = spelling.replace("_", "-")
    # Only the other launchers' flags can be cut short, so a new option never breaks a command.
    longer = [option for option in (*TORCHRUN, *PADDLE) if option.name.startswith(name)]
    clear = len({option.setting for option in longer}) == 1 and len(name) > 2
    return longer[0].name if clear and name not in FLAGS else name


class Settings:
    def __init__(self, flags: Iterable[tuple[str, str]], environ: Mapping[str, str]) -> None:
        """`flags` are pairs of a name in FLAGS and the text that was given for it."""
        self._values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self._given: set[str] = set()  # what the flags have settled, even if to the default
        self.env: dict[str, str] = {}
        for name, text in flags:
            self._take_flag(FLAGS[name], text)
        if self.get("device") == CPU:
            self._given.add("devices")
        for option in _ALL:
            for variable in option.variables:
                if environ.get(variable) and option.setting not in {*self._given, *self.sources}:
                    source = f"{variable}={shlex.quote(environ[variable])}"
                    for setting, value in self._read(option, environ[variable], source).items():
                        self._values.setdefault(setting, value)
                        self.sources.setdefault(setting, source)

    def get(self, setting: str, default: Any = None) -> Any:
        return self._values.get(setting, default)

    def _take_flag(self, option: Option, text: str) -> None:
        source = option.short if option.short and option.help else option.flag
        source += f" {shlex.quote(text)}" if option.metavar else ""
        found = self._read(option, text, source)
        if option.repeatable:
            self.env.update(found.values())
            return
        for setting, value in found.items():
            if self._values.setdefault(setting, value) != value:
                raise ValueError(f"{source} disagrees with {self.sources[setting]}; give only one")
            self.sources[setting] = source
        self._given.add(option.setting)

    @staticmethod
    def _read(option: Option, text: str, source: str) -> dict[str, Any]:
        try:
            return option.read(text)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
