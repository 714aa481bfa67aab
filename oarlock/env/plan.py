"""Work out every rank's variables. Nothing here looks at the machine or changes it."""

import itertools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from oarlock.env import inherited, settings
from oarlock.env.kinds import CPU, GPU
from oarlock.env.ports import Ports
from oarlock.env.rank_id import RankId
from oarlock.env.spec import Member, Spec
from oarlock.env.values import LOOPBACK, join_endpoint
from oarlock.text import counted

# A value, why it has that value, and the variables that get it.
Row = tuple[object, str, str]

_LONGEST_VARIABLE = 130_000  # or the kernel would not start the rank
_RANK = "RANK ROLE_RANK PADDLE_TRAINER_ID PADDLE_GLOBAL_RANK"
_LOCAL_RANK = "LOCAL_RANK PADDLE_LOCAL_RANK PADDLE_RANK_IN_NODE"
# A server gets none of these, and must not inherit them.
OF_A_RANK = frozenset(f"{_RANK} {_LOCAL_RANK} PADDLE_CURRENT_ENDPOINT".split())


class Variable(NamedTuple):
    value: str
    why: str


class RankPlan(NamedTuple):
    rank: int
    host: str
    variables: dict[str, Variable]

    @property
    def env(self) -> dict[str, str]:
        return {name: variable.value for name, variable in self.variables.items()}


def plan(
    spec: Spec, members: Sequence[Member], ports: Ports, attempt: int, only: int | None = None
) -> list[RankPlan]:
    """Host by host, its ranks and then its servers. `only` chooses one host, by its index."""
    numbers = numbering(members)
    addresses = (address for member in members for address, _ in member.endpoints)
    pairs = zip(addresses, ports.endpoints, strict=True)
    places = dict(zip(itertools.chain(*numbers), pairs, strict=True))
    endpoints = [
        join_endpoint(*places[n]) for n in sorted(places) if not RankId.from_number(n).is_server
    ]
    servers = [join_endpoint(*places[n]) for n in sorted(places) if RankId.from_number(n).is_server]
    job = _variables(_job_rows(spec, len(members), endpoints, ports, attempt))
    asked = {name: Variable(value, "--env") for name, value in spec.env.items()}
    ranks: list[RankPlan] = []
    for node in range(len(members)) if only is None else [only]:
        member = members[node]
        shared = job | _variables(_host_rows(spec, member, node))
        if servers:
            shared |= _variables(_server_list_rows(servers, numbers[node][member.nprocs :]))
        defaults = _variables(_default_rows(spec, member, len(members)))
        for name, default in defaults.items():
            own = spec.environ.get(name)
            shared[name] = default if own is None else Variable(own, "your own value")
        ours = (settings.VARIABLES | defaults.keys() - spec.environ.keys()) - asked.keys()
        marks = _marks(shared, ours)
        for local, number in enumerate(numbers[node]):
            identity = _variables(_role_rows(number, *places[number])) if servers else {}
            if not RankId.from_number(number).is_server:
                identity |= _variables(_rank_rows(spec, number, local, endpoints))
            device = _variables(_device_rows(spec, member, local))
            listed = ",".join(marks + _marks(device, {"NCCL_HOSTID"}))
            identity[inherited.PLANNED] = Variable(listed, "marks what a nested job must ignore")
            # A mask from --env has already shaped the inventory, which now narrows it.
            device |= {
                k: v for k, v in asked.items() if k != member.inventory.kind.mask or k not in device
            }
            ranks.append(RankPlan(number, member.name, shared | identity | device))
    return ranks


def numbering(members: Sequence[Member]) -> list[list[int]]:
    """For each host, the numbers of its ranks and then of its servers."""
    ranks, servers = itertools.count(), itertools.count(RankId("server", 0).number)
    return [
        [*itertools.islice(ranks, member.nprocs), *itertools.islice(servers, member.roles.servers)]
        for member in members
    ]


def _variables(rows: Iterator[Row]) -> dict[str, Variable]:
    return {name: Variable(str(value), why) for value, why, names in rows for name in names.split()}


def _marks(variables: dict[str, Variable], ours: Set[str]) -> list[str]:
    return [inherited.mark(name, variables[name].value) for name in sorted(ours & variables.keys())]


def _job_rows(
    spec: Spec, hosts: int, endpoints: list[str], ports: Ports, attempt: int
) -> Iterator[Row]:
    source = spec.sources.get
    counted_by = (
        source("nprocs")
        or source("trainers")
        or (
            f"one rank per device ({spec.host.inventory.why})"
            if spec.host.inventory.devices
            else "the default on CPU"
        )
    )
    free = source("start_port", "a free port, chosen at each launch")
    yield (
        len(endpoints),
        "the ranks of all hosts" if spec.cluster else counted_by,
        "WORLD_SIZE ROLE_WORLD_SIZE PADDLE_TRAINERS_NUM PADDLE_GLOBAL_SIZE",
    )
    yield hosts, "the number of hosts", "GROUP_WORLD_SIZE PADDLE_NNODES"
    chosen_by = source("master_addr") or source("address", "loopback")
    yield spec.master_addr, "rank 0's host" if spec.cluster else chosen_by, "MASTER_ADDR"
    yield ports.master, spec.sources["master_port"] if spec.master_port else free, "MASTER_PORT"
    yield join_endpoint(spec.master_addr, ports.paddle), free, "PADDLE_MASTER"
    yield (
        join_endpoint(spec.master_addr, ports.jax),
        free,
        "JAX_COORDINATOR_ADDRESS JAX_COORDINATOR_BIND_ADDRESS",
    )
    if len(listed := ",".join(endpoints)) < _LONGEST_VARIABLE:  # Paddle can do with its master
        yield listed, "every rank's endpoint", "PADDLE_TRAINER_ENDPOINTS"
    yield (
        spec.job_id,
        source("job_id", "random"),
        "OARLOCK_JOB_ID PADDLE_JOB_ID TORCHELASTIC_RUN_ID",
    )
    yield attempt, "restarts so far", "OARLOCK_ATTEMPT TORCHELASTIC_RESTART_COUNT"
    yield spec.max_restarts, source("max_restarts", "the default"), "TORCHELASTIC_MAX_RESTARTS"
    yield False, "rank 0 hosts PyTorch's store", "TORCHELASTIC_USE_AGENT_STORE"
    yield spec.role, source("role", "the default"), "ROLE_NAME"
    if spec.log_dir:
        yield spec.log_dir, source("log_dir", "for --tee or --redirects"), "PADDLE_LOG_DIR"


