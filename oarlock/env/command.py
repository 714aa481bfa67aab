"""Turn what follows the options into the command that each rank runs, checking that it can."""

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec

from oarlock.env.settings import Settings
from oarlock.text import suggestion


def resolve(
    words: Sequence[str], settings: Settings, environ: Mapping[str, str]
) -> tuple[str, ...]:
    if not words:
        raise ValueError("nothing to run; name a script, a program, or a module after -m")
    target, *args = words
    python = environ.get("PYTHON_EXEC") or sys.executable
    no_python = settings.get("no_python")
    if settings.get("module"):
        if no_python:
            raise ValueError("-m runs a Python module, so it cannot go with --no-python; drop one")
        if python == sys.executable:
            if target.endswith(".py") and os.path.exists(target):
                raise ValueError(f"-m takes a module, but {target} is a file; drop -m")
            _check_module(target, environ, [os.getcwd()])
        return (_program(python, environ), "-m", target, *args)
    if not no_python and (settings.get("run_path") or _is_script(target, environ)):
        _check_script(target)
        return (_program(python, environ), target, *args)
    return (_program(target, environ), *args)


def check_preload(
    command: Sequence[str], settings: Settings, environ: Mapping[str, str], path: Sequence[str]
) -> None:
    source = settings.sources["preload"]
    program, target = (*command, "-")[:2]
    if program != sys.executable or (target.startswith("-") and target != "-m"):
        raise ValueError(
            f"{source} works only for a script or a module that runs on oarlock's own Python; "
            "launch that directly, with no wrapper and no PYTHON_EXEC"
        )
    first = os.getcwd() if target == "-m" else os.path.dirname(os.path.realpath(target))
    for item in settings.get("preload"):
        try:
            _check_module(item.partition(":")[0], environ, path or [first])
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None


def _is_script(target: str, environ: Mapping[str, str]) -> bool:
    if target.endswith((".py", ".pyc", ".pyz")):
        return True
    if os.path.isfile(target):  # a program says how it is run; torchrun gives the rest to Python
        with contextlib.suppress(OSError), open(target, "rb") as file:
            is_program = os.access(target, os.X_OK) and file.read(4).startswith((b"#!", b"\x7fELF"))
            return not is_program and not target.endswith((".sh", ".bash"))
    on_path = shutil.which(target, path=environ.get("PATH"))
    return not on_path and os.path.exists(os.path.join(target, "__main__.py"))


def _check_script(path: str) -> None:
    if not os.path.exists(path):
        folder, name = os.path.split(os.path.abspath(path))
        neighbours = (
            os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
        )
        hint = suggestion(name, neighbours) or "; check its path"
        raise ValueError(f"there is no script {name} in {folder}{hint}")
    if not os.access(path, os.R_OK):
        raise ValueError(f"the script {path} is not readable; check its permissions")


def _check_module(name: str, environ: Mapping[str, str], path: Sequence[str]) -> None:
    # Looking deeper than the top package would import it, and that can take seconds.
    top = name.partition(".")[0]
    folders = [*path, *environ.get("PYTHONPATH", "").split(os.pathsep)]
    if not top or not (top in sys.modules or PathFinder.find_spec(top, folders) or find_spec(top)):
        raise ValueError(f"{sys.executable} has no module {name!r}; check the name, or install it")


def _program(name: str, environ: Mapping[str, str]) -> str:
    if shutil.which(name, path=environ.get("PATH")):
        return name
    if not os.path.exists(name):
        raise ValueError(f"{name!r} is neither a file nor a program on PATH; check its name")
    if os.path.isdir(name):
        raise ValueError(f"{name} is a folder with no __main__.py; name the script inside it")
    if not os.access(name, os.X_OK):
        raise ValueError(f"{name} is not executable; chmod +x it, or put its interpreter before it")
    return os.path.join(os.curdir, name)
