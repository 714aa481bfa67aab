"""oarlock's own options. The command line, its help and the variables all come from this table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock.env import values
from oarlock.env.hostfile import parse_hosts


class Option(NamedTuple):
    name: str  # the flag without its two dashes; one that has a single dash keeps it
    setting: str  # what it mainly sets; once that is set, its variables are not consulted
    read: Callable[[str], dict[str, Any]]  # from its text to settings; ValueError refuses it
    variables: tuple[str, ...] = ()
    metavar: str | None = "VALUE"  # None for a switch
    short: str = ""
    help: str = ""  # without one it is left out of --help
    repeatable: bool = False

    @property
    def flag(self) -> str:
        return self.name if self.name.startswith("-") else f"--{self.name}"


def sets(setting: str, parse: Callable[[str], Any]) -> Callable[[str], dict[str, Any]]:
    return lambda text: {setting: parse(text)}


def _own(
    name: str, parse: Callable[[str], Any], metavar: str | None, help: str, short: str = ""
) -> Option:
    setting = name.replace("-", "_")
    return Option(
        name, setting, sets(setting, parse), (f"OARLOCK_{setting.upper()}",), metavar, short, help
    )


def _device(text: str) -> dict[str, Any]:
    # In a command line for Paddle's launcher, --device 0,1 is short for --devices.
    return {"devices": values.words(text)} if text[:1].isdigit() else {"device": values.kind(text)}


NO_ETCD = "oarlock needs no etcd; give --master HOST:PORT, and --nnodes MIN:MAX to be elastic"


def read_master(text: str) -> dict[str, Any]:
    if text.startswith("etcd://"):
        raise ValueError(NO_ETCD)
    host, port = values.endpoint(text.removeprefix("http://").removeprefix("tcp://"))
    return {"master_addr": host} | ({"master_port": port} if port else {})


def read_node_rank(text: str) -> dict[str, Any]:
    node = values.integer(-1, values.MAX_HOSTS - 1)(text)
    return {"node_rank": node} if node >= 0 else {}  # -1 is Paddle's "any"


OPTIONS = (
    _own(
        "nprocs",
        values.rank_count,
        "N",
        "Ranks on each host. Default: one per accelerator, else 1.",
        "-n",
    ),
    Option(
        "device",
        "device",
        _device,
        ("OARLOCK_DEVICE",),
        "KIND",
        "",
        "cpu, gpu, mlu, xpu or npu. Default: the first accelerator found, else cpu.",
    ),
    _own("devices", values.words, "IDS", "The accelerators to use, such as 0,2."),
    _own("share-devices", values.boolean, None, "Allow more ranks than accelerators."),
    Option(
        "module",
        "module",
        sets("module", values.boolean),
        (),
        None,
        "-m",
        "Run a module, as python -m does.",
    ),
    Option(
        "env",
        "env",
        sets("env", values.assignment),
        (),
        "KEY=VALUE",
        "",
        "Set a variable in every rank. Repeatable.",
        repeatable=True,
    ),
    _own("log-dir", values.path, "DIR", "Also write workerlog.N and outcome.json there."),
    _own("show-ranks", values.ranks, "RANKS", "Print only these ranks' output, such as 0,4-7."),
    _own(
        "preload",
        values.modules,
        "MODULES",
        "Import these once and fork the ranks, such as torch or transformers:Trainer.",
    ),
    _own(
        "max-restarts",
        values.restart_count,
        "N",
        "Restart all ranks after a failure, up to N times.",
    ),
    _own(
        "grace",
        values.seconds,
        "TIME",
        "How long ranks get to stop before they are killed. Default: 10s.",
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
        "The same, this long after the first rank has finished.",
    ),
    _own("server-num", values.role_count, "N", "Also start N parameter servers."),
    _own("hosts", parse_hosts, "HOSTS", "Start on these over SSH, such as a,b or a:4,b:2."),
    _own("hostfile", values.path, "FILE", "The same, from a file."),
    _own("ssh", values.command, "COMMAND", "What to run for ssh, such as 'ssh -p 2222'."),
    _own(
        "nnodes", values.host_counts, "N|MIN:MAX", "How many hosts the job has; a range is elastic."
    ),
    Option(
        "master",
        "master",
        read_master,
        ("OARLOCK_MASTER",),
        "HOST:PORT",
        help="Where the hosts meet.",
    ),
    Option(
        "node-rank",
        "node_rank",
        read_node_rank,
        ("OARLOCK_NODE_RANK",),
        "K",
        help="This host's place. Default: by arrival.",
    ),
    _own(
        "interface",
        values.name,
        "NAME",
        "The network interface. Default: the one that leads to the master.",
    ),
    _own(
        "join-timeout", values.positive_seconds, "TIME", "How long to wait for hosts. Default: 10m."
    ),
    _own("master-port", values.port_or_any, "PORT", "MASTER_PORT. Default: a free port."),
    _own("job-id", values.name, "NAME", "The job's name in oarlock ps. Default: random."),
)