def _host_rows(spec: Spec, member: Member, node: int) -> Iterator[Row]:
    kind = member.inventory.kind
    chosen_by = spec.sources.get("device", member.inventory.why)
    yield member.nprocs, "the ranks on this host", "LOCAL_WORLD_SIZE PADDLE_LOCAL_SIZE"
    yield node, "this host's index", "GROUP_RANK NODE_RANK"
    if kind.backend == "xccl":
        yield kind.name, chosen_by, "PADDLE_XCCL_BACKEND"


def _default_rows(spec: Spec, member: Member, hosts: int) -> Iterator[Row]:
    """Variables that keep the user's own value, where there is one."""
    quota = f", a cgroup quota of {member.quota:g}" if member.quota else ""
    share = f"{counted(member.cores, 'core')} allowed{quota}"
    threads = max(1, member.usable_cores // member.size)
    yield threads, f"{share}, shared by {counted(member.size, 'rank')}", "OMP_NUM_THREADS"
    chosen_by = spec.sources.get("device", member.inventory.why)
    yield member.inventory.kind.backend, chosen_by, "PADDLE_DISTRI_BACKEND"
    yield 1, "so that prints appear at once", "PYTHONUNBUFFERED"
    yield 1, "so that a failed NCCL call ends its rank", "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    if hosts == 1 and member.address == LOOPBACK:
        yield "lo", "one host: Gloo needs no DNS and no network", "GLOO_SOCKET_IFNAME"
        if member.inventory.kind == GPU:
            yield "lo", "one host: NCCL need not listen on the network", "NCCL_SOCKET_IFNAME"
    elif member.interface:
        yield member.interface, "it has this host's address", "GLOO_SOCKET_IFNAME"
        if member.inventory.kind == GPU and spec.interface:  # else NCCL may know a faster one
            yield member.interface, spec.sources["interface"], "NCCL_SOCKET_IFNAME"
    if member.inventory.kind == CPU and member.surely_cpu:
        yield "true", "on CPU, Accelerate would run unconnected copies", "ACCELERATE_USE_CPU"


def _server_list_rows(servers: list[str], here: list[int]) -> Iterator[Row]:
    yield ",".join(servers), "every server's endpoint", "PADDLE_PSERVERS_IP_PORT_LIST"
    indexes = ",".join(str(RankId.from_number(number).index) for number in here)
    yield indexes, "the servers that a Unix socket reaches", "OARLOCK_LOCAL_SERVERS"


def _role_rows(number: int, address: str, port: int) -> Iterator[Row]:
    role = "TRAINER" if not RankId.from_number(number).is_server else "PSERVER"
    yield role, "its role", "TRAINING_ROLE PADDLE_ROLE"
    yield address, "the address of its endpoint", "POD_IP"
    yield port, "the port of its endpoint", "PADDLE_PORT"
    if RankId.from_number(number).is_server:
        yield RankId.from_number(number).index, "its index among the servers", "OARLOCK_SERVER"


def _rank_rows(spec: Spec, rank: int, local: int, endpoints: list[str]) -> Iterator[Row]:
    yield rank, "its rank in the job", _RANK
    yield local, "its rank on this host", _LOCAL_RANK
    if spec.isolate_devices:
        yield 0, spec.sources["isolate_devices"], "LOCAL_RANK"
    yield (
        endpoints[rank],
        spec.sources.get("start_port", "a free port of its own"),
        "PADDLE_CURRENT_ENDPOINT",
    )


def _device_rows(spec: Spec, member: Member, local: int) -> Iterator[Row]:
    kind, devices, why = member.inventory
    if kind == CPU:
        if "device" in spec.sources:
            yield "", f"{spec.sources['device']} hides the GPUs", GPU.mask
        return
    if local >= member.nprocs:
        yield "", "a server runs on CPU", kind.mask
        return
    labels = [device.label for device in devices]
    position = local % len(labels)
    # MIG instances of one GPU have the same bus id, so NCCL takes them for one device.
    parent = devices[position].parent
    has_siblings = parent and sum(each.parent == parent for each in devices[: member.nprocs]) > 1
    # CUDA gives a process one MIG instance at most.
    if spec.isolate_devices or labels[position].startswith("MIG-"):
        labels, position = [labels[position]], 0
    yield ",".join(labels), why, kind.mask
    yield position, f"its device's position in {kind.mask}", kind.selector
    if kind == GPU:
        yield position, f"its device's position in {kind.mask}", "JAX_LOCAL_DEVICE_IDS"
    if kind == GPU and (member.nprocs > len(devices) or has_siblings):
        name = f"{member.name}-{spec.job_id}-{local}"
        yield name, "NCCL lets ranks share a GPU only if it sees them as hosts", "NCCL_HOSTID"
