"""Turns the words after the options into the command of each rank, and checks that it can run."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec

from oarlock.env.settings import Settings
from oarlock.errors import SettingError
from oarlock.text import did_you_mean


def resolve(
    words: Sequence[str], settings: Settings, environ: Mapping[str, str]
) -> tuple[str, ...]:
    """Return the command that runs `words`, whose first is a script, a module or a program."""
    require_target(words)
    target, *args = words
    python = environ.get("PYTHON_EXEC") or sys.executable
    no_python = settings.get("no_python")
    if settings.get("module") and not settings.get("run_path"):
        if no_python:
            problem = "-m runs a Python module, so it cannot go with --no-python"
            raise SettingError(problem, "drop one", "no-python", ("-m", "--no-python"))
        if python == sys.executable:  # There is no telling which modules another Python has.
            if target.endswith(".py") and os.path.exists(target):
                problem = f"-m takes a module, but {target} is a file"
                raise SettingError(problem, "drop -m", "module", ("-m",))
            if not _has_module(target, environ, [os.getcwd()]):
                fix = "check the name, or install it"
                if advice := python_advice(python, environ):
                    fix += f". {advice}"
                raise SettingError(f"{python} has no module {target!r}", fix)
        return (_find_python(python, environ), "-m", target, *args)
    if settings.get("run_path") or (not no_python and _is_script(target, environ)):
        _check_script(target)
        return (_find_python(python, environ), target, *args)
    return (_find_program(target, environ), *args)


def require_target(words: Sequence[str]) -> None:
    """Refuse a command line that has only options."""
    if not words:
        fix = "name a script, a program, or a module after -m"
        raise SettingError("nothing to run", fix, flags=("-m",))


def check_preload(
    command: Sequence[str], settings: Settings, environ: Mapping[str, str], path: Sequence[str]
) -> None:
    """Check that ranks can be forked to run `command`, and that the modules to preload exist.

    The modules are looked for in `path`, or if that is empty, where Python would look first.
    """
    source = settings.sources["preload"]
    if not _can_be_forked(command):
        raise SettingError(
            f"{source} works only for a script or a module that runs on oarlock's own Python",
            "launch that directly, with no wrapper and no PYTHON_EXEC",
            source.option,
            source.flags,
        )
    target = command[1]
    if not path and target == "-m":
        path = [os.getcwd()]
    elif not path:
        path = [os.path.dirname(os.path.realpath(target))]
    for item in settings.get("preload"):
        module = item.partition(":")[0]
        if not _has_module(module, environ, path):
            fix = "check the name, or install it"
            if other := _active_python(sys.executable, environ):
                fix += f". The active environment has another Python: run oarlock on {other}"
            raise source.error(f"{sys.executable} has no module {module!r}", fix)


def python_advice(python: str, environ: Mapping[str, str]) -> str:
    """Advise a user whose `python` lacks a module, or return '' if no other Python is in sight."""
    other = _active_python(python, environ)
    if not other:
        return ""
    return (
        "The active environment has another Python: "
        f"to launch a script on that, set PYTHON_EXEC={shlex.quote(other)}"
    )


def _active_python(python: str, environ: Mapping[str, str]) -> str:
    """Return the Python of the active venv or conda environment, unless `python` is from there."""
    active = environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX", "")
    other = os.path.join(active, "bin", "python")
    if not active or not os.path.exists(other):
        return ""
    # Only the folders are resolved, because the Pythons of all venvs link to the same program.
    if os.path.realpath(os.path.dirname(other)) == os.path.realpath(os.path.dirname(python)):
        return ""
    return other


def _can_be_forked(command: Sequence[str]) -> bool:
    """Say whether this Python runs a script or a module, with no option of the interpreter's."""
    if len(command) < 2 or command[0] != sys.executable:
        return False
    return command[1] == "-m" or not command[1].startswith("-")


def _is_script(target: str, environ: Mapping[str, str]) -> bool:
    """Say whether `target` is for Python to run, as opposed to a program that runs by itself."""
    if target.endswith((".py", ".pyc", ".pyz")):
        return True
    if os.path.isfile(target):
        # A program's first bytes say how it is run. Like torchrun, give other files to Python.
        with contextlib.suppress(OSError), open(target, "rb") as file:
            is_program = _may(os.X_OK, target) and file.read(4).startswith((b"#!", b"\x7fELF"))
            return not is_program and not target.endswith((".sh", ".bash"))
    if shutil.which(target, path=environ.get("PATH")):
        return False
    return os.path.exists(os.path.join(target, "__main__.py"))


def _check_script(path: str) -> None:
    if not os.path.exists(path):
        folder, name = os.path.split(os.path.abspath(path))
        neighbours = []
        with contextlib.suppress(OSError):
            neighbours = os.listdir(folder)
        fix = did_you_mean(name, neighbours) or "check its path"
        raise SettingError(f"there is no script {name} in {folder}", fix)
    if not _may(os.R_OK, path):
        raise SettingError(f"the script {path} is not readable", "check its permissions")


def _may(mode: int, path: str) -> bool:
    """Do what `os.access` does, but with this process's capabilities, which the ranks will have."""
    return os.access(path, mode, effective_ids=True)


def _has_module(name: str, environ: Mapping[str, str], path: Sequence[str]) -> bool:
    # Looking deeper than the top package would import that package, which can take seconds.
    top = name.partition(".")[0]
    folders = [*path, *environ.get("PYTHONPATH", "").split(os.pathsep)]
    if not top:
        return False
    return bool(top in sys.modules or PathFinder.find_spec(top, folders) or find_spec(top))


def _find_python(python: str, environ: Mapping[str, str]) -> str:
    if not os.path.isfile(python) and not shutil.which(python, path=environ.get("PATH")):
        problem = f"PYTHON_EXEC={shlex.quote(python)}: there is no such program"
        raise SettingError(problem, "give the path of a Python, such as .venv/bin/python")
    return _find_program(python, environ)


def _find_program(name: str, environ: Mapping[str, str]) -> str:
    """Return the name under which a program can be executed, from PATH or from this folder."""
    if shutil.which(name, path=environ.get("PATH")):
        return name
    if not os.path.exists(name):
        raise SettingError(f"{name!r} is neither a file nor a program on PATH", "check its name")
    if os.path.isdir(name):
        raise SettingError(f"{name} is a folder with no __main__.py", "name the script inside it")
    if not _may(os.X_OK, name):
        fix = "chmod +x it, or put its interpreter before it"
        raise SettingError(f"{name} is not executable", fix)
    return os.path.join(os.curdir, name)
