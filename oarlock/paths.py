"""Finds the user's folders, and keeps the modules in them out of oarlock's own processes.

This is imported while the working folder may still hide the standard library. So it uses only
modules that Python has loaded before it starts a program.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# The package `oarlock` lies in this folder.
INSTALL_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# The empty entry of sys.path is the working folder. Python 3.10 has no -P to leave it out.
_RUN_MODULE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
    "from oarlock import paths; paths.run_module(sys.argv.pop(1))"
)


def home_folder(environ: "Mapping[str, str]") -> str | None:
    """Return the user's home folder, or None if neither HOME nor the passwd file names one.

    The folder may not exist, or may be read-only.
    """
    home = environ.get("HOME", "")
    if not os.path.isabs(home):
        import pwd

        try:
            home = pwd.getpwuid(os.getuid()).pw_dir
        except KeyError:
            return None
    if not os.path.isabs(home):
        return None
    return home


def user_folder(environ: "Mapping[str, str]", variable: str, default: str) -> str | None:
    """Return the folder in a variable such as XDG_CONFIG_HOME, or else one such as "~/.config".

    A leading ~ stands for the home folder, also in the variable, where no shell may have replaced
    it. None is returned if the home folder is needed and there is none.
    """
    folder = environ.get(variable) or default
    first, _, rest = folder.partition("/")
    if first != "~":
        return folder
    home = home_folder(environ)
    if home is None:
        return None
    return os.path.join(home, rest.lstrip("/"))


def working_folder() -> str | None:
    """Return the working folder, or None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def hide_working_folder() -> None:
    """Take the working folder off sys.path, so that a queue.py there is not taken for Python's.

    `python -m` puts it there, and so may PYTHONPATH. It stays if packages are installed in it. The
    standard library is then moved to the front, ahead of any other folder in PYTHONPATH.
    """
    here = working_folder()
    library = os.path.dirname(os.__file__)
    standard = [library, os.path.join(library, "lib-dynload")]
    others = []
    for entry in sys.path:
        holds_packages = entry == INSTALL_FOLDER or entry.endswith("-packages")
        if holds_packages or (entry and os.path.realpath(entry) != here):
            others.append(entry)
    if INSTALL_FOLDER not in others:
        others.append(INSTALL_FOLDER)
    sys.path[:] = dict.fromkeys([*standard, *others])


def blame_shadowing_file(error: BaseException) -> None:
    """Raise ImportError if this error comes from a file that has replaced a standard module."""
    # The suspects are the modules that the error has passed through, and those that it names.
    suspects = []
    traceback = error.__traceback__
    while traceback:
        suspects.append(traceback.tb_frame.f_globals)
        traceback = traceback.tb_next
    for word in str(error).split("'"):
        suspects.append(getattr(sys.modules.get(word), "__dict__", {}))
    standard_library = os.path.dirname(os.__file__) + os.sep
    for module in suspects:
        file = str(module.get("__file__"))
        is_elsewhere = file.endswith(".py") and not file.startswith(standard_library)
        if is_elsewhere and module.get("__name__") in sys.stdlib_module_names:
            problem = f"{file} hides Python's own module of that name"
            raise ImportError(f"{problem}; rename it") from error


def python_command(module: str) -> list[str]:
    """Return a command that runs one of our modules as `python -m` would, but from any folder."""
    return [sys.executable, "-c", _RUN_MODULE, INSTALL_FOLDER, module]


def rank_program(name: str) -> str:
    """Return the file of one of our programs for ranks. As a script it sees no working folder."""
    return os.path.join(INSTALL_FOLDER, "oarlock", "kernels", "programs", f"{name}.py")


def run_module(module: str) -> None:
    """Run a module as the program. This is what `python_command` calls in the new process."""
    hide_working_folder()
    import runpy

    runpy.run_module(module, run_name="__main__", alter_sys=True)
