"""What an agent tells the hub about itself, and what it makes of the round that the hub starts."""

import contextlib
import os

from oarlock.env import addresses
from oarlock.env.ports import Ports
from oarlock.env.roles import Roles
from oarlock.env.spec import Spec
from oarlock.errors import SettingError
from oarlock.launcher.cluster.hub_connection import Master
from oarlock.launcher.round import Round
from oarlock.rendezvous.hub.messages import HostInfo, JobSettings, RoundHosts, RoundStarted


def job_settings(spec: Spec) -> JobSettings:
    """Return what all hosts must agree on. Their ranks, devices, paths and arguments may differ."""
    assert spec.cluster
    least, most = spec.cluster.least, spec.cluster.most
    nnodes: str | int = least
    if least < most:
        nnodes = f"{least}:{most}"
    # Without an id from the user or the scheduler, only its script tells one job from another.
    job_id = None
    script = None
    if "job_id" in spec.sources or spec.cluster.job_id:
        job_id = spec.job_id
    else:
        script = _script_name(spec.command)
    options = {
        "--job-id": job_id,
        "--nnodes": nnodes,
        "the script (which may differ under one --job-id)": script,
        "--max-restarts": spec.max_restarts,
        "--timeout": spec.timeout,
        "--stall-timeout": spec.stall_timeout,
        "--exit-timeout": spec.exit_timeout,
    }
    return JobSettings(least, most, options, spec.last_call)


def _script_name(command: tuple[str, ...]) -> str:
    program, *arguments = [word for word in command[:3] if word != "-m"]
    if arguments and "python" in os.path.basename(program):
        return os.path.basename(arguments[0])
    return os.path.basename(program)


def describe_host(spec: Spec, ports: Ports, master: Master, has_hub: bool) -> HostInfo:
    """Raises SettingError if this host lacks the interface that the user named."""
    assert spec.cluster
    host = spec.host
    chosen_address = _chosen_address(spec)
    endpoints = []
    if not spec.is_remote_launcher:
        for (address, _), port in zip(host.endpoints, ports.endpoints, strict=True):
            if address == host.address:  # Any other address was listed by the user, and stays.
                address = chosen_address or master.route
            endpoints.append((address, port))
    hub_address = ""
    if not chosen_address:
        hub_address = master.address
    node_rank = spec.cluster.node
    if spec.cluster.is_dynamic and node_rank == 0 and not has_hub:
        node_rank = None  # All hosts may have asked for 0, and then the master should get it.
    return HostInfo(
        host.name,
        node_rank,
        ranks=endpoints[: host.nprocs],
        servers=endpoints[host.nprocs :],
        store_ports=(ports.master, ports.paddle, ports.jax),
        has_hub=has_hub,
        hub_address=hub_address,
        accepts_any_place=spec.cluster.is_dynamic,
        gloo_port=ports.gloo,
    )


def _chosen_address(spec: Spec) -> str:
    """Return the address that the user chose for this host, or nothing."""
    if "address" in spec.sources or (spec.cluster and spec.cluster.own_address):
        return spec.host.address
    if not spec.interface or spec.is_remote_launcher:
        return ""
    known = addresses.interfaces()
    if not known.get(spec.interface):
        choices = ", ".join(f"{name} ({found[0]})" for name, found in known.items() if found)
        problem = f"{spec.sources['interface']}: {spec.host.name} has only {choices}"
        raise SettingError(problem, option="interface")
    return known[spec.interface][0]


def read_round(spec: Spec, hosts: RoundHosts, started: RoundStarted) -> Round:
    """Complete this host's spec with what the hub says. Raises SettingError if it cannot run."""
    if not any(hosts.rank_counts):
        raise SettingError("none of its hosts has a trainer")
    members = []
    endpoint_ports = []
    for position, (name, count) in enumerate(zip(hosts.names, hosts.rank_counts, strict=True)):
        ranks = []
        if position == started.position:
            ranks = started.ranks
        elif hosts.ranks:
            ranks = hosts.ranks[position]
        servers = hosts.servers.get(position, [])
        # Each agent plans only its own ranks, so other hosts' devices and cores do not matter.
        roles = Roles(len(servers), tuple(ranks), tuple(servers))
        address = hosts.addresses[position]
        members.append(spec.host._replace(name=name, address=address, nprocs=count, roles=roles))
        endpoint_ports += [port for _, port in ranks] or [0] * count
        endpoint_ports += [port for _, port in servers]
    own = members[started.position]
    with contextlib.suppress(OSError):
        own = own._replace(interface=addresses.interface_of(own.address))
    members[started.position] = own
    master_addr = next(member.address for member in members if member.nprocs)
    spec = spec._replace(job_id=started.job_id, host=own, master_addr=master_addr)
    ports = Ports(*hosts.store_ports, tuple(endpoint_ports), hosts.gloo_port, not hosts.ranks)
    return Round(started.number, started.restarts_used, spec, members, ports, started.position)
