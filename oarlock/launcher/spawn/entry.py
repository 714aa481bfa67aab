"""The script that spawn() starts, as `entry.py keeper PAYLOAD ERRORS`, and that its ranks run, as
`entry.py rank PAYLOAD`.

PAYLOAD is the descriptor of the file that payloads.py describes. Nothing of oarlock can be imported
until the caller's sys.path, which is in that file, has been put in place. ERRORS is that of a file
in which the launcher tells the caller why it could not go on.
"""

import marshal
import os
import sys

if __name__ == "__main__":
    role = sys.argv[1]
    payload = int(sys.argv[2])
    header_size = int.from_bytes(os.pread(payload, 8, 0), "big")
    header = marshal.loads(os.pread(payload, header_size, 8))
    own_folder = os.path.dirname(os.path.realpath(__file__))
    default_path = [entry for entry in sys.path if entry != own_folder]
    was_forked_from_template = "oarlock.launcher.preload.server" in sys.modules
    if not was_forked_from_template:
        sys.path[:] = header["path"]
    elif sys.path[0] == own_folder:
        del sys.path[0]  # The rest is the caller's already, as the preloaded modules have left it.

    if role == "keeper":
        from oarlock import paths

        # That was the caller's oarlock. But a queue.py of the caller's must not replace Python's.
        sys.path[:0] = default_path
        paths.hide_working_folder()
        from oarlock.launcher.base import program

        program.report_to(int(sys.argv[3]))
        try:
            from oarlock.launcher.keeper import Keeper

            if header["is_pool"]:  # Ctrl-C is for the pool's call, and its caller passes it on.
                import signal

                signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.set_inheritable(header["channel"], False)  # The ranks must not hold it open.
            keeper = Keeper()  # This forks the agent, which loads while we go on.

            from oarlock.launcher.spawn.payloads import caller_in

            words = [__file__, "rank", str(payload)]
            os._exit(keeper.run(header["flags"], words, caller_in(header)))
        except Exception as error:
            os._exit(program.report(error))

    if header["in_notebook"]:
        from oarlock.launcher.notebook import rank

        rank.install()

    from oarlock.launcher.spawn import payloads, worker

    worker.run(payload, payloads.caller_in(header))
