"""Finds out whether a command uses MPI, and which protocol and files that MPI has.

A Python rank needs no such search: its bootstrap tells the agent when it imports mpi4py. But a
compiled program must have its variables from the start, so the command is searched for one.
"""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from oarlock.env.inner_launchers import is_python
from oarlock.errors import MachineError

Protocol = Literal["pmi", "pmix"]

# Scripts read these to learn their place before MPI has started, as to choose a GPU.
_RANK = "OMPI_COMM_WORLD_RANK", "PMI_RANK"
_SIZE = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"
_LOCAL_RANK = "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK", "MPI_LOCALRANKID"
_LOCAL_SIZE = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"

_LONGEST_SCRIPT = 1 << 20
_MOST_WORDS = 1000
_MOST_PROGRAMS = 32
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_LAUNCHERS = {"mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun", "srun"}
# These are the names under which MPICH, Intel MPI, Open MPI and their distributions install it.
_MPI_LIBRARY = r"libmpi(ch|_abi|_cray|_gnu\w*)?\.so"
_WITHOUT_BOOTSTRAP = r"python[\d.]*(\s+-\w+)*\s+-\w*[IES]|PYTHONPATH=(?!\S*PYTHONPATH)"
# Open MPI 4 loads PMIx through a plugin. That either links to the library, or contains it.
_PMIX_PLUGINS = ("openmpi/mca_pmix_*[0-9]x.so", "openmpi/lib/openmpi*/mca_pmix_*[0-9]x.so")


class Library(NamedTuple):
    """An MPI, as far as serving it goes."""

    protocol: Protocol
    files: Sequence[str] = ()  # These are the MPI's library and all that it loads, if known.


class Findings(NamedTuple):
    library: Library | None = None  # A compiled program in the command links to this.
    variables: Sequence[str] = ()  # A script for mpi4py names these of those in `place_of`.
    names_mpi4py: bool = False  # The command or its script does.
    hides_mpi4py: bool = False  # Such a script will run without the bootstrap.


def examine(command: Sequence[str], environ: Mapping[str, str]) -> Findings:
    """Look at the files that a command names, and at those that a wrapper script among them does.

    A Python script is not searched for programs. Those that it starts are not the rank.
    """
    if is_python(command[0]):
        scripts = [word for word in command if word.endswith(".py")][:1]
        return _examine_python(" ".join(command), scripts)
    words = [command[0], *_split(" ".join(command[1:]))]
    texts = [" ".join(command)]
    for path in list(_find_files(words, [os.curdir], environ)):
        text = _read_script(path)
        is_shell_script = path.endswith((".sh", ".bash")) or re.match(r"#!.*sh\b", text)
        if is_shell_script:
            texts.append(re.sub(r"(?m)^\s*#.*", "", text))
            words += _split(texts[-1])
    if _LAUNCHERS & {os.path.basename(word) for word in words}:  # That will serve its own ranks.
        return Findings()
    folders = [os.curdir, os.path.dirname(command[0])]
    programs, scripts = [], []
    for path in _find_files(words, folders, environ):
        if path.endswith(".py"):
            scripts.append(path)
        elif _may_use_mpi(path):
            programs.append(path)
    for program in programs[:_MOST_PROGRAMS]:
        if library := identify(_libraries_of(program, environ)):
            return Findings(library)
    return _examine_python("\n".join(texts), scripts)


def identify(files: Sequence[str]) -> Library | None:
    """Say which MPI is among a process's shared libraries, if any is."""
    names = [os.path.basename(path) for path in files]
    if not any(re.match(_MPI_LIBRARY, name) for name in names):
        return None
    # MPICH can be built for PMIx too, and then speaks nothing else.
    if any(name.startswith(("libmpi.so.40", "libopen-pal", "libpmix")) for name in names):
        return Library("pmix", files)
    return Library("pmi", files)


def find_pmix(library: Library, environ: Mapping[str, str]) -> str:
    """Return the PMIx that belongs to an MPI, since a server of another version may not suit it.

    If the MPI's files are not known, the one that mpi4py or the shell would choose is taken.
    """
    import glob

    files = [path for path in library.files if os.path.isabs(path)]
    if not any(re.match(_MPI_LIBRARY, os.path.basename(path)) for path in files):
        files = _files_of_usual_open_mpi(environ)
    for path in files:
        if os.path.basename(path).startswith("libpmix"):
            return path
    for folder in dict.fromkeys(os.path.dirname(path) for path in files):
        for pattern in _PMIX_PLUGINS:
            for plugin in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
                return plugin
    raise MachineError(
        "cannot find Open MPI's PMIx library",
        "put that MPI's mpirun on PATH, or its libmpi.so.40 on LD_LIBRARY_PATH",
    )


