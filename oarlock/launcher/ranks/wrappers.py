"""Looks inside the ranks' wrappers for another launcher, which their command does not show."""

import contextlib
from collections import defaultdict
from collections.abc import Callable

from oarlock import linux
from oarlock.env import inner_launchers
from oarlock.env.spec import Spec
from oarlock.launcher.ranks.rank import Rank


class WrapperWatcher:
    """Warns once, when two of this host's ranks run a launcher that leaves them unconnected.

    One such rank is not enough, because a wrapper may start the launcher on rank 0 alone.
    """

    def __init__(self, spec: Spec, say: Callable[[str], None]) -> None:
        self._spec = spec
        self._say = say
        self._ranks_by_launcher: dict[str, set[int]] = defaultdict(set)
        self._is_done = (
            spec.host.nprocs < 2
            or inner_launchers.is_python(spec.command[0])
            or bool(inner_launchers.unconnected_by(spec.command, spec.environ, spec.host))
        )

    def on_python_started(self, rank: Rank, pid: int) -> None:
        if self._is_done or not linux.can_list_processes():
            return
        name = self._launcher_above(pid, rank.process.pid)
        if not name:
            return
        self._ranks_by_launcher[name].add(rank.number)
        if len(self._ranks_by_launcher[name]) > 1:
            self._is_done = True
            self._say(inner_launchers.warning(name))

    def _launcher_above(self, pid: int, wrapper_pid: int) -> str:
        """Look at a process and at its ancestors, as far as the rank's wrapper."""
        import psutil

        with contextlib.suppress(psutil.Error, OSError):  # A process may have exited by now.
            python = psutil.Process(linux.pid_in_proc(pid))
            line = [python, *python.parents()]
            pids = [process.pid for process in line]
            wrapper = linux.pid_in_proc(wrapper_pid)
            if wrapper not in pids:  # The process has detached itself.
                return ""
            for process in line[: pids.index(wrapper) + 1]:
                name = inner_launchers.unconnected_by(
                    process.cmdline(), process.environ(), self._spec.host, process.cwd()
                )
                if name:
                    return name
        return ""
