"""Chooses the CPUs near each rank's GPU, for --numa-binding. The modes are torchrun's.

A rank that cannot be bound runs unbound, with a warning, because it computes the same either way.
"""

import glob
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from oarlock import linux
from oarlock.env import devices, nvidia
from oarlock.env.kinds import GPU
from oarlock.env.member import Member
from oarlock.env.settings import Settings
from oarlock.linux.kernel_files import read_text
from oarlock.text import as_ranges

Cpus = frozenset[int]


class _CannotBind(Exception):
    """Its text says why."""


class Topology:
    """The host's NUMA nodes, sockets, cores and caches, as sysfs describes them."""

    def __init__(self, allowed: Iterable[int], sysfs: str = "/sys") -> None:
        self.allowed = frozenset(allowed)  # A cpuset or taskset may leave out any CPU.
        self._pci = f"{sysfs}/bus/pci/devices"
        self._system = f"{sysfs}/devices/system"

    def node_of(self, pci_address: str) -> int | None:
        """Return the NUMA node of a PCI device, or None if the kernel does not know it."""
        text = read_text(f"{self._pci}/{pci_address}/numa_node").strip()
        if text.isdecimal():
            return int(text)
        # The file holds -1 on many hosts with one node, and in some virtual machines with more.
        nodes = parse_list(read_text(f"{self._system}/node/online"))
        if len(nodes) == 1:
            return min(nodes)
        return None

    def cpus_of(self, node: int) -> Cpus:
        """Return all CPUs of a NUMA node, whether they are allowed or not."""
        return parse_list(read_text(f"{self._system}/node/node{node}/cpulist"))

    def socket(self, cpu: int) -> str:
        return _required(f"{self._system}/cpu/cpu{cpu}/topology/physical_package_id")

    def core(self, cpu: int) -> int:
        """Return the lowest CPU among the hardware threads of this one's core."""
        siblings = _required(f"{self._system}/cpu/cpu{cpu}/topology/thread_siblings_list")
        return min(parse_list(siblings))

    def last_cache(self, cpu: int) -> int:
        """Return the lowest CPU that shares this one's last-level cache."""
        caches = glob.glob(f"{self._system}/cpu/cpu{cpu}/cache/index*")
        caches = [cache for cache in caches if _required(f"{cache}/type") != "Instruction"]
        if not caches:
            raise _CannotBind("the kernel does not describe the caches")
        last = max(caches, key=lambda cache: int(_required(f"{cache}/level")))
        return min(parse_list(_required(f"{last}/shared_cpu_list")))


def bind(
    settings: Settings, host: Member, environ: Mapping[str, str], are_gpus_assumed: bool
) -> tuple[list[Cpus], list[str]]:
    """Return the CPUs of each of this host's ranks, and the messages for the user."""
    source = settings.sources["numa_binding"]
    if host.inventory.kind != GPU or are_gpus_assumed:
        return [], [f"note: {source}: there is no GPU here to bind the ranks near"]
    locations = nvidia.locations()
    gpus = nvidia.installed_gpus()
    addresses = []
    for device in host.inventory.devices:
        (found,), _ = devices.read_cuda_mask(device.label, gpus)
        addresses.append(locations[found.parent or found.uuid].pci_address)
    topology = Topology(linux.allowed_core_ids())
    cpus, problems = choose(settings.get("numa_binding"), addresses, host.nprocs, topology)

    is_mixed = len({location.model for location in locations.values()}) > 1
    is_by_number = host.inventory.devices[0].label.isdigit()
    if is_mixed and is_by_number and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        problems.append(
            "this host's GPUs differ, so CUDA may number them in another order than oarlock; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )
    return cpus, [f"warning: {source}: {problem}" for problem in problems]


def choose(
    mode: str, pci_addresses: Sequence[str], nprocs: int, topology: Topology
) -> tuple[list[Cpus], list[str]]:
    """Return each rank's CPUs, which are none if it stays unbound, and the reasons for that."""
    # As in torchrun, a GPU without a rank keeps its share of the cores.
    places = range(max(nprocs, len(pci_addresses)))
    nodes = [topology.node_of(pci_addresses[place % len(pci_addresses)]) for place in places]
    chosen = []
    unbound = defaultdict(list)
    for local, node in enumerate(nodes[:nprocs]):
        try:
            if node is None:
                raise _CannotBind("the kernel does not know the GPU's NUMA node")
            position = nodes[:local].count(node)
            chosen.append(_cpus_near(mode, topology, node, position, nodes.count(node)))
        except _CannotBind as reason:
            chosen.append(frozenset())
            unbound[str(reason)].append(local)
    problems = []
    for why, ranks in unbound.items():
        who = f"local ranks {format_list(ranks)} are"
        if len(ranks) == 1:
            who = f"local rank {ranks[0]} is"
        problems.append(f"{who} not bound, as {why}")
    return chosen, problems


def _cpus_near(mode: str, topology: Topology, node: int, position: int, sharers: int) -> Cpus:
    """Choose for the rank at `position` among the `sharers` whose GPUs are on this NUMA node."""
    near = topology.cpus_of(node)
    if mode == "socket" and near:
        socket = topology.socket(min(near))
        near = frozenset(cpu for cpu in topology.allowed if topology.socket(cpu) == socket)
    near &= topology.allowed
    if not near:
        raise _CannotBind(f"this job may use no CPU of NUMA node {node}")

    if mode == "core-complex":
        complexes = sorted(_grouped(near, topology.last_cache), key=len, reverse=True)
        return complexes[position % len(complexes)]
    if mode == "exclusive":
        cores = _grouped(near, topology.core)
        each, left_over = divmod(len(cores), sharers)
        if not each:
            raise _CannotBind(f"this job has fewer than {sharers} cores on NUMA node {node}")
        # The first ranks each get one of the cores that are left over.
        start = position * each + min(position, left_over)
        end = (position + 1) * each + min(position + 1, left_over)
        return frozenset().union(*cores[start:end])
    return near


def _grouped(cpus: Cpus, group_of: Callable[[int], int]) -> list[Cpus]:
    """Divide CPUs into groups, and order those by their numbers."""
    groups = defaultdict(set)
    for cpu in cpus:
        groups[group_of(cpu)].add(cpu)
    return [frozenset(groups[number]) for number in sorted(groups)]


def _required(path: str) -> str:
    text = read_text(path).strip()
    if not text:
        raise _CannotBind(f"{path} cannot be read")
    return text


def smallest_share(cpus_by_rank: Sequence[Cpus]) -> int:
    """Return how many threads each bound rank can run without crowding its CPUs."""
    sharers = Counter(cpus for cpus in cpus_by_rank if cpus)
    return max(1, min(len(cpus) // ranks for cpus, ranks in sharers.items()))


def parse_list(text: str) -> Cpus:
    """Parse a list in the kernel's format, such as '0-3,8'."""
    numbers: set[int] = set()
    for item in text.replace(",", " ").split():
        first, _, last = item.partition("-")
        numbers.update(range(int(first), int(last or first) + 1))
    return frozenset(numbers)


def format_list(numbers: Iterable[int]) -> str:
    """Write a list in the kernel's format, which taskset and numactl accept too."""
    return ",".join(as_ranges(set(numbers), shortest=2))
