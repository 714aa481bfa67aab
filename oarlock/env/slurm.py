"""What SLURM's variables say."""

import itertools
import math
import re
from collections.abc import Mapping

from oarlock.env.inherited import PLANNED
from oarlock.env.values import MAX_HOSTS

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # such as salloc's shell


def in_allocation(environ: Mapping[str, str]) -> bool:
    """A rank of an oarlock job has inherited these, and they are not about it."""
    return bool(environ.get("SLURM_JOB_ID") and environ.get("SLURM_JOB_NODELIST")) and (
        PLANNED not in environ
    )


def in_step(environ: Mapping[str, str]) -> bool:
    """Whether srun has started this command in other tasks too, unlike what is typed at a --pty."""
    step = environ.get("SLURM_STEP_ID", "")
    ordinary = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return ordinary and not environ.keys() & {"SLURM_PTY_PORT", PLANNED}


def step_name(environ: Mapping[str, str]) -> str:
    return f"slurm-{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"


def step_port(environ: Mapping[str, str]) -> int:
    """One that all tasks arrive at, and that differs between jobs and steps that run together."""
    job, step = (int(environ.get(f"SLURM_{name}_ID") or 0) for name in ("JOB", "STEP"))
    return 20000 + (job * 37 + step) % 9000  # below those that the kernel hands out


def nodes(environ: Mapping[str, str], variable: str) -> list[str]:
    text = environ.get(variable) or environ.get("SLURM_JOB_NODELIST", "")
    try:
        return expand(text)
    except ValueError as error:
        raise ValueError(f"{variable}={text[:100]!r}: {error}") from None


def tasks(environ: Mapping[str, str], variable: str) -> list[int]:
    """For each node, from a form such as 2(x3),1."""
    counts: list[int] = []
    for item in filter(None, environ.get(variable, "").split(",")):
        found = re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,5})\))?", item)
        if not found or len(counts) > MAX_HOSTS:
            raise ValueError(f"{variable} has {item[:100]!r}; expected counts such as 2(x3),1")
        counts += [int(found[1])] * int(found[2] or 1)
    return counts


def expand(text: str) -> list[str]:
    """As `scontrol show hostnames`, which the libraries for it are not: they sort, or are GPL."""
    name = r"(?:[\w.-]|\[[0-9,-]+\])+"
    if not re.fullmatch(rf"{name}(?:,{name})*", text):
        raise ValueError("expected a list such as a,b[001-003,007]")
    names: list[str] = []
    for item in re.findall(name, text):
        parts = re.split(r"\[(.*?)\]", item)
        choices = [_numbers(part) if n % 2 else [part] for n, part in enumerate(parts)]
        if len(names) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(f"a job has at most {MAX_HOSTS} hosts")
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for item in text.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not found or not 0 < len(span) <= MAX_HOSTS - len(numbers):
            raise ValueError(f"[{text[:50]}] is no range of 1 to {MAX_HOSTS} hosts")
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers
