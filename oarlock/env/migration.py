"""Lists the options of torchrun, Paddle's launcher and mpirun.

Each is translated into oarlock's settings if it can be. Otherwise it is ignored if the job computes
the same without it, with a note if the user would miss something. Only the rest are refused.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from oarlock.env import values
from oarlock.env.hostfile import parse_hosts
from oarlock.env.kinds import ACCELERATORS, CPU, KINDS, Kind
from oarlock.env.options import (
    NO_ETCD,
    NOTE,
    Option,
    Reader,
    numa_mode,
    read_master,
    read_node_rank,
    sets,
)
from oarlock.errors import SettingError

_TWO_ROLES = SettingError(
    "a parameter-server job has only --server-num servers and -n trainers",
    "drop it",
    flags=("--server-num", "-n"),
)
_NO_PLANNER = SettingError(
    "oarlock does not search for a parallel layout",
    "choose one with -n and --devices",
    flags=("-n", "--devices"),
)
_HANDLED_SIGNALS = {"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"}
# These keys of --rdzv-conf are durations. Of two with one setting, the later one wins.
_SETTING_FOR_TIMEOUT = {
    "timeout": "join_timeout",
    "join_timeout": "join_timeout",
    "read_timeout": "least_join_timeout",  # torchrun waits this long for the master to appear.
    "last_call_timeout": "last_call",
}


def _refused_with(error: SettingError, unless: tuple[str, ...] = ()) -> Reader:
    """Return a reader that raises a copy of `error`.

    The values in `unless` ask for what oarlock does anyway, so they pass and set nothing.
    """

    def read(text: str) -> dict[str, Any]:
        if text.strip().lower() not in unless:
            raise SettingError(*error.args)
        return {}

    return read


def _refused(advice: str, *flags: str, unless: tuple[str, ...] = ()) -> Reader:
    """Return a reader that refuses with one line of advice, which names `flags`."""
    return _refused_with(SettingError(advice, flags=flags), unless)


def _ignored(note: str = "", unless: tuple[str, ...] = ()) -> Reader:
    """Return a reader that sets nothing. It gives the `note`, except for the values in `unless`."""

    def read(text: str) -> dict[str, Any]:
        if note and text.strip().lower() not in unless:
            return {NOTE: note}
        return {}

    return read


def _unless_empty(read: Reader) -> Reader:
    """Let an option be empty, as it is when a shell script fills it from an unset variable."""

    def read_if_given(text: str) -> dict[str, Any]:
        if not text.strip():
            return {}
        return read(text)

    return read_if_given


def _nproc_per_node(text: str) -> dict[str, Any]:
    """Read a count, 'auto' or a kind of device. The last two ask for a rank on each device."""
    if text in KINDS:
        return {"device": KINDS[text], "nprocs": "all"}
    if text == "auto":
        return {"nprocs": "all"}
    return {"nprocs": values.rank_count(text)}


def _ips(text: str) -> dict[str, Any]:
    """Read Paddle's list of hosts. A list of one only gives this host's address."""
    hosts = tuple(map(values.host, values.words(text)))
    if len(set(hosts)) < len(hosts):
        fix = "list it once, and set its ranks with -n"
        raise SettingError("a host is listed twice", fix, flags=("-n",))
    if len(hosts) == 1:
        return {"address": hosts[0]}
    return {"ips": hosts}


def _own_address(text: str) -> str:
    """Parse Paddle's --host. A value that is no single host was probably meant for mpirun."""
    try:
        return values.host(text)
    except SettingError as error:
        fix = "mpirun's --host is --hosts here"
        raise SettingError(error.problem, fix, flags=("--host", "--hosts")) from None


def _hosts_of_endpoints(text: str) -> dict[str, Any]:
    """Read a list of endpoints as the list of their hosts, if there are several."""
    endpoints = map(values.endpoint, values.words(text))
    hosts = tuple(dict.fromkeys(address for address, _ in endpoints))
    if len(hosts) == 1:
        return {}
    return {"ips": hosts}


def _rdzv_backend(text: str) -> dict[str, Any]:
    if text not in ("static", "c10d", "etcd", "etcd-v2"):
        raise SettingError("expected static or c10d")
    return {"rdzv_backend": text}


def _rdzv_endpoint(text: str) -> dict[str, Any]:
    # torchrun takes what follows the last colon for the port, so IPv6 needs no brackets.
    if re.fullmatch(r"[0-9A-Fa-f]*:[0-9A-Fa-f:]*:[0-9]+", text):
        address, _, port = text.rpartition(":")
        text = f"[{address}]:{port}"
    return read_master(text)


