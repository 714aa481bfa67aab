"""Lists the options of torchrun, Paddle's launcher and mpirun.

Each is translated into oarlock's settings, or refused with advice on what to use instead.
"""

from collections.abc import Callable, Iterator
from typing import Any

from oarlock.env import values
from oarlock.env.kinds import ACCELERATORS, CPU, KINDS, Kind
from oarlock.env.options import NO_ETCD, Option, Reader, read_master, read_node_rank, sets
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
_NO_LEVELS = SettingError(
    "drop it",
    "--max-restarts recovers from failures, and --nnodes MIN:MAX from lost hosts",
    flags=("--max-restarts", "--nnodes"),
)
_NO_LOG_LEVEL = SettingError("drop it", "oarlock env --explain shows the plan")
_NO_MPIRUN_ENV = SettingError(
    "use --env KEY=VALUE", "exported variables need nothing", flags=("--env",)
)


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


def _rdzv_endpoint(text: str) -> dict[str, Any]:
    if not text:
        return {}
    return read_master(text)


def _rdzv_conf(text: str) -> dict[str, Any]:
    if not text:
        return {}
    found = {}
    for item in values.words(text):
        key, _, value = item.partition("=")
        if key not in ("timeout", "join_timeout"):
            problem = f"oarlock's rendezvous has no {key}"
            raise SettingError(problem, "only its join_timeout can be set")
        found["join_timeout"] = values.positive_seconds(value)
    return found


def _local_ranks_filter(text: str) -> dict[str, Any]:
    if not text:
        return {}
    return {"show_local": values.ranks(text)}


def _standalone(text: str) -> dict[str, Any]:
    if values.boolean(text):
        return {"nnodes": (1, 1)}
    return {}


def _run_mode(text: str) -> dict[str, Any]:
    if text.lower() not in ("collective", "ps"):
        raise SettingError("expected collective or ps")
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


def _paddle_device_lists() -> Iterator[Option]:
    """Yield --gpus and --selected-gpus, and the like for every other accelerator."""
    for kind in ACCELERATORS:
        for name in (f"{kind.name}s", f"selected-{kind.name}s"):
            yield _paddle(name, _devices_of(kind), "devices")


def _each(names: str, read: Reader, metavar: str | None = "VALUE") -> list[Option]:
    """Build an option with no variable for each of the space-separated `names`."""
    return [Option(name, name, read, metavar=metavar) for name in names.split()]


_no_filters = _refused(
    "every line is tagged with its rank, so pipe the output through grep", unless=("",)
)

TORCHRUN = (
    _alias(_torchrun, "nnodes", "nnodes", values.host_counts),
    _alias(_torchrun, "module", "module", values.boolean, metavar=None),
    _torchrun("nproc-per-node", _nproc_per_node, "nprocs"),
    _torchrun("node-rank", read_node_rank, "node_rank"),
    _torchrun("standalone", _standalone, "nnodes", metavar=None),
    _torchrun("rdzv-backend", _refused_with(NO_ETCD, unless=("static", "c10d"))),
    _torchrun("rdzv-endpoint", _rdzv_endpoint),
    _torchrun("rdzv-conf", _rdzv_conf),
    _torchrun(
        "monitor-interval", _refused("drop it: oarlock notices an exit at once, without polling")
    ),
    _torchrun(
        "signals-to-handle",
        _refused("drop it: INT, TERM, HUP, QUIT, USR1 and USR2 are all handled"),
    ),
    _torchrun(
        "start-method", _refused("drop it: ranks start as new interpreters", unless=("spawn",))
    ),
    _torchrun(
        "numa-binding", _refused("launch a wrapper script that calls numactl with $LOCAL_RANK")
    ),
    _torchrun(
        "logs-specs",
        _refused("choose where logs go with --log-dir", "--log-dir", unless=("default",)),
    ),
    _torchrun(
        "event-log-handler",
        _refused("use --log-dir, and read outcome.json there", "--log-dir", unless=("null",)),
    ),
    _torchrun("duplicate-stdout-filters", _no_filters),
    _torchrun("duplicate-stderr-filters", _no_filters),
    _alias(_torchrun, "master-addr", "master_addr", values.host),
    _alias(_torchrun, "master-port", "master_port", values.port_or_any),
    _alias(_torchrun, "local-addr", "address", values.host),
    _alias(_torchrun, "rdzv-id", "job_id", values.name),
    _alias(_torchrun, "role", "role", values.name),
    _alias(_torchrun, "max-restarts", "max_restarts", values.restart_count),
    _alias(_torchrun, "shutdown-timeout", "grace", values.seconds),
    _alias(_torchrun, "log-dir", "log_dir", values.path),
    _torchrun("local-ranks-filter", _local_ranks_filter, "show_local"),
    _alias(_torchrun, "redirects", "redirects", _streams, short="-r"),
    _alias(_torchrun, "tee", "tee", _streams, short="-t"),
    _alias(_torchrun, "no-python", "no_python", values.boolean, metavar=None),
    _alias(_torchrun, "run-path", "run_path", values.boolean, metavar=None),
    _alias(_torchrun, "virtual-local-rank", "isolate_devices", values.boolean, metavar=None),
    # This one is from torch.distributed.launch. Ranks always have LOCAL_RANK as a variable.
    Option("use-env", "use-env", _refused("", unless=("true",)), metavar=None),
)

