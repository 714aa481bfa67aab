"""Other launchers' options: each is translated, or refused with advice."""

from collections.abc import Callable
from typing import Any

from oarlock.env import values
from oarlock.env.kinds import ACCELERATORS, CPU, KINDS, Kind
from oarlock.env.options import NO_ETCD, Option, read_master, read_node_rank, sets

Reader = Callable[[str], dict[str, Any]]

TWO_ROLES = "a parameter-server job has only --server-num servers and -n trainers; drop it"
NO_LEVELS = "drop it; --max-restarts recovers from failures, and --nnodes MIN:MAX from lost hosts"
NO_PLANNER = "oarlock does not search for a parallel layout; choose one with -n and --devices"


def _only(advice: str, *harmless: str) -> Reader:
    """Accept the values that ask for what oarlock does anyway, and refuse the rest."""

    def read(text: str) -> dict[str, Any]:
        if text.strip().lower() not in harmless:
            raise ValueError(advice)
        return {}

    return read


def _only_off(advice: str) -> Reader:
    return _only(advice, *values.OFF)


def _nproc_per_node(text: str) -> dict[str, Any]:
    if text in KINDS:
        return {"device": KINDS[text], "nprocs": "all"}
    return {"nprocs": "all" if text == "auto" else values.rank_count(text)}


def _ips(text: str) -> dict[str, Any]:
    listed = tuple(map(values.host, values.words(text)))
    if len(set(listed)) < len(listed):
        raise ValueError("a host is listed twice; list it once, and set its ranks with -n")
    return {"ips": listed} if listed[1:] else {"address": listed[0]}


def _own_address(text: str) -> str:
    try:
        return values.host(text)
    except ValueError as error:
        raise ValueError(f"{error}; mpirun's --host is --hosts here") from None


def _hosts_of_endpoints(text: str) -> dict[str, Any]:
    listed = tuple(dict.fromkeys(values.endpoint(item)[0] for item in values.words(text)))
    return {"ips": listed} if listed[1:] else {}


def _rdzv_conf(text: str) -> dict[str, Any]:
    found = {}
    for key, _, value in (item.partition("=") for item in (values.words(text) if text else ())):
        if key not in ("timeout", "join_timeout"):
            raise ValueError(f"oarlock's rendezvous has no {key}; only its join_timeout can be set")
        found["join_timeout"] = values.positive_seconds(value)
    return found


def _standalone(text: str) -> dict[str, Any]:
    return {"nnodes": (1, 1)} if values.boolean(text) else {}


def _run_mode(text: str) -> dict[str, Any]:
    if text.lower() not in ("collective", "ps"):
        raise ValueError("expected collective or ps")
    return {"run_mode": text.lower()}


def _trainer_num(text: str) -> dict[str, Any]:
    return {"nprocs": values.role_count(text), "run_mode": "ps"}


def _devices_of(kind: Kind) -> Reader:
    return lambda text: {"device": kind, "devices": values.words(text)}


def _backend(text: str) -> dict[str, Any]:
    kinds = {kind.backend: kind for kind in (CPU, *ACCELERATORS)} | {"cncl": KINDS["mlu"]}
    if text == "auto":
        return {}
    if text == "xccl":
        raise ValueError("it serves several kinds of device; say --device mlu or --device npu")
    if text not in kinds:
        raise ValueError(f"expected auto, {', '.join(kinds)}; or choose a kind with --device")
    return {"device": kinds[text]}


def _streams(text: str) -> dict[int | None, int]:
    """torchrun's '3' or '0:1,1:2': for each rank (None: all), 1 for stdout plus 2 for stderr."""
    try:
        pairs = (item.rpartition(":") for item in values.words(text))
        return {int(rank) if rank else None: values.integer(0, 3)(bits) for rank, _, bits in pairs}
    except ValueError:
        raise ValueError("expected 0 to 3, or RANK:STREAMS pairs such as 0:1,1:3") from None


def _torchrun(
    name: str, read: Reader, setting: str = "", short: str = "", switch: bool = False
) -> Option:
    variable = f"PET_{name.replace('-', '_').upper()}"
    return Option(name, setting or name, read, (variable,), None if switch else "VALUE", short)


def _paddle(name: str, read: Reader, setting: str = "", variable: str = "") -> Option:
    return Option(name, setting or name, read, (f"PADDLE_{variable}",) if variable else ())


def _alias(
    make: Callable[..., Option], name: str, setting: str, parse: Callable[[str], Any], **more: Any
) -> Option:
    return make(name, sets(setting, parse), setting, **more)


_filters = _only("every line is tagged with its rank, so pipe the output through grep", "")