def _rdzv_conf(text: str) -> dict[str, Any]:
    """Read the keys that have a meaning here, and note any others."""
    given = {}
    for item in values.words(text):
        key, _, value = map(str.strip, item.partition("="))
        if not key or not value:
            raise SettingError("expected KEY=VALUE pairs, such as join_timeout=900")
        given[key] = value
    found: dict[str, Any] = {}
    for key, setting in _SETTING_FOR_TIMEOUT.items():
        if key in given:
            found[setting] = _rdzv_seconds(given.pop(key))
    if "is_host" in given:
        found["is_host"] = values.boolean(given.pop("is_host"))
    if given:
        found[NOTE] = f"oarlock's rendezvous has no {' or '.join(given)}"
    return found


def _rdzv_seconds(text: str) -> float:
    # People write a row of nines to say "for ever".
    if re.fullmatch(r"[0-9]+", text) and float(text) > values.LONGEST_DURATION:
        return values.LONGEST_DURATION
    return values.positive_seconds(text)


def _signals_to_handle(text: str) -> dict[str, Any]:
    others = [name for name in values.words(text) if name not in _HANDLED_SIGNALS]
    if others:
        return {NOTE: f"oarlock does not pass {' or '.join(others)} on to the ranks"}
    return {}


def _standalone(text: str) -> dict[str, Any]:
    if values.boolean(text):
        return {"nnodes": (1, 1)}
    return {}


def _run_mode(text: str) -> dict[str, Any]:
    if text.lower() not in ("collective", "ps", "rpc"):
        raise SettingError("expected collective, ps or rpc")
    return {"run_mode": text.lower()}


def _trainer_num(text: str) -> dict[str, Any]:
    return {"nprocs": values.role_count(text), "run_mode": "ps"}


def _devices_of(kind: Kind) -> Reader:
    return lambda text: {"device": kind, "devices": values.words(text)}


def _backend(text: str) -> dict[str, Any]:
    """Read the name of a collective library as the kind of device that it serves."""
    if text == "auto":
        return {}
    if text == "xccl":
        fix = "say --device mlu or --device npu"
        raise SettingError("it serves several kinds of device", fix, flags=("--device",))
    kinds = {kind.backend: kind for kind in (CPU, *ACCELERATORS)}
    kinds["cncl"] = KINDS["mlu"]
    if text not in kinds:
        problem = f"expected auto, {', '.join(kinds)}"
        raise SettingError(problem, "or choose a kind with --device", flags=("--device",))
    return {"device": kinds[text]}


def _streams(text: str) -> dict[int | None, int]:
    """Parse torchrun's '3' or '0:1,1:2' into streams by local rank.

    The key None stands for all ranks. A value is 1 for stdout, 2 for stderr or 3 for both.
    """
    streams: dict[int | None, int] = {}
    try:
        for item in values.words(text):
            rank, _, bits = item.rpartition(":")
            key = None
            if rank:
                key = int(rank)
            streams[key] = values.integer(0, 3)(bits)
    except ValueError:
        raise SettingError("expected 0 to 3, or RANK:STREAMS pairs such as 0:1,1:3") from None
    return streams


def _exported(text: str) -> dict[str, Any]:
    """Read mpirun's -x. A name alone asks to pass a variable on, which oarlock does anyway."""
    if "=" not in text:
        return {}
    return {"env": values.assignment(text)}


def _torchrun(
    name: str, read: Reader, setting: str = "", short: str = "", metavar: str | None = "VALUE"
) -> Option:
    """Build an option of torchrun. Each has a variable, such as PET_NNODES for --nnodes."""
    variable = f"PET_{name.replace('-', '_').upper()}"
    return Option(name, setting or name, read, (variable,), metavar, short)


def _paddle(name: str, read: Reader, setting: str = "", variable: str = "") -> Option:
    """Build an option of Paddle's launcher. Its `variable`, if any, is given without PADDLE_."""
    if not variable:
        return Option(name, setting or name, read)
    return Option(name, setting or name, read, (f"PADDLE_{variable}",))


def _alias(
    build: Callable[..., Option], name: str, setting: str, parse: Callable[[str], Any], **more: Any
) -> Option:
    """Build an option that only gives one of oarlock's settings another name."""
    return build(name, sets(setting, parse), setting, **more)


