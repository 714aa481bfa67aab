"""Runs the `oarlock` command, and `python -m oarlock`."""

import gc
import os
import sys

from oarlock import paths


def main() -> None:
    # Every job waits for the imports below. The garbage collector would spend a tenth of that time
    # searching objects that are here to stay.
    gc.disable()
    paths.hide_working_folder()
    from oarlock.launcher.base import program

    try:
        if sys.argv[1:2] == ["launch"]:
            _launch()
        else:
            # A closed stdout is opened for reading, so that a command which prints is told.
            program.prepare(null_mode=os.O_RDONLY)
            _run_command(keeper=None)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        sys.exit(program.report(error))


def _launch() -> None:
    from oarlock.launcher.keeper import Keeper

    # The keeper forks the agent at once, which then does its imports on another core while this
    # process imports Typer.
    keeper = Keeper()
    try:
        _run_command(keeper)
    finally:
        keeper.close()


def _run_command(keeper: object) -> None:
    import signal

    from oarlock.cli import app, launch
    from oarlock.views import streams

    if keeper:  # Typer would spend 15 ms on the options of the other commands.
        app.registered_commands = [
            each for each in app.registered_commands if each.callback is launch
        ]
    gc.freeze()
    gc.enable()
    streams.protect()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Our parent may have left some blocked.
    try:
        app(prog_name="oarlock", obj=keeper)
    finally:
        sys.stdout.flush()  # A failure could not change the exit code any later than this.


if __name__ == "__main__":
    main()
