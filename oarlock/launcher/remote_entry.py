"""The program that ssh or srun runs on each host for a remote launcher.

It reads the job from stdin, and then becomes an ordinary keeper with its agent.
"""

import os
import select
import sys

from oarlock.errors import UsageError
from oarlock.launcher.base import program
from oarlock.launcher.cluster import request
from oarlock.launcher.description import RemoteStart
from oarlock.launcher.keeper import Keeper
from oarlock.launcher.spawn import payloads
from oarlock.rendezvous import protocol


def main() -> int:
    try:
        launch, payload = request.read(sys.stdin.buffer)
        os.chdir(launch.folder)
    except (UsageError, protocol.Refusal, OSError) as error:
        program.say(f"error: {error}")
        return program.REFUSED
    launcher_has_gone, _, _ = select.select([0], [], [], 0)
    if launcher_has_gone:  # Start nothing that would then need cleaning up.
        return 1
    if launch.is_declined(os.environ):
        return request.DECLINED
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environb.update(launch.environ)
    flags = [(name, os.fsdecode(text)) for name, text in launch.flags]
    words = [os.fsdecode(word) for word in launch.words]
    caller = None
    if payload:  # The job comes from spawn(), and its last word is the payload's descriptor.
        ranks = range(launch.first_rank, launch.first_rank + launch.slots)
        descriptor, caller = payloads.copy_to_this_host(payload, ranks)
        words[-1] = str(descriptor)
    return Keeper().run(flags, words, caller, RemoteStart(protocol.encode(launch), lifeline))


if __name__ == "__main__":
    try:
        os._exit(main())
    except Exception as error:
        os._exit(program.report(error))
