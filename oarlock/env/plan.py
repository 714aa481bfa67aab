"""Works out every rank's variables. Nothing here looks at the machine or changes it.

The functions whose names end in `_rows` are the tables of variables. Each row gives a value, the
reason that `oarlock env --explain` shows for it, and the variables that get that value.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from oarlock.env import inherited, settings
from oarlock.env.kinds import CPU, GPU
from oarlock.env.ports import Ports
from oarlock.env.rank_id import RankId
from oarlock.env.spec import Member, Spec
from oarlock.env.values import LOOPBACK, join_endpoint
from oarlock.text import counted

LONGEST_VARIABLE = 130_000  # The kernel would not start a rank that had a longer one.
_RANK = "RANK ROLE_RANK PADDLE_TRAINER_ID PADDLE_GLOBAL_RANK"
_LOCAL_RANK = "LOCAL_RANK PADDLE_LOCAL_RANK PADDLE_RANK_IN_NODE"
# A server gets none of these variables, and must not inherit them.
OF_A_RANK = frozenset(f"{_RANK} {_LOCAL_RANK} PADDLE_CURRENT_ENDPOINT".split())

# A row holds a value, the reason for it, and the names of its variables with spaces between them.
Row = tuple[object, str, str]


class Variable(NamedTuple):
    """A variable's value, and the reason why it has that value."""

    value: str
    why: str


class RankPlan(NamedTuple):
    """The host and the variables of one trainer or server."""

    rank: int  # the `number` of its RankId
    host: str
    variables: dict[str, Variable]

    @property
    def id(self) -> RankId:
        return RankId.from_number(self.rank)

    @property
    def env(self) -> dict[str, str]:
        return {name: variable.value for name, variable in self.variables.items()}


class _Process(NamedTuple):
    """A trainer or a server, with the address and port of its endpoint."""

    id: RankId
    address: str
    port: int

    @property
    def endpoint(self) -> str:
        return join_endpoint(self.address, self.port)


def plan(
    spec: Spec, members: Sequence[Member], ports: Ports, attempt: int, only: int | None = None
) -> list[RankPlan]:
    """Plan each host's ranks and then its servers. `only` picks one host by its index."""
    processes_by_host = _processes_by_host(members, ports)
    everyone = list(itertools.chain.from_iterable(processes_by_host))
    trainers = [process.endpoint for process in everyone if not process.id.is_server]
    servers = [process for process in everyone if process.id.is_server]
    server_list = ",".join(server.endpoint for server in servers)
    job_variables = _variables(_job_rows(spec, len(members), trainers, ports, attempt))

    ranks: list[RankPlan] = []
    for node, (member, processes) in enumerate(zip(members, processes_by_host, strict=True)):
        if only is not None and node != only:
            continue
        shared = job_variables | _variables(_host_rows(spec, member, node))
        if servers:
            shared |= _variables(_server_list_rows(spec, server_list, processes))
        defaults = _variables(_default_rows(spec, member, len(members)))
        if servers:
            defaults |= _variables(_gloo_rows(spec, servers[0].address, ports.gloo, attempt))
        ranks += _plan_host(spec, member, processes, shared, defaults, has_servers=bool(servers))
    return ranks


def numbering(members: Sequence[Member]) -> list[list[int]]:
    """Return for each host the numbers of its ranks, followed by those of its servers."""
    trainer_numbers = itertools.count()
    server_numbers = itertools.count(RankId("server", 0).number)
    numbers_by_host = []
    for member in members:
        numbers = list(itertools.islice(trainer_numbers, member.nprocs))
        numbers += itertools.islice(server_numbers, member.roles.servers)
        numbers_by_host.append(numbers)
    return numbers_by_host


def _processes_by_host(members: Sequence[Member], ports: Ports) -> list[list[_Process]]:
    processes_by_host = []
    next_ports = iter(ports.endpoints)
    for member, numbers in zip(members, numbering(members), strict=True):
        processes = [
            _Process(RankId.from_number(number), address, next(next_ports))
            for number, (address, _) in zip(numbers, member.endpoints, strict=True)
        ]
        processes_by_host.append(processes)
    return processes_by_host


