"""The script that spawn() starts: `entry.py keeper|rank PAYLOAD`.

Nothing of ours can be imported until the caller's sys.path is in place.
"""

import marshal
import os
import sys

if __name__ == "__main__":
    role, payload = sys.argv[1], int(sys.argv[2])
    header = marshal.loads(os.pread(payload, int.from_bytes(os.pread(payload, 8, 0), "big"), 8))
    if "oarlock.launcher.preload.server" not in sys.modules:
        sys.path[:] = header["path"]
    elif sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]  # the rest is the caller's already, as the preloaded modules left it
    if role == "keeper":
        from oarlock.launcher.keeper import Keeper
        from oarlock.launcher.spawn.payloads import origin_in

        os.set_inheritable(header["channel"], False)
        words = [__file__, "rank", str(payload)]
        os._exit(Keeper().run(header["flags"], words, origin_in(header)))

    from oarlock.launcher.spawn import worker

    worker.run(payload, header)
