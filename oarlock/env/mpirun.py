"""Takes a command line that was written for the mpirun of Open MPI, MPICH or Intel MPI.

The flags that Click can parse are in `migration.py`. This deals with the rest before Click sees
them, as it would cut `-map-by` into `-m`, `-a` and so on.
"""

import re
from collections.abc import Callable, Sequence

from oarlock.errors import SettingError
from oarlock.text import printable

# Each of these is followed by a name and a value, and sets a variable with this prefix.
_PREFIX_FOR_FLAG = {
    "--mca": "OMPI_MCA_",
    "-mca": "OMPI_MCA_",
    "--gmca": "OMPI_MCA_",
    "-gmca": "OMPI_MCA_",
    "--pmixmca": "PMIX_MCA_",
    "-genv": "",
    "-env": "",
}
# mpirun accepts these with one dash or two.
_ADVICE = {
    "map-by rank-by rankfile rf bynode byslot bycore npersocket pernode perhost rr grr nolocal": (
        "ranks are numbered host by host; give their counts with -n, or with --hosts a:4,b:2"
    ),
    "bind-to-core bind-to-socket binding membind cpu-set cpu-list cpus-per-proc cpus-per-rank "
    "report-bindings use-hwthread-cpus": "drop it, or bind ranks with --numa-binding",
    "wdir wd path": "change to that folder first; the ranks start where oarlock does",
    "output-filename output outfile-pattern errfile-pattern": "use --log-dir",
    "l prepend-rank prepend-pattern label tag-output oversubscribe allow-run-as-root genvall "
    "envall": "drop it: oarlock does that anyway",
    "timestamp-output merge-stderr-to-stdout q quiet v verbose nooversubscribe": "drop it",
    "genvlist envlist genvnone envnone": "use --env KEY=VALUE; exported variables need nothing",
    "launcher launcher-exec bootstrap bootstrap-exec rmk launch-agent prtemca": (
        "oarlock starts hosts by srun in a SLURM allocation, and otherwise by --ssh"
    ),
    "prefix": "drop it: every host gets this one's variables, such as PATH",
    "iface": "use --interface",
    "display display-map display-allocation print-rank-map": "oarlock env shows the ranks' places",
    "get-stack-traces report-state-on-timeout": "drop it: --timeout shows the stacks",
    "stdin s": "drop it: rank 0 has stdin",
    "app configfile": "all ranks run one command; let a wrapper script choose by $RANK",
    "c N": "-n counts the ranks of each host",
    "usize with-ft tune am": "oarlock does not serve that; use the MPI's own mpirun",
    "xterm gdb debug": "use breakpoint(), or oarlock stacks",
}


def translate(args: Sequence[str], takes_value: Callable[[str], bool | None]) -> list[str]:
    """Rewrite the flags before the script, or raise SettingError for one that must be replaced.

    `takes_value` says whether a flag does, or returns None if the command has no such flag.
    """
    done: list[str] = []
    rest = list(args)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        if word in _PREFIX_FOR_FLAG:
            if len(rest) < 2:
                raise SettingError(f"{word} needs a name and a value", "or use --env KEY=VALUE")
            name = _PREFIX_FOR_FLAG[word] + rest.pop(0)
            if "=" not in name:  # Intel MPI also takes both in one word.
                name += f"={rest.pop(0)}"
            done += ["--env", name]
            continue
        needs_value = takes_value(flag)
        if needs_value is None:
            _refuse_if_foreign(flag, takes_value)
            needs_value = bool(re.fullmatch(r"-m[nrt]", flag))
        if needs_value and equals:  # Click would read `-t=3` as `-t "=3"`, unlike argparse.
            done += [flag, value]
        elif needs_value and rest:
            done += [word, rest.pop(0)]
        else:
            done.append(word)
    return done + rest


def _refuse_if_foreign(flag: str, takes_value: Callable[[str], bool | None]) -> None:
    """Leave to Click what it will parse or name correctly, such as `-n4` and `--log-dirr`."""
    for names, advice in _ADVICE.items():
        if flag.lstrip("-") in names.split():
            raise SettingError(f"{flag} is a flag of mpirun's", advice)
    # A short flag may have its value attached, as in `-n4` and `-Hnode1:4`.
    if flag.startswith("--") or re.fullmatch(r"-m?[nrt]?([0-9].*)?|-[Hfx].*[0-9:,./].*", flag):
        return
    fix = "see oarlock launch --help"
    if takes_value(f"-{flag}") is not None:
        fix = f"write it with two dashes, as -{flag}"
    raise SettingError(f"there is no option {printable(flag)}", fix)