def _plan_host(
    spec: Spec,
    member: Member,
    processes: list[_Process],
    shared: dict[str, Variable],
    defaults: dict[str, Variable],
    has_servers: bool,
) -> Iterator[RankPlan]:
    """Plan one host's processes. All get `shared`, and the `defaults` that the user has not set."""
    shared = shared | defaults
    for name in defaults.keys() & spec.environ.keys():
        shared[name] = Variable(spec.environ[name], "your own value")
    # A nested job must not take these for the user's own settings.
    applied_defaults = defaults.keys() - spec.environ.keys()
    shared_marks = _marks(shared, (settings.VARIABLES | applied_defaults) - spec.env.keys())

    for local, process in enumerate(processes):
        variables = dict(shared)
        if has_servers:
            variables |= _variables(_role_rows(process))
        if not process.id.is_server:
            variables |= _variables(_rank_rows(spec, process, local))
        device = _variables(_device_rows(spec, member, local))
        marks = ",".join(shared_marks + _marks(device, {"NCCL_HOSTID"}))
        variables[inherited.PLANNED] = Variable(marks, "marks what a nested job must ignore")
        variables |= device
        for name, value in spec.env.items():
            # A mask from --env has already shaped the inventory, from which the rank's mask comes.
            if name != member.inventory.kind.mask or name not in device:
                variables[name] = Variable(value, "--env")
        yield RankPlan(process.id.number, member.name, variables)


def _variables(rows: Iterable[Row]) -> dict[str, Variable]:
    variables = {}
    for value, why, names in rows:
        for name in names.split():
            variables[name] = Variable(str(value), why)
    return variables


def _marks(variables: dict[str, Variable], names: Set[str]) -> list[str]:
    """Return the entries of `inherited.PLANNED` for those of `names` that are in `variables`."""
    present = sorted(names & variables.keys())
    return [inherited.mark(name, variables[name].value) for name in present]


def _why(spec: Spec, *setting_names: str, otherwise: str) -> str:
    """Quote the source of the first of these settings that the user gave."""
    for setting in setting_names:
        if setting in spec.sources:
            return str(spec.sources[setting])
    return otherwise


def _why_world_size(spec: Spec) -> str:
    if spec.cluster:
        return "the ranks of all hosts"
    default = "the default on CPU"
    if spec.host.inventory.devices:
        default = f"one rank per device ({spec.host.inventory.why})"
    return _why(spec, "nprocs", "trainers", otherwise=default)


def _job_rows(
    spec: Spec, hosts: int, endpoints: list[str], ports: Ports, attempt: int
) -> Iterator[Row]:
    """Yield the variables that are the same on every host."""
    sizes = "WORLD_SIZE ROLE_WORLD_SIZE PADDLE_TRAINERS_NUM PADDLE_GLOBAL_SIZE"
    yield len(endpoints), _why_world_size(spec), sizes
    yield hosts, "the number of hosts", "GROUP_WORLD_SIZE PADDLE_NNODES"
    yield from _master_rows(spec, ports)
    all_endpoints = ",".join(endpoints)
    # Without the list, Paddle asks its master.
    if len(all_endpoints) < LONGEST_VARIABLE and not ports.lacks_other_hosts:
        yield all_endpoints, "every rank's endpoint", "PADDLE_TRAINER_ENDPOINTS"
    job_ids = "OARLOCK_JOB_ID PADDLE_JOB_ID TORCHELASTIC_RUN_ID"
    yield spec.job_id, _why(spec, "job_id", otherwise="random"), job_ids
    yield attempt, "restarts so far", "OARLOCK_ATTEMPT TORCHELASTIC_RESTART_COUNT"
    why_restarts = _why(spec, "max_restarts", otherwise="the default")
    yield spec.max_restarts, why_restarts, "TORCHELASTIC_MAX_RESTARTS"
    yield False, "oarlock serves PyTorch's store without it", "TORCHELASTIC_USE_AGENT_STORE"
    yield spec.role, _why(spec, "role", otherwise="the default"), "ROLE_NAME"
    if "replace_gloo" in spec.sources:
        yield int(spec.replace_gloo), str(spec.sources["replace_gloo"]), "OARLOCK_REPLACE_GLOO"
    if spec.trace:
        yield "all", str(spec.sources["trace"]), "OARLOCK_LOG_CALLS"
    elif spec.no_watch:
        yield "none", str(spec.sources["no_watch"]), "OARLOCK_LOG_CALLS"
    if spec.log_dir:
        why_logs = _why(spec, "log_dir", otherwise="for --tee or --redirects")
        yield spec.log_dir, why_logs, "PADDLE_LOG_DIR"


