"""What an agent says of itself to the hub, and what it makes of the hub's answer."""

import contextlib
import os

from oarlock.env import addresses
from oarlock.env.ports import Ports
from oarlock.env.roles import Roles
from oarlock.env.spec import Spec
from oarlock.launcher.cluster.peers import Round
from oarlock.rendezvous.hub import roster
from oarlock.rendezvous.hub.roster import HostInfo, JobSettings


def terms_of(spec: Spec) -> JobSettings:
    """Hosts may differ in their ranks, devices, paths and arguments."""
    assert spec.cluster
    least, most = spec.cluster.least, spec.cluster.most
    named = "job_id" in spec.sources or spec.cluster.job_id
    words = [word for word in spec.command[:3] if word != "-m"]
    program = words[1] if words[1:] and "python" in os.path.basename(words[0]) else words[0]
    settings = {
        "--job-id": spec.job_id if named else None,
        "--nnodes": f"{least}:{most}" if least < most else least,
        "the script (which may differ under one --job-id)": None
        if named
        else os.path.basename(program),
        "--max-restarts": spec.max_restarts,
        "--timeout": spec.timeout,
        "--stall-timeout": spec.stall_timeout,
        "--exit-timeout": spec.exit_timeout,
    }
    return JobSettings(least, most, settings)


def seat_of(spec: Spec, ports: Ports, master: str, route: str) -> HostInfo:
    """`route` is this host's address on the way to the master. Raises ValueError."""
    assert spec.cluster
    host, own = spec.host, _chosen_address(spec)
    listed = () if spec.is_remote_launcher else zip(host.endpoints, ports.endpoints, strict=True)
    endpoints = [((own or route) if a == host.address else a, port) for (a, _), port in listed]
    ranks, servers = endpoints[: host.nprocs], endpoints[host.nprocs :]
    return HostInfo(
        host.name, spec.cluster.node, ranks, servers, ports[:3], False, "" if own else master
    )


def _chosen_address(spec: Spec) -> str:
    if "address" in spec.sources or (spec.cluster and spec.cluster.own_address):
        return spec.host.address
    if not spec.interface or spec.is_remote_launcher:
        return ""
    if not (known := addresses.interfaces()).get(spec.interface):
        choices = ", ".join(f"{name} ({found[0]})" for name, found in known.items() if found)
        raise ValueError(f"{spec.sources['interface']}: {spec.host.name} has only {choices}")
    return known[spec.interface][0]


def round_of(
    spec: Spec, position: int, number: int, restarts: int, job_id: str, packed: bytes
) -> Round:
    """Raises ValueError."""
    rows, stores = roster.unpack(packed)
    members = [
        spec.host._replace(
            name=name,
            address=[*ranks, *servers, ("", 0)][0][0],
            nprocs=len(ranks),
            roles=Roles(len(servers), tuple(map(tuple, ranks)), tuple(map(tuple, servers))),
        )
        for name, ranks, servers in rows
    ]
    if not (master := next((member.address for member in members if member.nprocs), "")):
        raise ValueError("none of its hosts has a trainer")
    with contextlib.suppress(OSError):
        interface = addresses.interface_of(members[position].address)
        members[position] = members[position]._replace(interface=interface)
    spec = spec._replace(job_id=job_id, host=members[position], master_addr=master)
    endpoints = tuple(port for _, ranks, servers in rows for _, port in [*ranks, *servers])
    ports = Ports(stores[0], stores[1], stores[2], endpoints)
    return Round(number, restarts, spec, members, ports, position)
