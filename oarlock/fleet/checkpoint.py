"""Saves a job's tables as a folder of files, and loads them on any number of servers.

Each server writes its pieces into a new subfolder, in the format of `train.save`. The manifest,
`tables.json`, names those files and is replaced last, so a save that is cut short changes nothing.
"""

import contextlib
import fcntl
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.fleet.model import Entry, Model
from oarlock.fleet.shard import PIECE_BYTES, Piece, Shard
from oarlock.text import suggestion
from oarlock.train import files
from oarlock.train.inference import InferenceModel
from oarlock.writing import copy_attributes, write_file

VERSION = 1
_MANIFEST = "tables.json"
_SUBFOLDER_PATTERN = r"tables-[0-9a-f]{12}"
_FILE_PATTERN = r"\d+-\d+\.safetensors"  # The numbers are those of the server and of its file.
_DRAFT_PATTERN = rf"\.{_FILE_PATTERN}\.[0-9a-f]{{12}}"
_LARGEST_MANIFEST = 64 << 20


class Loaded(NamedTuple):
    """Tables that have been read and checked, but are not in use yet."""

    shard: Shard
    names: Sequence[str] = ()  # The checkpoint has filled these of the shard's tables.
    save_id: str = ""  # This is the subfolder's name, which differs for every save.


class _StoredTable(NamedTuple):
    shape: list[int]
    optimizer: str | None  # This is the kind of optimizer whose state was saved, if any.


class _Manifest(NamedTuple):
    tables: dict[str, _StoredTable]
    paths: list[str]


def save(
    folder: str,
    model: Model,
    has_state: bool,
    write: Callable[[str], list[str]],
    inference: InferenceModel | None = None,
) -> None:
    """Replace the checkpoint in a folder, atomically.

    `write` is given a new subfolder. It must have every shard written there, and return the names
    of the files. `has_state` says whether the shards hold their optimizers' state.

    An inference model is saved beside them, and refers to the new files for its sparse tables.
    """
    with locked(folder, writing=True):
        save_id = f"tables-{os.urandom(6).hex()}"
        subfolder = os.path.join(folder, save_id)
        previous = _subfolder_in_use(folder)
        has_model = False
        try:
            os.mkdir(subfolder)
            if previous:
                _inherit_attributes(previous, subfolder)
            names = write(subfolder)
            if not set(names) <= set(os.listdir(subfolder)):
                raise Error(f"the servers see another {folder}; save where all hosts share files")
            if previous:
                for name in names:
                    _inherit_attributes(os.path.join(previous, name), os.path.join(subfolder, name))
            paths = [f"{save_id}/{name}" for name in names]
            if inference is not None:
                inference.save(folder, paths)
                has_model = True
            manifest = {
                "format": VERSION,
                "tables": {name: _describe(entry, has_state) for name, entry in model.items()},
                "files": paths,
            }
            text = json.dumps(manifest, indent=1) + "\n"
            write_file(os.path.join(folder, _MANIFEST), text.encode())
        except BaseException:
            # The new model needs the files, and so does a manifest that has just been replaced.
            if not has_model and _subfolder_in_use(folder) != subfolder:
                _remove_subfolder(subfolder)
            raise
        for name in os.listdir(folder):
            if re.fullmatch(_SUBFOLDER_PATTERN, name) and name != save_id:
                _remove_subfolder(os.path.join(folder, name))


def _subfolder_in_use(folder: str) -> str | None:
    """Return the path of the subfolder that the manifest names, if there is a manifest to read."""
    path = os.path.join(folder, _MANIFEST)
    if os.path.isfile(path):
        with contextlib.suppress(PermissionError), open(path, errors="replace") as file:
            if found := re.search(rf'"({_SUBFOLDER_PATTERN})/', file.read(_LARGEST_MANIFEST)):
                return os.path.join(folder, found[1])
    return None


def _inherit_attributes(old: str, new: str) -> None:
    # The old file may be another user's, or may be missing if there were fewer servers.
    with contextlib.suppress(OSError):
        copy_attributes(old, new)


@interrupts.defer
def _remove_subfolder(subfolder: str) -> None:
    """Remove the files of a save, and then their folder unless the user has put others there."""
    if os.path.islink(subfolder):
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(subfolder):
            if re.fullmatch(_FILE_PATTERN, name) or re.fullmatch(_DRAFT_PATTERN, name):
                os.unlink(os.path.join(subfolder, name))
        os.rmdir(subfolder)


def write_shard(shard: Shard, subfolder: str) -> list[str]:
    """Write one shard's files into a subfolder, and return their names."""
    names = []
    for number, pieces in enumerate(_group_into_files(shard.read())):
        name = f"{shard.server}-{number}.safetensors"
        files.save([piece._asdict() for piece in pieces], os.path.join(subfolder, name))
        names.append(name)
    return names


