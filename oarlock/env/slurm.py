"""Reads SLURM's variables.

An allocation is the set of nodes that sbatch or salloc has obtained. A step is one srun within an
allocation, and its tasks are the processes that srun starts.
"""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from oarlock.env.inherited import PLANNED
from oarlock.env.values import MAX_HOSTS
from oarlock.errors import SettingError

# SLURM uses the ids from here up for steps that no srun started, such as salloc's shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MOST_DIGITS = 18
# This matches one item of a node list, such as b[001-003,007].
_NODE_PATTERN = r"(?:[\w.-]|\[[0-9,-]+\])+"


class Gpus(NamedTuple):
    """The GPUs that a job has on one node."""

    total: int = 0
    options: tuple[str, ...] = ()  # With these, srun gives all of them to a step.


def in_allocation(environ: Mapping[str, str]) -> bool:
    """Say whether this process may use the nodes of an allocation."""
    if PLANNED in environ:  # A rank of an oarlock job has only inherited SLURM's variables.
        return False
    # For a heterogeneous job, salloc sets only the second.
    node_list = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_JOB_NODELIST_HET_GROUP_0")
    return bool(environ.get("SLURM_JOB_ID") and node_list)


def in_step(environ: Mapping[str, str]) -> bool:
    """Say whether srun has started this command in each task of a step.

    That is not so for a command that was typed into the shell of `srun --pty`.
    """
    if PLANNED in environ or "SLURM_PTY_PORT" in environ:
        return False
    step = environ.get("SLURM_STEP_ID", "")
    return _is_number(step) and int(step) < _FIRST_SPECIAL_STEP


def step_name(environ: Mapping[str, str]) -> str:
    return f"slurm-{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"


def step_port(environ: Mapping[str, str]) -> int:
    """Compute a port that all tasks of a step agree on, and that other steps are unlikely to use.

    The port lies below the range from which the kernel hands out free ports.
    """
    job = _read_id(environ, "SLURM_JOB_ID")
    step = _read_id(environ, "SLURM_STEP_ID")
    return 20000 + (job * 37 + step) % 9000


def count(environ: Mapping[str, str], variable: str) -> int:
    """Return the number in a variable, or 0 if it holds none."""
    text = environ.get(variable, "")
    if _is_number(text):
        return int(text)
    return 0


def nodes(environ: Mapping[str, str], variable: str) -> list[str]:
    """Return the nodes that `variable` lists, or the allocation's nodes if it is unset."""
    text = environ.get(variable) or environ.get("SLURM_JOB_NODELIST", "")
    try:
        return expand(text)
    except SettingError as error:
        raise error.within(f"{variable}={text[:100]!r}") from None


def tasks(environ: Mapping[str, str], variable: str) -> list[int]:
    """Return the number of tasks on each node. For example, '2(x3),1' gives [2, 2, 2, 1]."""
    counts: list[int] = []
    for item in environ.get(variable, "").split(","):
        if not item:
            continue
        match = re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,5})\))?", item)
        if not match or len(counts) > MAX_HOSTS:
            raise SettingError(f"{variable} has {item[:100]!r}", "expected counts such as 2(x3),1")
        repeats = int(match[2] or 1)
        counts += [int(match[1])] * repeats
    return counts


def expand(text: str) -> list[str]:
    """Expand a node list as `scontrol show hostnames` does: 'a,b[08-09]' gives a, b08 and b09.

    The libraries that do this either sort the names, which would change the nodes' order, or are
    under the GPL.
    """
    if not re.fullmatch(rf"{_NODE_PATTERN}(?:,{_NODE_PATTERN})*", text):
        raise SettingError("expected a list such as a,b[001-003,007]")
    names: list[str] = []
    for item in re.findall(_NODE_PATTERN, text):
        choices = []
        for position, part in enumerate(re.split(r"\[(.*?)\]", item)):
            was_in_brackets = position % 2 == 1
            if was_in_brackets:
                choices.append(_expand_ranges(part))
            else:
                choices.append([part])
        if len(names) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise SettingError(f"a job has at most {MAX_HOSTS} hosts")
        names += ["".join(parts) for parts in itertools.product(*choices)]
    return names


def _expand_ranges(text: str) -> list[str]:
    """Expand the text between two brackets, such as '001-003,007'. Leading zeros are kept."""
    problem = f"[{text[:50]}] is no range of 1 to {MAX_HOSTS} hosts"
    numbers: list[str] = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        if not match:
            raise SettingError(problem)
        first = match[1]
        last = match[2] or first
        span = range(int(first), int(last) + 1)
        if not span or len(numbers) + len(span) > MAX_HOSTS:
            raise SettingError(problem)
        numbers += [str(number).zfill(len(first)) for number in span]
    return numbers


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MOST_DIGITS


def _read_id(environ: Mapping[str, str], variable: str) -> int:
    text = environ.get(variable, "").strip() or "0"
    if not _is_number(text):
        problem = f"{variable}={text[:100]!r} is not a whole number"
        raise SettingError(problem, "correct or unset it")
    return int(text)