PADDLE = (
    _alias(_paddle, "nnodes", "nnodes", values.host_counts, variable="NNODES"),
    _paddle("nproc-per-node", _nproc_per_node, "nprocs", "NPROC_PER_NODE"),
    _paddle("rank", read_node_rank, "node_rank", "RANK"),
    _paddle("master", read_master, variable="MASTER"),
    _paddle("ips", _ips, "ips", "IPS"),
    _paddle("backend", _backend),
    _paddle("run-mode", _run_mode, "run_mode", "RUN_MODE"),
    _paddle("log-level", _refused_with(_NO_LOG_LEVEL, unless=("info",)), variable="LOG_LEVEL"),
    _paddle(
        "sort-ip",
        _refused("give each host its place with --node-rank", "--node-rank", unless=values.OFF),
        variable="SORT_IP",
    ),
    _paddle(
        "enable-gpu-log", _refused("watch GPU memory with oarlock ps --watch", unless=values.OFF)
    ),
    _paddle(
        "legacy",
        _refused("drop it: the legacy launcher's flags work without it", unless=values.OFF),
    ),
    _paddle("elastic-level", _refused_with(_NO_LEVELS, unless=("-1",)), variable="ELASTIC_LEVEL"),
    _paddle(
        "elastic-timeout",
        _refused("the wait for hosts is --join-timeout", "--join-timeout"),
        variable="ELASTIC_TIMEOUT",
    ),
    _paddle("auto-parallel-config", _refused_with(_NO_PLANNER), variable="AUTO_PARALLEL_CONFIG"),
    _paddle(
        "auto-cluster-config",
        _refused_with(_NO_PLANNER, unless=values.OFF),
        variable="AUTO_CLUSTER",
    ),
    _paddle("enable-auto-mapping", _refused_with(_NO_PLANNER, unless=values.OFF)),
    _paddle(
        "with-gloo",
        _refused("drop it: trainers can always use collectives", unless=("0", "1", "2")),
    ),
    _alias(_paddle, "server-num", "server_num", values.role_count, variable="SERVER_NUM"),
    _paddle("trainer-num", _trainer_num, "nprocs", "TRAINER_NUM"),
    _paddle("worker-num", _trainer_num, "nprocs"),
    _alias(_paddle, "servers", "servers", values.endpoints, variable="SERVERS_ENDPOINTS"),
    _alias(_paddle, "trainers", "trainers", values.endpoints, variable="TRAINERS_ENDPOINTS"),
    _alias(_paddle, "workers", "trainers", values.endpoints),
    _alias(_paddle, "host", "address", _own_address),
    _alias(_paddle, "devices", "devices", values.words, variable="DEVICES"),
    _alias(_paddle, "job-id", "job_id", values.name, variable="JOB_ID"),
    _alias(_paddle, "log-dir", "log_dir", values.path, variable="LOG_DIR"),
    _alias(_paddle, "log-overwrite", "log_overwrite", values.boolean, variable="LOG_OVERWRITE"),
    _alias(_paddle, "start-port", "start_port", values.port, variable="START_PORT"),
    _alias(_paddle, "max-restart", "max_restarts", values.restart_count, variable="MAX_RESTART"),
    Option("ips", "ips", _hosts_of_endpoints, ("DISTRIBUTED_TRAINER_ENDPOINTS",)),
    *_paddle_device_lists(),
    *_each(
        "heter-workers heter-worker-num heter-devices coordinators coordinator-num",
        _refused_with(_TWO_ROLES),
    ),
    *_each(
        "http-port gloo-port", _refused("drop it: the trainers' collectives need no port of yours")
    ),
    *_each("elastic-server elastic-pre-hook scale force", _refused_with(NO_ETCD)),
    _paddle(
        "np",
        _refused(
            "for the number of ranks use -n, and for that of hosts --nnodes", "-n", "--nnodes"
        ),
    ),
    *_each("auto-tuner-json cluster-topo-path rank-mapping-path", _refused_with(_NO_PLANNER)),
)

MPIRUN = (
    *_each("-np", _refused("mpirun's count is -n here", "-n")),
    *_each("npernode -npernode -ppn", _refused("-n counts the ranks of each host", "-n")),
    *_each("-H -host -hosts", _refused("mpirun's host list is --hosts here", "--hosts")),
    *_each(
        "-f -hostfile machinefile -machinefile",
        _refused("mpirun's host file is --hostfile here", "--hostfile"),
    ),
    *_each("-x", _refused_with(_NO_MPIRUN_ENV)),
    *_each("bind-to -bind-to", _refused("drop it: oarlock binds no rank")),
    *_each(
        "oversubscribe tag-output allow-run-as-root",
        _refused("drop it: oarlock does that anyway"),
        metavar=None,
    ),
)
