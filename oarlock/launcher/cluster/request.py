"""All that a remote launcher tells the agent that it starts on a host.

It travels on stdin, where no shell can change it and no other user can read the token.
"""

import os
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from oarlock.env import slurm
from oarlock.env.cluster import Cluster
from oarlock.env.spec import Share
from oarlock.env.values import LOOPBACK
from oarlock.errors import MachineError
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub.messages import JobSettings

_MARK = b"oarlock\n"
DECLINED = 0  # For any other exit code, srun would print an error.


class LaunchRequest(NamedTuple):
    token: bytes
    settings: JobSettings
    job_id: str
    master: str  # If this is empty, the hub is wherever the starter's connection came from.
    port: int
    starter: str
    node_rank: int
    name: str
    slots: int
    first_rank: int
    gpus: int  # how many SLURM has given the job on this host
    may_decline: bool  # If its step has fewer, the agent exits with DECLINED instead of joining.
    # The rest are bytes, because the two hosts' locales may differ.
    folder: bytes
    flags: list[tuple[str, bytes]]
    words: list[bytes]
    environ: dict[bytes, bytes]

    def encode(self, payload: bytes) -> bytes:
        """Return what to write to the agent's stdin. `payload` is spawn()'s work, or empty."""
        head = protocol.encode(self)
        sizes = len(head).to_bytes(8, "big") + len(payload).to_bytes(8, "big")
        return b"".join([_MARK, sizes, head, payload])

    def is_declined(self, environ: Mapping[str, str]) -> bool:
        return self.may_decline and 0 < slurm.count(environ, "SLURM_GPUS_ON_NODE") < self.gpus

    def share(self, environ: Mapping[str, str]) -> Share:
        """Return this host's part in the job, given the variables that the starter has set."""
        if self.starter == "ssh":
            came_from = environ.get("SSH_CONNECTION", "").partition(" ")[0]
        else:
            came_from = environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
        master = self.master or came_from.removeprefix("::ffff:") or LOOPBACK
        least, most = self.settings.least, self.settings.most
        cluster = Cluster(least, most, master, self.port, self.node_rank, job_id=self.job_id)
        # A host list's slots are the user's own choice, while SLURM's are only its task counts.
        return Share(cluster, self.name, self.slots, self.starter == "ssh", self.gpus)


def read(stream: BinaryIO) -> tuple[LaunchRequest, bytes]:
    """Return the request, and the payload that follows it."""
    if stream.read(len(_MARK)) != _MARK:
        raise MachineError(
            f"the job's description did not reach {os.uname().nodename}",
            "does ssh have -n, or does a login script read stdin?",
        )
    head_size = int.from_bytes(stream.read(8), "big")
    payload_size = int.from_bytes(stream.read(8), "big")
    return protocol.decode(stream.read(head_size), LaunchRequest), stream.read(payload_size)