def _optional_alias(
    build: Callable[..., Option], name: str, setting: str, parse: Callable[[str], Any], **more: Any
) -> Option:
    """Build an alias whose value may be empty, which leaves the setting at its default."""
    return build(name, _unless_empty(sets(setting, parse)), setting, **more)


def _paddle_device_lists() -> Iterator[Option]:
    """Yield --gpus and --selected-gpus, and the like for every other accelerator."""
    for kind in ACCELERATORS:
        for name in (f"{kind.name}s", f"selected-{kind.name}s"):
            yield _paddle(name, _unless_empty(_devices_of(kind)), "devices")


def _each(
    names: str, read: Reader, metavar: str | None = "VALUE", setting: str = ""
) -> list[Option]:
    """Build an option with no variable for each of the space-separated `names`."""
    return [Option(name, setting or name, read, metavar=metavar) for name in names.split()]


_no_filters = _ignored("oarlock writes no filtered logs, so use grep on its output", unless=("",))
_no_elastic = _ignored("oarlock recovers by --max-restarts and --nnodes MIN:MAX", unless=("-1",))

TORCHRUN = (
    _alias(_torchrun, "nnodes", "nnodes", values.host_counts),
    _alias(_torchrun, "module", "module", values.boolean, metavar=None),
    _torchrun("nproc-per-node", _nproc_per_node, "nprocs"),
    _torchrun("node-rank", read_node_rank, "node_rank"),
    _torchrun("standalone", _standalone, "nnodes", metavar=None),
    _torchrun("rdzv-backend", _unless_empty(_rdzv_backend), "rdzv_backend"),
    _torchrun("rdzv-endpoint", _unless_empty(_rdzv_endpoint))._replace(
        overrides=("master-addr", "master-port")
    ),
    _torchrun("rdzv-conf", _unless_empty(_rdzv_conf)),
    _torchrun("monitor-interval", _ignored()),  # oarlock notices an exit at once.
    _torchrun("start-method", _ignored()),  # torchrun itself uses it only with --run-path.
    _torchrun("signals-to-handle", _unless_empty(_signals_to_handle)),
    _optional_alias(_torchrun, "numa-binding", "numa_binding", numa_mode),
    _torchrun("logs-specs", _ignored("oarlock's logs go to --log-dir", unless=("default",))),
    _torchrun(
        "event-log-handler",
        _ignored("oarlock has no such handlers, but --log-dir keeps an outcome", unless=("null",)),
    ),
    _torchrun(
        "exit-barrier-timeout", _ignored("oarlock waits for all hosts, up to --exit-timeout")
    ),
    _torchrun("log-line-prefix-template", _unless_empty(_ignored("each line has its rank's tag"))),
    _torchrun("duplicate-stdout-filters", _no_filters),
    _torchrun("duplicate-stderr-filters", _no_filters),
    _optional_alias(_torchrun, "master-addr", "master_addr", values.host),
    _alias(_torchrun, "master-port", "master_port", values.port_or_any),
    _optional_alias(_torchrun, "local-addr", "address", values.host),
    _optional_alias(_torchrun, "rdzv-id", "job_id", values.job_id),
    _optional_alias(_torchrun, "role", "role", values.name),
    _alias(_torchrun, "max-restarts", "max_restarts", values.restart_count),
    _alias(_torchrun, "shutdown-timeout", "grace", values.seconds),
    _optional_alias(_torchrun, "log-dir", "log_dir", values.path),
    _optional_alias(_torchrun, "local-ranks-filter", "show_local", values.ranks),
    _alias(_torchrun, "redirects", "redirects", _streams, short="-r"),
    _alias(_torchrun, "tee", "tee", _streams, short="-t"),
    _alias(_torchrun, "no-python", "no_python", values.boolean, metavar=None),
    _alias(_torchrun, "run-path", "run_path", values.boolean, metavar=None),
    _alias(_torchrun, "virtual-local-rank", "isolate_devices", values.boolean, metavar=None),
    # This one is from torch.distributed.launch. Ranks always have LOCAL_RANK as a variable.
    Option("use-env", "use-env", _refused("", unless=("true",)), metavar=None),
    Option(
        "shutdown-timeout",
        "grace",
        sets("grace", values.seconds),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT",),
    ),
)

# torchrun does not look at these if it has --standalone.
IGNORED_IF_STANDALONE = ("rdzv-backend", "rdzv-endpoint", "master-addr", "node-rank")