def _master_rows(spec: Spec, ports: Ports) -> Iterator[Row]:
    """Yield the variables that say where each framework's store is."""
    address = spec.master_addr
    if spec.cluster:
        yield address, "rank 0's host", "MASTER_ADDR"
    else:
        why_address = _why(spec, "address", otherwise="loopback")
        if address != spec.host.address:
            why_address = _why(spec, "master_addr", otherwise=why_address)
        yield address, why_address, "MASTER_ADDR"
    why_port = _why(spec, "start_port", otherwise="a free port, chosen at each launch")
    if spec.master_port:
        yield ports.master, str(spec.sources["master_port"]), "MASTER_PORT"
    else:
        yield ports.master, why_port, "MASTER_PORT"
    yield join_endpoint(address, ports.paddle), why_port, "PADDLE_MASTER"
    if spec.run_mode == "rpc":
        yield join_endpoint(address, ports.paddle), why_port, "PADDLE_MASTER_ENDPOINT"
    jax_names = "JAX_COORDINATOR_ADDRESS JAX_COORDINATOR_BIND_ADDRESS"
    yield join_endpoint(address, ports.jax), why_port, jax_names


def _host_rows(spec: Spec, member: Member, node: int) -> Iterator[Row]:
    """Yield the variables that describe one host."""
    kind = member.inventory.kind
    yield member.nprocs, "the ranks on this host", "LOCAL_WORLD_SIZE PADDLE_LOCAL_SIZE"
    yield node, "this host's index", "GROUP_RANK NODE_RANK"
    if kind.backend == "xccl":
        yield kind.name, _why(spec, "device", otherwise=member.inventory.why), "PADDLE_XCCL_BACKEND"