TORCHRUN = (
    _alias(_torchrun, "nnodes", "nnodes", values.host_counts),
    _alias(_torchrun, "module", "module", values.boolean, switch=True),
    _torchrun("nproc-per-node", _nproc_per_node, "nprocs"),
    _torchrun("node-rank", read_node_rank, "node_rank"),
    _torchrun("standalone", _standalone, "nnodes", switch=True),
    _torchrun("rdzv-backend", _only(NO_ETCD, "static", "c10d")),
    _torchrun("rdzv-endpoint", lambda text: read_master(text) if text else {}),
    _torchrun("rdzv-conf", _rdzv_conf),
    _torchrun(
        "monitor-interval", _only("drop it: oarlock notices an exit at once, without polling")
    ),
    _torchrun(
        "signals-to-handle", _only("drop it: INT, TERM, HUP, QUIT, USR1 and USR2 are all handled")
    ),
    _torchrun("start-method", _only("drop it: ranks start as new interpreters", "spawn")),
    _torchrun("numa-binding", _only("launch a wrapper script that calls numactl with $LOCAL_RANK")),
    _torchrun("logs-specs", _only("choose where logs go with --log-dir", "default")),
    _torchrun("event-log-handler", _only("use --log-dir, and read outcome.json there", "null")),
    _torchrun("duplicate-stdout-filters", _filters),
    _torchrun("duplicate-stderr-filters", _filters),
    _alias(_torchrun, "master-addr", "master_addr", values.host),
    _alias(_torchrun, "master-port", "master_port", values.port_or_any),
    _alias(_torchrun, "local-addr", "address", values.host),
    _alias(_torchrun, "rdzv-id", "job_id", values.name),
    _alias(_torchrun, "role", "role", values.name),
    _alias(_torchrun, "max-restarts", "max_restarts", values.restart_count),
    _alias(_torchrun, "shutdown-timeout", "grace", values.seconds),
    _alias(_torchrun, "log-dir", "log_dir", values.path),
    _torchrun(
        "local-ranks-filter",
        lambda text: {"show_local": values.ranks(text)} if text else {},
        "show_local",
    ),
    _alias(_torchrun, "redirects", "redirects", _streams, short="-r"),
    _alias(_torchrun, "tee", "tee", _streams, short="-t"),
    _alias(_torchrun, "no-python", "no_python", values.boolean, switch=True),
    _alias(_torchrun, "run-path", "run_path", values.boolean, switch=True),
    _alias(_torchrun, "virtual-local-rank", "isolate_devices", values.boolean, switch=True),
    # From torch.distributed.launch: ranks always find LOCAL_RANK in their environment.
    Option("use-env", "use-env", _only("", "true"), metavar=None),
)

PADDLE = (
    _alias(_paddle, "nnodes", "nnodes", values.host_counts, variable="NNODES"),
    _paddle("nproc-per-node", _nproc_per_node, "nprocs", "NPROC_PER_NODE"),
    _paddle("rank", read_node_rank, "node_rank", "RANK"),
    _paddle("master", read_master, variable="MASTER"),
    _paddle("ips", _ips, "ips", "IPS"),
    _paddle("backend", _backend),
    _paddle("run-mode", _run_mode, "run_mode", "RUN_MODE"),
    _paddle(
        "log-level",
        _only("drop it; oarlock env --explain shows the plan", "info"),
        variable="LOG_LEVEL",
    ),
    _paddle("sort-ip", _only_off("give each host its place with --node-rank"), variable="SORT_IP"),
    _paddle("enable-gpu-log", _only_off("watch GPU memory with oarlock ps --watch")),
    _paddle("legacy", _only_off("drop it: the legacy launcher's flags work without it")),
    _paddle("elastic-level", _only(NO_LEVELS, "-1"), variable="ELASTIC_LEVEL"),
    _paddle(
        "elastic-timeout", _only("the wait for hosts is --join-timeout"), variable="ELASTIC_TIMEOUT"
    ),
    _paddle("auto-parallel-config", _only(NO_PLANNER), variable="AUTO_PARALLEL_CONFIG"),
    _paddle("auto-cluster-config", _only_off(NO_PLANNER), variable="AUTO_CLUSTER"),
    _paddle("enable-auto-mapping", _only_off(NO_PLANNER)),
    _paddle("with-gloo", _only("drop it: trainers can always use collectives", "0", "1", "2")),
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
    *(
        _paddle(f"{prefix}{kind.name}s", _devices_of(kind), "devices")
        for kind in ACCELERATORS
        for prefix in ("", "selected-")
    ),
    *(
        _paddle(name, _only(advice))
        for advice, names in {
            TWO_ROLES: "heter-workers heter-worker-num heter-devices coordinators coordinator-num",
            "drop it: the trainers' collectives need no port of yours": "http-port gloo-port",
            NO_ETCD: "elastic-server elastic-pre-hook scale force",
            "for the number of ranks use -n, and for that of hosts --nnodes": "np",
            NO_PLANNER: "auto-tuner-json cluster-topo-path rank-mapping-path",
        }.items()
        for name in names.split()
    ),
)

MPIRUN = (
    *(
        Option(name, name, _only(advice))
        for advice, names in {
            "mpirun's count is -n here": "-np",
            "-n counts the ranks of each host": "npernode -npernode -ppn",
            "mpirun's host list is --hosts here": "-H -host -hosts",
            "mpirun's host file is --hostfile here": "-f -hostfile machinefile -machinefile",
            "use --env KEY=VALUE; exported variables need nothing": "-x",
            "drop it: oarlock binds no rank": "bind-to -bind-to",
        }.items()
        for name in names.split()
    ),
    *(
        Option(name, name, _only("drop it: oarlock does that anyway"), metavar=None)
        for name in ("oversubscribe", "tag-output", "allow-run-as-root")
    ),
)
