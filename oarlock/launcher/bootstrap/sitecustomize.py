"""The bootstrap's entry point, which Python imports before it looks at a rank's script.

This module runs the user's own `sitecustomize`, hides the bootstrap from the script, and installs
the patches. The variable OARLOCK_BOOTSTRAP says what the process is for:

    RANK:STDERR_INODE:SOCKET_PATH   It is a rank, and its agent listens at that path.
    template:DESCRIPTOR             It is the template, which preloads modules and forks the ranks.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)


def _main() -> None:
    address = os.environ.pop("OARLOCK_BOOTSTRAP", "")
    # These can be imported only while this folder is on the path.
    connections = _import_unseen("_oarlock_connection")
    patches = _import_unseen("_oarlock_patches")
    endings = _import_unseen("_oarlock_endings")
    imports = _import_unseen("_oarlock_imports")
    children = _import_unseen("_oarlock_children")
    _remove_folder_from_paths()
    try:
        _run_users_sitecustomize()
    finally:  # Python reports an error in the user's module and goes on, so the bootstrap does too.
        if address.startswith("template:"):
            address = _serve_as_template(int(address.partition(":")[2]), endings)
        if address and connections and patches and endings and imports:
            agent = connections.connect(address)
            if agent:
                patches.install_all(agent, children)
                endings.install_all(agent)
                imports.install_all(agent, children, endings)


def _import_unseen(name: str) -> "Any":
    """Import a module without leaving it in sys.modules. Return None if it cannot work here."""
    if sys.version_info < (3, 7):  # noqa: UP036
        return None
    try:
        __import__(name)
    except Exception:  # For example, a file of the user's hides a module of the standard library.
        return None
    return sys.modules.pop(name)


def _remove_folder_from_paths() -> None:
    """Restore sys.path and PYTHONPATH, so that the rank's children start without the bootstrap."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    inherited = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    remaining = [entry for entry in inherited if entry != _FOLDER]
    if remaining:
        os.environ["PYTHONPATH"] = os.pathsep.join(remaining)


def _run_users_sitecustomize() -> None:
    """Import the `sitecustomize` that Python would have found without this one, if there is any."""
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        # The import that is running this module expects to find a module under its name.
        sys.modules.setdefault(__name__, this_module)


def _serve_as_template(descriptor: int, endings: "Any") -> str:
    """Preload modules and fork ranks. Each new rank returns from here with its own address.

    The template itself never returns, because it would go on to run the script.
    """

    def exit_code() -> int:
        if endings is None:
            return 0
        return int(endings.exit_code())

    try:
        folder_with_oarlock = os.path.normpath(os.path.join(_FOLDER, "../../.."))
        sys.path.append(folder_with_oarlock)
        from oarlock.launcher.preload import server

        sys.path.pop()
        return server.serve(descriptor, exit_code)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "sitecustomize":
    _main()
