"""Lists oarlock's own options. The flags, their help and their variables all come from here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock.env import values
from oarlock.env.hostfile import parse_hosts
from oarlock.errors import SettingError

# A reader turns an option's text into settings by name, or raises SettingError.
Reader = Callable[[str], dict[str, Any]]
# Under this name a reader gives no setting, but says what oarlock will not do for the option.
NOTE = "note"


class Option(NamedTuple):
    """One option of a job, which a user gives as a flag or through one of its variables."""

    name: str  # the flag without its two dashes; a flag with a single dash keeps it
    setting: str  # what it mainly sets; its variables are ignored once that setting has a value
    read: Reader
    variables: tuple[str, ...] = ()
    metavar: str | None = "VALUE"  # None for a switch, which takes no value
    short: str = ""  # a second flag, such as "-n"
    help: str = ""  # empty to leave the option out of --help
    repeatable: bool = False
    overrides: tuple[str, ...] = ()  # the flags that give way to this one if they disagree with it

    @property
    def flag(self) -> str:
        if self.name.startswith("-"):
            return self.name
        return f"--{self.name}"


def sets(setting: str, parse: Callable[[str], Any]) -> Reader:
    """Return a reader that gives one setting the parsed text."""
    return lambda text: {setting: parse(text)}


def _own(
    name: str, parse: Callable[[str], Any], metavar: str | None, help: str, short: str = ""
) -> Option:
    """Build the usual kind of option: `--log-dir` and OARLOCK_LOG_DIR both set `log_dir`."""
    setting = name.replace("-", "_")
    variable = f"OARLOCK_{setting.upper()}"
    return Option(name, setting, sets(setting, parse), (variable,), metavar, short, help)


def _read_device(text: str) -> dict[str, Any]:
    # In a command line for Paddle's launcher, `--device 0,1` is short for `--devices 0,1`.
    if text[:1].isdigit():
        return {"devices": values.words(text)}
    return {"device": values.kind(text)}


def numa_mode(text: str) -> str:
    if text not in ("node", "socket", "exclusive", "core-complex"):
        raise SettingError("expected node, socket, exclusive or core-complex")
    return text


def _record_size(text: str) -> int:
    size = values.size(text)
    if not 16 << 10 <= size <= 1 << 30:
        raise SettingError(
            "expected 16K to 1G", "--log-dir keeps logs of any size", flags=("--log-dir",)
        )
    return size


def _mpi(text: str) -> str:
    if text.lower() not in ("auto", "pmi", "pmix", "none"):
        raise SettingError("expected auto, pmi (MPICH and Intel MPI), pmix (Open MPI) or none")
    return text.lower()


NO_ETCD = SettingError(
    "oarlock needs no etcd",
    "give --master HOST:PORT, and --nnodes MIN:MAX to be elastic",
    flags=("--master", "--nnodes"),
)


def read_master(text: str) -> dict[str, Any]:
    """Read HOST or HOST:PORT. Other launchers put a scheme before it, which is dropped."""
    if text.startswith("etcd://"):
        raise SettingError(*NO_ETCD.args)
    host, port = values.endpoint(text.removeprefix("http://").removeprefix("tcp://"))
    if port is None:
        return {"master_addr": host}
    return {"master_addr": host, "master_port": port}


def read_node_rank(text: str) -> dict[str, Any]:
    """Read a host's place in the job. As in Paddle, -1 asks for any place."""
    node = values.integer(-1, values.MAX_HOSTS - 1)(text)
    if node == -1:
        return {}
    return {"node_rank": node}


