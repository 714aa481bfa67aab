"""Runs the `oarlock` command, and `python -m oarlock`."""

import gc
import sys


def main() -> None:
    # Every job waits for the imports below. The garbage collector would spend a tenth of that time
    # searching objects that are here to stay.
    gc.disable()
    from oarlock.launcher.keeper import Keeper

    keeper = None
    if sys.argv[1:2] == ["launch"]:
        # The keeper forks the agent at once, which then does its imports on another core while
        # this process imports Typer.
        keeper = Keeper()
    try:
        from oarlock.cli import app

        gc.freeze()
        gc.enable()
        app(prog_name="oarlock", obj=keeper)
    finally:
        if keeper:
            keeper.close()


if __name__ == "__main__":
    main()
