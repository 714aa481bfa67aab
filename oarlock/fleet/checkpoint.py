"""The tables as a folder of files.

Each server writes its pieces into a new subfolder, in the format of `train.save`. `tables.json`
names those files and is replaced last, so a save that is cut short changes nothing.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from oarlock import linux
from oarlock.errors import Error
from oarlock.fleet.model import Entry, Model
from oarlock.fleet.shard import PIECE, Piece, Shard
from oarlock.text import suggestion
from oarlock.train import files

VERSION = 1
_MANIFEST = "tables.json"
_SUBFOLDER = r"tables-[0-9a-f]{12}"
_LARGEST_MANIFEST = 64 << 20


def save(folder: str, model: Model, has_state: bool, write: Callable[[str], list[str]]) -> None:
    """`write` has all shards written into a subfolder, and returns the names of the files."""
    with locked(folder, writing=True):
        fresh = f"tables-{os.urandom(6).hex()}"
        os.mkdir(os.path.join(folder, fresh))
        try:
            names = [f"{fresh}/{name}" for name in write(os.path.join(folder, fresh))]
            if not set(map(os.path.basename, names)) <= set(os.listdir(f"{folder}/{fresh}")):
                raise Error(f"the servers see another {folder}; save where all hosts share files")
        except BaseException:
            shutil.rmtree(os.path.join(folder, fresh), ignore_errors=True)
            raise
        tables = {name: _described(entry, has_state) for name, entry in model.items()}
        text = json.dumps({"format": VERSION, "tables": tables, "files": names}, indent=1)
        linux.replace_file(os.path.join(folder, _MANIFEST), f"{text}\n".encode())
        for name in os.listdir(folder):
            if re.fullmatch(_SUBFOLDER, name) and name != fresh:
                shutil.rmtree(os.path.join(folder, name), ignore_errors=True)


def write_shard(shard: Shard, subfolder: str) -> list[str]:
    names = []
    for number, pieces in enumerate(_batches(shard.read())):
        names.append(f"{shard.server}-{number}.safetensors")
        files.save([piece._asdict() for piece in pieces], os.path.join(subfolder, names[-1]))
    return names


class Loaded(NamedTuple):
    """Read and checked, but not in use yet."""

    shard: Shard
    names: Sequence[str] = ()
    origin: str = ""  # which save it is from


def load(folder: str, shard: Shard, only: Sequence[str] | None, has_state: bool) -> Loaded:
    """These tables, or all, for `shard.take_over`."""
    with locked(folder, writing=False):
        return _load(folder, shard, only, has_state)


def _load(folder: str, shard: Shard, only: Sequence[str] | None, has_state: bool) -> Loaded:
    model, (stored, paths) = shard.model, _read_manifest(folder)
    names = list(model if only is None else only)
    with_state = set()
    for name in names:
        if name not in model:
            raise Error(f"the model has no parameter {name!r} to load{suggestion(name, model)}")
        ours, theirs = _described(model[name], has_state), stored.get(name)
        if theirs is None or theirs["shape"] != ours["shape"]:
            found = f"has it as {theirs['shape']}" if theirs else "lacks it"
            raise Error(
                f"the model has {name} as {ours['shape']}, and {folder} {found}; "
                "to load only some tables, pass var_names to init_server"
            )
        if theirs["optimizer"] == ours["optimizer"]:
            with_state.add(name)
        elif theirs["optimizer"] and ours["optimizer"] and not shard.server:
            message = f"{name} was trained with {theirs['optimizer']}, so its state is not loaded"
            print(f"oarlock: warning: {message}", file=sys.stderr)
    fresh = Shard(model, shard.server, shard.servers)
    for path in paths:
        for piece in (Piece(**fields) for fields in files.load(path, return_numpy=True)):
            if piece.name in with_state:
                fresh.write(piece)
            elif piece.name in names:
                fresh.write(piece._replace(steps=0, arrays=piece.arrays[:1]))
    return Loaded(fresh, names, os.path.basename(os.path.dirname(paths[0])))


def _described(entry: Entry, has_state: bool) -> dict[str, Any]:
    kind = entry.optimizer._kind if entry.optimizer and has_state else None
    return {"shape": entry.variable.shape, "dtype": str(entry.variable.dtype), "optimizer": kind}


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = list[Piece](), 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + sum(array.nbytes for array in piece.arrays)) >= PIECE:
            yield batch
            batch, size = [], 0
    yield batch


def _read_manifest(folder: str) -> tuple[dict[str, Any], list[str]]:
    path = os.path.join(folder, _MANIFEST)
    if not os.path.exists(path):
        raise Error(f"{folder} has no {_MANIFEST}; give a folder that save_persistables wrote")
    try:
        with open(path, "rb") as file:
            manifest = json.loads(file.read(_LARGEST_MANIFEST), parse_int=lambda n: int(n[:20]))
        if (version := manifest["format"]) > VERSION:
            raise Error(f"{path} has format {version}, from a later release; upgrade oarlock")
        tables = {
            name: {key: table[key] for key in ("shape", "optimizer")}
            for name, table in manifest["tables"].items()
        }
        if not all(re.fullmatch(rf"{_SUBFOLDER}/[\w.-]+", name) for name in manifest["files"]):
            raise ValueError("it names a file outside its folder")
        paths = [os.path.join(folder, name) for name in manifest["files"]]
        on_disk = os.listdir(os.path.dirname(paths[0]))
        if odd := {*map(os.path.basename, paths)} ^ {n for n in on_disk if n[0].isdigit()}:
            raise ValueError(f"it and its folder disagree about {min(odd)}")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OSError) as error:
        raise Error(f"{path} is damaged ({error!s}); restore the folder from a copy") from None
    return tables, paths


@contextlib.contextmanager
def locked(folder: str, *, writing: bool) -> Iterator[None]:
    """Or a save would clear away what another process is writing or reading."""
    if writing:
        os.makedirs(folder, exist_ok=True)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            lock = held.enter_context(open(os.path.join(folder, ".lock"), "w" if writing else "r"))
            fcntl.flock(lock, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        yield
