"""The script that spawn() starts, as `entry.py keeper PAYLOAD`. Ranks run `entry.py rank PAYLOAD`.

PAYLOAD is the descriptor of the file that payloads.py describes. Nothing of oarlock can be imported
until the caller's sys.path, which is in that file, has been put in place.
"""

import marshal
import os
import sys

if __name__ == "__main__":
    role = sys.argv[1]
    payload = int(sys.argv[2])
    header_size = int.from_bytes(os.pread(payload, 8, 0), "big")
    header = marshal.loads(os.pread(payload, header_size, 8))
    was_forked_from_template = "oarlock.launcher.preload.server" in sys.modules
    if not was_forked_from_template:
        sys.path[:] = header["path"]
    elif sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]  # The rest is the caller's already, as the preloaded modules have left it.

    if role == "keeper":
        from oarlock.launcher.keeper import Keeper

        os.set_inheritable(header["channel"], False)  # The ranks must not hold it open.
        keeper = Keeper()  # This forks the agent, which loads while we go on.

        from oarlock.launcher.spawn.payloads import caller_in

        words = [__file__, "rank", str(payload)]
        os._exit(keeper.run(header["flags"], words, caller_in(header)))

    from oarlock.launcher.spawn import payloads, worker

    worker.run(payload, payloads.caller_in(header))
