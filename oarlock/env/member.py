"""Describes this host's part of a job: its devices, its cores and how many ranks it runs."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from oarlock import linux
from oarlock.env import devices
from oarlock.env.cluster import Cluster, cpu_slots
from oarlock.env.devices import Inventory
from oarlock.env.kinds import CPU
from oarlock.env.roles import Roles, read_roles, trainer_count
from oarlock.env.settings import Settings
from oarlock.env.values import LOOPBACK, MAX_RANKS, Endpoint
from oarlock.errors import MachineError, SettingError
from oarlock.text import counted


class Member(NamedTuple):
    """One host of a job, with all that planning its ranks needs to know about it."""

    name: str
    address: str
    nprocs: int  # its ranks, not counting parameter servers
    inventory: Inventory
    cores: int  # the number of cores in its affinity mask
    quota: float | None = None  # the cores' worth of CPU time that its cgroup grants
    surely_cpu: bool = True  # false if it has an accelerator that oarlock cannot count
    roles: Roles = Roles()
    interface: str = ""  # in a job of several hosts, the network interface that has its address

    @property
    def size(self) -> int:
        """The number of its ranks and servers together."""
        return self.nprocs + self.roles.servers

    @property
    def endpoints(self) -> list[Endpoint]:
        """Its ranks' endpoints and then its servers'. A port is None unless the user chose it."""
        any_port = ((self.address, None),)
        trainers = self.roles.listed_trainers or any_port * self.nprocs
        servers = self.roles.listed_servers or any_port * self.roles.servers
        return [*trainers, *servers]

    @property
    def usable_cores(self) -> int:
        """The number of cores that it can keep busy, given both its affinity and its quota."""
        if not self.quota:
            return max(1, self.cores)
        return max(1, min(self.cores, int(self.quota)))


class Share(NamedTuple):
    """What a remote launcher has decided for the agent that it starts on one host."""

    cluster: Cluster
    name: str  # the host's name in the list of hosts
    slots: int
    # If false, `slots` sets the number of ranks only on hosts without accelerators.
    binding: bool
    gpus: int = 0  # how many SLURM has given the job on this host


class _CountRequest(NamedTuple):
    """The number of ranks that was asked for, and what an error needs to say who asked."""

    nprocs: int | str | None  # "all" for one on each device or core; None if nobody asked
    origin: str = ""
    option: str = ""
    flags: tuple[str, ...] = ()


def this_host(
    settings: Settings,
    environ: Mapping[str, str],
    assume_gpus: int | None,
    cluster: Cluster | None,
    share: Share | None,
) -> Member:
    """Look at this machine, and fit the job's settings to it."""
    roles = read_roles(settings, cluster)
    inventory = devices.find(settings.get("device"), environ, assume_gpus)
    unlisted = None
    if settings.get("device") != CPU:
        unlisted = devices.unlisted_accelerator()
    host = Member(
        name=_own_name(share),
        address=_own_address(settings, cluster),
        nprocs=0,
        inventory=inventory,
        cores=linux.allowed_cores(),
        quota=linux.cpu_quota(),
        surely_cpu=not unlisted,
        roles=roles,
    )
    if cluster and cluster.starter:
        # A remote launcher may be on a login node with no devices, so each host checks its own.
        # It runs no ranks either: its `nprocs` only carries -n, which applies to every host.
        if isinstance(settings.get("nprocs"), int):
            return host._replace(nprocs=settings.get("nprocs"))
        return host

    inventory = _chosen_devices(settings, inventory)
    request = _count_request(settings, cluster, roles, share)
    if request.nprocs == "all" and unlisted and not inventory.devices:
        raise MachineError(
            f"{request.origin}: this host has an accelerator that oarlock cannot count "
            f"({unlisted})",
            "give the number of ranks with -n, or add --device cpu for one rank per core",
            request.option,
            (*request.flags, "-n", "--device"),
        )
    if request.nprocs == "all":
        default_on_cpu = host.usable_cores
    elif share:
        default_on_cpu = share.slots
    else:
        default_on_cpu = cpu_slots(environ)
    nprocs = _rank_count(settings, inventory, request, default_on_cpu)
    if nprocs + roles.servers == 0:
        raise SettingError("this host would run nothing", "give it a trainer or a server")
    return host._replace(nprocs=nprocs, inventory=inventory)


def _own_name(share: Share | None) -> str:
    if share:
        return share.name
    return os.uname().nodename


def _own_address(settings: Settings, cluster: Cluster | None) -> str:
    if settings.get("address"):
        return str(settings.get("address"))
    if cluster and cluster.own_address:
        return cluster.own_address
    return LOOPBACK


def _chosen_devices(settings: Settings, inventory: Inventory) -> Inventory:
    """Check that the devices from --device and --devices exist, and keep only those."""
    kind = inventory.kind
    if settings.get("device", CPU) != CPU and not inventory.devices:
        source = settings.sources["device"]
        problem = f"{source}: no {kind.name.upper()} is visible ({inventory.why})"
        fix = f"check {kind.mask}, or use --device cpu"
        flags = (*source.flags, "--device")
        if kind.name == "xpu":
            fix += ". Here an XPU is Kunlunxin's; for Intel's GPUs, give only -n"
            flags += ("-n",)
        raise MachineError(problem, fix, source.option, flags)
    labels = settings.get("devices")
    if not labels:
        return inventory
    source = settings.sources["devices"]
    if not inventory.devices:
        fix = f"for ranks on CPU, use -n {len(labels)} instead"
        raise source.error(inventory.why, fix, flags=("-n",))
    return inventory.select(labels, source)


def _count_request(
    settings: Settings, cluster: Cluster | None, roles: Roles, share: Share | None
) -> _CountRequest:
    trainers = trainer_count(settings, cluster, roles)
    if trainers is not None:
        return _CountRequest(trainers, "--trainers", "trainers", ("--trainers",))
    if "nprocs" in settings.sources:
        source = settings.sources["nprocs"]
        return _CountRequest(settings.get("nprocs"), str(source), source.option, source.flags)
    if share and share.binding:
        return _CountRequest(share.slots, f"the host list's {counted(share.slots, 'slot')}")
    return _CountRequest(None)


def _rank_count(
    settings: Settings, inventory: Inventory, request: _CountRequest, default_on_cpu: int
) -> int:
    """Return the number of ranks, after checking a requested number against the devices."""
    available = len(inventory.devices)
    if not isinstance(request.nprocs, int):
        count = available or default_on_cpu
        if count > MAX_RANKS:
            problem = f"{count} ranks are more than a host's limit of {MAX_RANKS}"
            raise SettingError(problem, "pass -n", flags=("-n",))
        return count

    too_many = 0 < available < request.nprocs and not settings.get("share_devices")
    if settings.get("devices") and (too_many or request.nprocs < available):
        source = settings.sources["devices"]
        problem = (
            f"{request.origin} disagrees with {source}, which lists {counted(available, 'device')}"
        )
        fix = "drop the count to get one rank per device"
        flags = request.flags + source.flags
        if too_many:
            fix += ", or pass --share-devices"
            flags += ("--share-devices",)
        raise SettingError(problem, fix, request.option, flags)
    if too_many:
        raise MachineError(
            f"{request.origin} asks for more ranks than there are accelerators ({inventory.why})",
            f"use -n {available}, --share-devices or --device cpu",
            request.option,
            (*request.flags, "-n", "--share-devices", "--device"),
        )
    return request.nprocs