def _default_rows(spec: Spec, member: Member, hosts: int) -> Iterator[Row]:
    """Yield the variables that keep the user's own value, if the user has set one."""
    kind = member.inventory.kind
    cores = f"{counted(member.cores, 'core')} allowed"
    if member.quota:
        cores += f", a cgroup quota of {member.quota:g}"
    threads = max(1, member.usable_cores // max(1, member.size))
    why_threads = f"{cores}, shared by {counted(member.size, 'rank')}"
    if any(spec.cpus):
        from oarlock.env import numa

        threads = min(threads, numa.smallest_share(spec.cpus))
        why_threads += f", within {spec.sources['numa_binding']}"
    yield threads, why_threads, "OMP_NUM_THREADS"
    why_kind = _why(spec, "device", otherwise=member.inventory.why)
    yield kind.backend, why_kind, "PADDLE_DISTRI_BACKEND"
    yield member.name, "Paddle's to_static sets up fleet only if it finds this", "POD_NAME"
    yield 1, "so that prints appear at once", "PYTHONUNBUFFERED"
    yield 1, "so that a failed NCCL call ends its rank", "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    if hosts == 1 and member.address == LOOPBACK:
        yield "lo", "one host: Gloo needs no DNS and no network", "GLOO_SOCKET_IFNAME"
        if kind == GPU:
            yield "lo", "one host: NCCL need not listen on the network", "NCCL_SOCKET_IFNAME"
    elif member.interface:
        yield member.interface, "it has this host's address", "GLOO_SOCKET_IFNAME"
        # NCCL may know a faster interface, so it is only told of one that the user chose.
        if kind == GPU and spec.interface:
            yield member.interface, str(spec.sources["interface"]), "NCCL_SOCKET_IFNAME"
    if kind == CPU and member.surely_cpu:
        yield "true", "on CPU, Accelerate would run unconnected copies", "ACCELERATE_USE_CPU"


def _server_list_rows(spec: Spec, endpoints: str, on_this_host: list[_Process]) -> Iterator[Row]:
    """Yield the variables that tell one host's processes where the parameter servers are."""
    yield endpoints, "every server's endpoint", "PADDLE_PSERVERS_IP_PORT_LIST"
    indexes = [str(process.id.index) for process in on_this_host if process.id.is_server]
    yield ",".join(indexes), "the servers that a Unix socket reaches", "OARLOCK_LOCAL_SERVERS"
    if spec.with_gloo is not None:
        yield spec.with_gloo, str(spec.sources["with_gloo"]), "PADDLE_WITH_GLOO"


def _gloo_rows(spec: Spec, first_server: str, port: int, attempt: int) -> Iterator[Row]:
    """Yield the defaults that connect real Paddle's trainers, as for `fleet.util.all_reduce`."""
    if spec.with_gloo is None:
        yield 1, "so that Paddle's trainers communicate", "PADDLE_WITH_GLOO"
    yield 3, "Paddle's trainers meet by HTTP", "PADDLE_GLOO_RENDEZVOUS"
    why_port = _why(spec, "gloo_port", "start_port", otherwise="a free port of server 0's host")
    yield join_endpoint(first_server, port), why_port, "PADDLE_GLOO_HTTP_ENDPOINT"
    if spec.folder:  # Each attempt has its own, as older files would name ranks that have gone.
        why_folder = "in case the script has its trainers meet by files"
        yield f"{spec.folder}/gloo-{attempt}", why_folder, "PADDLE_GLOO_FS_PATH"


def _role_rows(process: _Process) -> Iterator[Row]:
    """Yield the variables that tell a process of a parameter-server job which role it has."""
    role = "TRAINER"
    if process.id.is_server:
        role = "PSERVER"
    yield role, "its role", "TRAINING_ROLE PADDLE_ROLE"
    yield process.address, "the address of its endpoint", "POD_IP"
    yield process.port, "the port of its endpoint", "PADDLE_PORT"
    if process.id.is_server:
        yield process.id.index, "its index among the servers", "OARLOCK_SERVER"


def _rank_rows(spec: Spec, trainer: _Process, local: int) -> Iterator[Row]:
    """Yield the variables that tell a trainer its rank."""
    yield trainer.id.index, "its rank in the job", _RANK
    yield local, "its rank on this host", _LOCAL_RANK
    if spec.isolate_devices:
        yield 0, str(spec.sources["isolate_devices"]), "LOCAL_RANK"
    if spec.cpus_of(local):
        from oarlock.env import numa

        cpus = numa.format_list(spec.cpus_of(local))
        yield cpus, str(spec.sources["numa_binding"]), "OARLOCK_BOUND_CPUS"
    why_port = _why(spec, "start_port", otherwise="a free port of its own")
    yield trainer.endpoint, why_port, "PADDLE_CURRENT_ENDPOINT"
    if spec.run_mode == "rpc":
        yield trainer.endpoint, why_port, "PADDLE_WORKER_ENDPOINT"


def _device_rows(spec: Spec, member: Member, local: int) -> Iterator[Row]:
    """Yield the variables that give a process its device. `local` is its position on the host."""
    kind, devices, why = member.inventory
    if kind == CPU:
        if "device" in spec.sources:
            yield "", f"{spec.sources['device']} hides the GPUs", GPU.mask
        return
    if local >= member.nprocs:
        yield "", "a server runs on CPU", kind.mask
        return
    if not devices:  # `oarlock env` on a login node cannot know the devices of the other hosts.
        return
    position = local % len(devices)
    device = devices[position]
    visible = devices
    # CUDA gives a process one MIG instance at most.
    if spec.isolate_devices or device.label.startswith("MIG-"):
        visible = (device,)
        position = 0
    yield ",".join(each.label for each in visible), why, kind.mask
    yield position, f"its device's position in {kind.mask}", kind.selector
    if kind != GPU:
        return
    yield position, f"its device's position in {kind.mask}", "JAX_LOCAL_DEVICE_IDS"
    # MIG instances of one GPU have the same bus id, so NCCL takes them for one device.
    parents = [each.parent for each in devices[: member.nprocs]]
    has_siblings = bool(device.parent) and parents.count(device.parent) > 1
    if member.nprocs > len(devices) or has_siblings:
        host_id = f"{member.name}-{spec.job_id}-{local}"
        yield host_id, "NCCL lets ranks share a GPU only if it sees them as hosts", "NCCL_HOSTID"
