"""Finds the oarlock group behind each of torch.distributed's."""

import os
import socket
from typing import Any

import torch.distributed as dist

from oarlock.compat.torch_group import ProcessGroup
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.kernels import calls, world
from oarlock.kernels.peers.directory import PeerDirectory
from oarlock.rendezvous import api
from oarlock.rendezvous.standalone.join import join_on_one_host
from oarlock.rendezvous.store.client import RendezvousClient
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE

calls.look_past(os.path.dirname(dist.__path__[0]))


def create(options: Any) -> ProcessGroup:
    """Only a group's members call it."""
    default = dist.group.WORLD
    if isinstance(default, ProcessGroup):
        ranks = options.global_ranks_in_group or range(default.size())
        return ProcessGroup(default.group.subgroup(ranks))
    mesh, name = _connect(options.store, options.group_rank, options.group_size, options.timeout)
    return ProcessGroup(world.connect(mesh, "cpu", ParallelEnv().local_rank, name))


def _connect(keys: Any, rank: int, size: int, timeout: Any) -> tuple[PeerDirectory, str]:
    """Over the job's rendezvous if these are its ranks, as then its agent can name the absent."""
    if size == 1:
        return PeerDirectory(None, 0), ""
    place = ParallelEnv()
    launched = ADDRESS_VARIABLE in os.environ or place.local_size < place.world_size
    same = launched and (place.rank, place.world_size) == (rank, size)
    # torch's store keeps its keys when a group is destroyed and made again.
    turn = (keys.add("oarlock/arrivals", 1) - 1) // size
    keys.set(f"oarlock/{turn}/{rank}", f"{same:d} {os.urandom(16).hex()} {socket.gethostname()}")
    met = [keys.get(f"oarlock/{turn}/{each}").decode().split(" ", 2) for each in range(size)]
    name = met[0][1]
    if all(theirs == "1" for theirs, _, _ in met):
        return world.mesh_of(place, api.connect(timeout)), name
    if len({host for _, _, host in met}) > 1:
        raise Error(
            "the oarlock backend connects several hosts only if a launcher has numbered the ranks"
        )
    return PeerDirectory(RendezvousClient(join_on_one_host(name, rank, size), timeout), rank), name
