"""All that a front tells the agent that it starts on a host.

It travels on stdin, where no shell can change it and no other user can read the token.
"""

import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from oarlock.env.cluster import Cluster
from oarlock.env.spec import Share
from oarlock.env.values import LOOPBACK
from oarlock.rendezvous import protocol

_MARK = b"oarlock\n"


class LaunchRequest(NamedTuple):
    token: bytes
    terms: Any
    job_id: str
    master: str  # empty for wherever the engine was started from
    port: int
    node: int
    name: str
    slots: int
    first_rank: int
    binding: bool
    # These are bytes, as the two sides' locales may differ.
    folder: bytes
    flags: list[tuple[str, bytes]]
    words: list[bytes]
    environ: Mapping[bytes, bytes]

    def encode(self, payload: bytes) -> bytes:
        """The payload is spawn()'s."""
        head = protocol.encode_fields(*self)
        sizes = (len(part).to_bytes(8, "big") for part in (head, payload))
        return b"".join([_MARK, *sizes, head, payload])

    def share(self, environ: Mapping[str, str]) -> Share:
        came_from = environ.get("SSH_CONNECTION", "").partition(" ")[0]
        if not self.binding:
            came_from = environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
        master = self.master or came_from.removeprefix("::ffff:") or LOOPBACK
        cluster = Cluster(
            self.terms[0], self.terms[1], master, self.port, self.node, job_id=self.job_id
        )
        return Share(cluster, self.name, self.slots, self.binding)


def read(stream: BinaryIO) -> tuple[LaunchRequest, bytes]:
    if stream.read(len(_MARK)) != _MARK:
        raise ValueError(
            f"the job's description did not reach {os.uname().nodename}; "
            "does ssh have -n, or does a login script read stdin?"
        )
    sizes = [int.from_bytes(stream.read(8), "big") for _ in range(2)]
    return LaunchRequest(*protocol.decode_fields(stream.read(sizes[0]))), stream.read(sizes[1])
