"""Finds a job's token, and derives from it the keys for ZeroMQ's CURVE encryption."""

import contextlib
import hmac
import os
from collections.abc import Mapping
from typing import NamedTuple

import zmq
from zmq.utils import z85

from oarlock import paths
from oarlock.env.inherited import TOKEN_VARIABLE
from oarlock.errors import SettingError

SAME_TOKEN = f"set the same {TOKEN_VARIABLE} on every host, or share ~/.config/oarlock/token"

_LONGEST_TOKEN = 4096
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Keys(NamedTuple):
    """The two key pairs of a job. Everyone who has the token derives the same four keys."""

    server_secret: bytes
    server_public: bytes
    client_secret: bytes
    client_public: bytes


def keys_from(token: bytes) -> Keys:
    server_secret = z85.encode(hmac.digest(token, b"s", "sha256"))
    client_secret = z85.encode(hmac.digest(token, b"c", "sha256"))
    return Keys(
        server_secret=server_secret,
        server_public=zmq.curve_public(server_secret),
        client_secret=client_secret,
        client_public=zmq.curve_public(client_secret),
    )


def new_token() -> str:
    return os.urandom(32).hex()


def find_token(environ: Mapping[str, str]) -> bytes:
    """Return the token from its variable, or else from the user's file, which is made if absent."""
    from_variable = environ.get(TOKEN_VARIABLE, "").strip()
    if from_variable:
        return os.fsencode(from_variable)
    config = paths.user_folder(environ, "XDG_CONFIG_HOME", "~/.config")
    if config is None:
        raise SettingError(
            "there is no home folder in which to keep the job's token",
            f"set the same {TOKEN_VARIABLE} on every host",
        )
    path = os.path.join(config, "oarlock", "token")
    try:
        if not os.path.lexists(path):
            _create_token_file(path)
        return _read_token_file(path)
    except OSError as error:
        problem = f"cannot keep a token in {path} ({error.strerror})"
        raise SettingError(problem, f"set {TOKEN_VARIABLE} instead") from None


def _read_token_file(path: str) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            raise SettingError(f"other users can open the token in {path}", "chmod 600 it")
        data = file.read(_LONGEST_TOKEN + 1)
    token = data.removeprefix(_BYTE_ORDER_MARK).strip()
    if not token or len(data) > _LONGEST_TOKEN:
        problem = f"{path} is empty, or over a token's 4 KiB"
        raise SettingError(problem, "delete it to get a new one")
    return token


def _create_token_file(path: str) -> None:
    """Write a new token to `path`, unless another process gets there first.

    Hosts that share a home may all try at once, and must end up with the same token. So each
    writes a draft and then links it into place, which only one of them can do.
    """
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(6).hex()}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w") as file:
            os.fchmod(descriptor, 0o600)  # The umask may have taken the owner's rights too.
            file.write(new_token() + "\n")
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