def load(folder: str, shard: Shard, names: Sequence[str] | None, has_state: bool) -> Loaded:
    """Read the named tables, or with None all, into a new shard that is laid out like `shard`.

    An optimizer's state is read only if `has_state`, and if the same kind of optimizer saved it.
    """
    model = shard.model
    if names is None:
        names = list(model)
    fresh = Shard(model, shard.server, shard.servers)
    with locked(folder, writing=False):
        manifest = _read_manifest(folder)
        wants_state = {}
        for name in names:
            _check_shape(folder, manifest, model, name)
            ours = _optimizer_kind(model[name], has_state)
            theirs = manifest.tables[name].optimizer
            wants_state[name] = ours == theirs
            if ours and theirs and ours != theirs and shard.server == 0:
                message = f"{name} was trained with {theirs}, so its state is not loaded"
                print(f"oarlock: warning: {message}", file=sys.stderr)

        for path in manifest.paths:
            for piece in _read_pieces(path):
                if piece.name not in wants_state:
                    continue
                if not wants_state[piece.name]:
                    piece = piece._replace(steps=0, arrays=piece.arrays[:1])
                fresh.write(piece)
    save_id = os.path.basename(os.path.dirname(manifest.paths[0]))
    return Loaded(fresh, list(names), save_id)


@contextlib.contextmanager
def locked(folder: str, *, writing: bool) -> Iterator[None]:
    """Lock a folder, so that no save removes files that another process is writing or reading."""
    if writing:
        os.makedirs(folder, exist_ok=True)
        mode = "a"
        operation = fcntl.LOCK_EX
    else:
        mode = "r"
        operation = fcntl.LOCK_SH
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            lock = stack.enter_context(open(os.path.join(folder, ".lock"), mode))
            fcntl.flock(lock, operation)
        yield


def _optimizer_kind(entry: Entry, has_state: bool) -> str | None:
    if entry.optimizer is None or not has_state:
        return None
    return entry.optimizer._kind


def _describe(entry: Entry, has_state: bool) -> dict[str, Any]:
    """Return a table's entry in the manifest."""
    return {
        "shape": entry.variable.shape,
        "dtype": str(entry.variable.dtype),
        "optimizer": _optimizer_kind(entry, has_state),
    }


def _check_shape(folder: str, manifest: _Manifest, model: Model, name: str) -> None:
    """Raise Error unless both the model and the checkpoint have a table, in the same shape."""
    if name not in model:
        raise Error(f"the model has no parameter {name!r} to load{suggestion(name, model)}")
    shape = model[name].variable.shape
    if name not in manifest.tables:
        found = "lacks it"
    elif manifest.tables[name].shape != shape:
        found = f"has it as {manifest.tables[name].shape}"
    else:
        return
    raise Error(
        f"the model has {name} as {shape}, and {folder} {found}; "
        "to load only some tables, pass var_names to init_server"
    )


def _group_into_files(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Yield lists of pieces that each make a file of modest size. The last may be empty."""
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += sum(array.nbytes for array in piece.arrays)
        if size >= PIECE_BYTES:
            yield group
            group = []
            size = 0
    yield group


def _read_pieces(path: str) -> list[Piece]:
    stored = files.load(path, return_numpy=True)
    try:
        return [Piece(**fields) for fields in stored]
    except TypeError:
        raise _damaged(path, "it holds no pieces of tables") from None


def _read_manifest(folder: str) -> _Manifest:
    path = os.path.join(folder, _MANIFEST)
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        raise Error(
            f"{folder} has no {_MANIFEST}; give a folder that save_persistables wrote"
        ) from None
    try:
        # Python's own error for a number with thousands of digits would mislead the user.
        stored = json.loads(data, parse_int=lambda text: int(text[:20]))
        version = stored["format"]
        if version > VERSION:
            raise Error(f"{path} has format {version}, from a later release; upgrade oarlock")
        tables = {
            name: _StoredTable(table["shape"], table["optimizer"])
            for name, table in stored["tables"].items()
        }
        return _Manifest(tables, _checked_paths(folder, stored["files"]))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise _damaged(path, f"it names {error.filename}, which is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # The file may hold any JSON at all, so reading it can fail in each of these ways.
        raise _damaged(path, str(error)) from None


def _checked_paths(folder: str, names: list[str]) -> list[str]:
    """Return the paths of a manifest's files, which must be exactly those in its subfolder."""
    if not all(re.fullmatch(rf"{_SUBFOLDER_PATTERN}/[\w.-]+", name) for name in names):
        raise ValueError("it names a file outside its folder")
    paths = [os.path.join(folder, name) for name in names]
    listed = {os.path.basename(path) for path in paths}
    in_subfolder = os.listdir(os.path.dirname(paths[0]))
    on_disk = {name for name in in_subfolder if re.fullmatch(_FILE_PATTERN, name)}
    if listed != on_disk:
        raise ValueError(f"it and its folder disagree about {min(listed ^ on_disk)}")
    return paths


def _damaged(path: str, reason: str) -> Error:
    return Error(f"{path} is damaged ({reason}); restore the folder from a copy")
