"""What an engine runs on each host: an ordinary keeper and agent, which their front directs."""

import os
import select
import sys

from oarlock.launcher.cluster import request
from oarlock.launcher.keeper import Keeper
from oarlock.launcher.spawn import payloads


def main() -> int:
    try:
        job, payload = request.read(sys.stdin.buffer)
        os.chdir(job.folder)
    except (ValueError, OSError) as error:
        print(f"oarlock: error: {error}", file=sys.stderr)
        return 2
    lifeline = os.dup(0)  # it ends when the front does
    if select.select([lifeline], [], [], 0)[0]:  # so start nothing that would need cleaning up
        return 1
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environb.update(job.environ)
    flags = [(name, os.fsdecode(text)) for name, text in job.flags]
    words, origin = list(map(os.fsdecode, job.words)), None
    if payload:
        descriptor, origin = payloads.rehome(
            payload, range(job.first_rank, job.first_rank + job.slots)
        )
        words[-1] = str(descriptor)
    return Keeper().run(flags, words, origin, (tuple(job), lifeline))


if __name__ == "__main__":
    os._exit(main())