PADDLE = (
    _alias(_paddle, "nnodes", "nnodes", values.host_counts, variable="NNODES"),
    _paddle("nproc-per-node", _nproc_per_node, "nprocs", "NPROC_PER_NODE"),
    _paddle("rank", read_node_rank, "node_rank", "RANK"),
    _paddle("master", read_master, variable="MASTER"),
    _paddle("ips", _unless_empty(_ips), "ips", "IPS"),
    _paddle("backend", _backend),
    _paddle("run-mode", _run_mode, "run_mode", "RUN_MODE"),
    _paddle("log-level", _ignored(), variable="LOG_LEVEL"),  # It is for the launcher's own log.
    _paddle("legacy", _ignored()),
    _paddle(
        "sort-ip",
        _ignored("the hosts are in order of --node-rank, or else of arrival", unless=values.OFF),
        variable="SORT_IP",
    ),
    _paddle(
        "enable-gpu-log",
        _ignored("oarlock writes no such log, but oarlock ps shows GPU memory", unless=values.OFF),
    ),
    _paddle("elastic-level", _no_elastic, variable="ELASTIC_LEVEL"),
    _paddle("elastic-timeout", _no_elastic, variable="ELASTIC_TIMEOUT"),
    _paddle("auto-parallel-config", _refused_with(_NO_PLANNER), variable="AUTO_PARALLEL_CONFIG"),
    _paddle(
        "auto-cluster-config",
        _refused_with(_NO_PLANNER, unless=values.OFF),
        variable="AUTO_CLUSTER",
    ),
    _paddle("enable-auto-mapping", _refused_with(_NO_PLANNER, unless=values.OFF)),
    _alias(_paddle, "with-gloo", "with_gloo", values.integer(0, 2)),
    _alias(_paddle, "gloo-port", "gloo_port", values.port_or_any, variable="GLOO_PORT"),
    _alias(_paddle, "http-port", "gloo_port", values.port_or_any),
    _alias(_paddle, "server-num", "server_num", values.role_count, variable="SERVER_NUM"),
    _paddle("trainer-num", _trainer_num, "nprocs", "TRAINER_NUM"),
    _paddle("worker-num", _trainer_num, "nprocs"),
    _optional_alias(_paddle, "servers", "servers", values.endpoints, variable="SERVERS_ENDPOINTS"),
    _optional_alias(
        _paddle, "trainers", "trainers", values.endpoints, variable="TRAINERS_ENDPOINTS"
    ),
    _optional_alias(_paddle, "workers", "trainers", values.endpoints),
    _alias(_paddle, "host", "address", _own_address),
    _optional_alias(_paddle, "devices", "devices", values.words, variable="DEVICES"),
    _alias(_paddle, "job-id", "job_id", values.job_id, variable="JOB_ID"),
    _alias(_paddle, "log-dir", "log_dir", values.path, variable="LOG_DIR"),
    _alias(_paddle, "log-overwrite", "log_overwrite", values.boolean, variable="LOG_OVERWRITE"),
    _alias(_paddle, "start-port", "start_port", values.port, variable="START_PORT"),
    _alias(_paddle, "max-restart", "max_restarts", values.restart_count, variable="MAX_RESTART"),
    Option("ips", "ips", _hosts_of_endpoints, ("DISTRIBUTED_TRAINER_ENDPOINTS",)),
    *_paddle_device_lists(),
    *_each(
        "heter-workers heter-worker-num heter-devices coordinators coordinator-num",
        _refused_with(_TWO_ROLES, unless=("", "0")),
    ),
    *_each("elastic-server elastic-pre-hook scale force", _refused_with(NO_ETCD)),
    # Both launchers take this for --nproc-per-node cut short, unless there is an --elastic-server.
    _paddle("np", _nproc_per_node, "nprocs"),
    *_each("auto-tuner-json cluster-topo-path rank-mapping-path", _refused_with(_NO_PLANNER)),
)

# `mpirun.py` deals with the flags of mpirun that are not here.
MPIRUN = (
    *_each("-np", sets("total_ranks", values.integer(1, values.MAX_RANKS * values.MAX_HOSTS))),
    *_each("npernode -npernode -ppn", sets("nprocs", values.rank_count), setting="nprocs"),
    *_each("-H -host -hosts", sets("hosts", parse_hosts), setting="hosts"),
    *_each(
        "-f -hostfile machinefile -machinefile", sets("hostfile", values.path), setting="hostfile"
    ),
    Option("-x", "env", _exported, repeatable=True),
    *_each(
        "bind-to -bind-to", _ignored("oarlock binds ranks only by --numa-binding", unless=("none",))
    ),
    *_each("oversubscribe tag-output allow-run-as-root", _ignored(), metavar=None),
)
