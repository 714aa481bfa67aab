import gc
import sys


def main() -> None:
    # Every job waits for these imports. The collector would spend a tenth of their time searching
    # objects that are here to stay, and the agent can do its share on another core.
    gc.disable()
    from oarlock.launcher.keeper import Keeper

    keeper = Keeper() if sys.argv[1:2] == ["launch"] else None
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
