"""Runs the `oarlock` command, and `python -m oarlock`."""

import gc
import os
import sys

from oarlock import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from oarlock.launcher.keeper import Keeper


def main() -> None:
    # Every job waits for the imports below. The garbage collector would spend a tenth of that time
    # searching objects that are here to stay.
    gc.disable()
    paths.hide_working_folder()
    from oarlock.launcher.base import program

    try:
        if sys.argv[1:2] == ["launch"]:
            code = _launch()
        else:
            # A closed stdout is opened for reading, so that a command which prints is told.
            program.prepare(null_mode=os.O_RDONLY)
            code = _run_command(keeper=None)
    except KeyboardInterrupt:
        code = 130
    except Exception as error:
        code = program.report(error)
    sys.exit(code)


def _launch() -> int:
    from oarlock.launcher.keeper import Keeper

    # The keeper forks the agent at once, which then does its imports on another core while this
    # process imports Click.
    keeper = Keeper()
    try:
        return _run_command(keeper)
    finally:
        keeper.close()


def _run_command(keeper: "Keeper | None") -> int:
    import signal

    from oarlock import cli
    from oarlock.views import streams

    gc.freeze()
    gc.enable()
    streams.protect()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Our parent may have left some blocked.
    try:
        return cli.main(sys.argv[1:], keeper)
    finally:
        sys.stdout.flush()  # A failure could not change the exit code any later than this.


if __name__ == "__main__":
    main()