OPTIONS = (
    _own(
        "nprocs",
        values.rank_count,
        "N",
        "Ranks on each host. Default: one per GPU, else 1.",
        short="-n",
    ),
    Option(
        "device",
        "device",
        _read_device,
        variables=("OARLOCK_DEVICE",),
        metavar="KIND",
        help="cpu, gpu, mlu, xpu or npu. Default: what is found.",
    ),
    _own("devices", values.words, "IDS", "The accelerators to use, such as 0,2."),
    _own("share-devices", values.boolean, None, "Allow more ranks than accelerators."),
    _own(
        "numa-binding",
        numa_mode,
        "MODE",
        "Bind each rank near its GPU. If in doubt, say node.",
    ),
    Option(
        "module",
        "module",
        sets("module", values.boolean),
        metavar=None,
        short="-m",
        help="Run a module, as python -m does.",
    ),
    Option(
        "env",
        "env",
        sets("env", values.assignment),
        metavar="KEY=VALUE",
        help="Set a variable in every rank. Repeatable.",
        repeatable=True,
    ),
    _own("log-dir", values.path, "DIR", "Also write workerlog.N and outcome.json there."),
    _own("no-record", values.boolean, None, "Keep no record for oarlock logs and report."),
    _own("record-size", _record_size, "SIZE", "The most output that is recorded. Default: 40M."),
    _own("show-ranks", values.ranks, "RANKS", "Print only these ranks' output, such as 0,4-7."),
    _own(
        "preload",
        values.modules,
        "MODULES",
        "Import these once, such as torch, to start faster.",
    ),
    _own("replace-gloo", values.boolean, None, "Give PyTorch the oarlock backend for Gloo."),
    _own("mpi", _mpi, "KIND", "auto, pmi (MPICH), pmix (Open MPI) or none."),
    _own(
        "max-restarts",
        values.restart_count,
        "N",
        "Restart after a failure, up to N times.",
    ),
    _own(
        "grace",
        values.seconds,
        "TIME",
        "How long ranks get to stop. Default: 10s.",
    ),
    _own("timeout", values.positive_seconds, "TIME", "Show all stacks and fail after this long."),
    _own(
        "stall-timeout",
        values.positive_seconds,
        "TIME",
        "The same, after this long without output.",
    ),
    _own(
        "exit-timeout",
        values.positive_seconds,
        "TIME",
        "The same, this long after a rank has finished.",
    ),
    _own(
        "warn-after",
        values.positive_seconds,
        "TIME",
        "Name a rank that is this late. Default: 1m.",
    ),
    _own(
        "collective-timeout",
        values.positive_seconds,
        "TIME",
        "Fail the attempt if a rank is this late.",
    ),
    _own("trace", values.path, "FILE", "Write a timeline of all calls, for Perfetto."),
    _own("no-watch", values.boolean, None, "Do not look at a framework's collective calls."),
    _own("server-num", values.role_count, "N", "Also start N parameter servers."),
    _own("hosts", parse_hosts, "HOSTS", "Start on these over SSH, such as a,b or a:4,b:2."),
    _own("hostfile", values.path, "FILE", "As --hosts, from a file."),
    _own("ssh", values.command, "COMMAND", "What to run for ssh, such as 'ssh -p 2222'."),
    _own(
        "nnodes", values.host_counts, "N|MIN:MAX", "How many hosts the job has; a range is elastic."
    ),
    Option(
        "master",
        "master",
        read_master,
        variables=("OARLOCK_MASTER",),
        metavar="HOST:PORT",
        help="Where the hosts meet.",
    ),
    Option(
        "node-rank",
        "node_rank",
        read_node_rank,
        variables=("OARLOCK_NODE_RANK",),
        metavar="K",
        help="This host's place. Default: by arrival.",
    ),
    _own(
        "interface",
        values.name,
        "NAME",
        "The network interface. Default: toward the master.",
    ),
    _own(
        "join-timeout", values.positive_seconds, "TIME", "How long to wait for hosts. Default: 10m."
    )._replace(overrides=("rdzv-conf",)),
    _own("master-port", values.port_or_any, "PORT", "MASTER_PORT. Default: a free port."),
    _own("job-id", values.job_id, "NAME", "The job's name in oarlock ps. Default: random."),
)