def open_mpi_prefix(library: Library) -> str:
    """Return where Open MPI is installed, or ''. One from a wheel cannot find its own files."""
    for path in library.files:
        prefix = os.path.dirname(os.path.dirname(path))
        if path.startswith(f"{prefix}/lib/libmpi.so") and os.path.isdir(f"{prefix}/share/openmpi"):
            return prefix
    return ""


def libfabric_providers(library: Library) -> str:
    """Return the folder of Intel MPI's network drivers, or ''. One from a wheel cannot find it."""
    for path in library.files:
        folder, name = os.path.split(path)
        if name.startswith("libmpi.so") and os.path.isfile(f"{folder}/libfabric/libtcp-fi.so"):
            return f"{folder}/libfabric"
    return ""


def place_of(rank: int, size: int, local_rank: int, local_size: int) -> dict[str, str]:
    """Return the variables by which the launchers of all MPIs tell a rank its place."""
    rows = (_RANK, rank), (_SIZE, size), (_LOCAL_RANK, local_rank), (_LOCAL_SIZE, local_size)
    return {name: str(value) for names, value in rows for name in names}


def _files_of_usual_open_mpi(environ: Mapping[str, str]) -> list[str]:
    places = environ.get("MPI4PY_LIBMPI", "").split(os.pathsep)
    places += environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    # The last of these stands for the system, which may have the library without its programs.
    for program in environ.get("PYTHON_EXEC") or sys.executable, "mpirun", "/usr/bin/env":
        if path := shutil.which(program, path=environ.get("PATH")):
            prefix = os.path.dirname(os.path.dirname(path))
            places += [f"{prefix}/lib{end}" for end in ("", "64", f"/{os.uname()[4]}-linux-gnu")]
    for path in filter(None, places):
        if os.path.isdir(path):
            path = os.path.join(path, "libmpi.so.40")
        if os.path.isfile(path):
            return [path, *_libraries_of(path, environ)]
    return []


def _examine_python(shell_code: str, scripts: Iterable[str]) -> Findings:
    text = "\n".join([shell_code, *map(_read_script, scripts)])
    if "mpi4py" not in text:
        return Findings()
    names = *_RANK, *_SIZE, *_LOCAL_RANK, *_LOCAL_SIZE
    named = [name for name in names if re.search(rf"\b{name}\b", text)]
    is_hidden = bool(re.search(_WITHOUT_BOOTSTRAP, shell_code))
    return Findings(None, named, names_mpi4py=True, hides_mpi4py=is_hidden)


def _split(text: str) -> list[str]:
    """Cut shell code into all that may be a file's name."""
    without_variables = re.sub(r"\$\w+", " ", text)
    return list(dict.fromkeys(re.findall(r"[\w./+@~-]+", without_variables)))[:_MOST_WORDS]


def _find_files(
    words: Iterable[str], folders: Sequence[str], environ: Mapping[str, str]
) -> Iterator[str]:
    """A path may begin with a variable, as "$HERE/app" does, so it is tried as relative too."""
    seen = set()
    for word in words:
        paths = [word, *(os.path.join(folder, word.lstrip("/")) for folder in folders)]
        path = next(filter(os.path.isfile, paths), None)
        path = path or shutil.which(word, path=environ.get("PATH"))
        if path and path not in seen:
            seen.add(path)
            yield path


def _read_start(path: str, size: int) -> bytes:
    if os.path.isfile(path):  # Reading a pipe would take its bytes away from the ranks.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(size)
    return b""


def _read_script(path: str) -> str:
    if b"\0" in _read_start(path, 512):
        return ""
    return _read_start(path, _LONGEST_SCRIPT).decode(errors="replace")


def _may_use_mpi(path: str) -> bool:
    """Rule out what can be without starting a process, as most jobs use no MPI."""
    if is_python(path) or not os.access(path, os.X_OK) or _read_start(path, 4) != b"\x7fELF":
        return False
    # A wrapper names many of the system's tools. Their lists of libraries come early in the file.
    if os.path.dirname(path) in _SYSTEM_FOLDERS:
        return b"libmpi" in _read_start(path, _LONGEST_SCRIPT)
    return True


def _libraries_of(path: str, environ: Mapping[str, str]) -> list[str]:
    """Return the paths of the libraries that a file would load, or the names of missing ones."""
    import subprocess

    try:
        command = ["ldd", os.path.abspath(path)]
        variables = {**environ, "PATH": os.pathsep.join([environ.get("PATH", ""), os.defpath])}
        listing = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    found = re.findall(r"(?m)^\s*(\S+)(?: => (?:(/.*) \(0x|not found))?", os.fsdecode(listing))
    return [os.path.normpath(path or name) for name, path in found]
