"""A job's token, and the CURVE keys that follow from it."""

import contextlib
import hmac
import os
from collections.abc import Mapping
from typing import NamedTuple

import zmq
from zmq.utils import z85

from oarlock.env.inherited import TOKEN_VARIABLE

_LONGEST = 4096
SAME_TOKEN = f"set the same {TOKEN_VARIABLE} on every host, or share ~/.config/oarlock/token"


class Keys(NamedTuple):
    server_secret: bytes
    server_public: bytes
    client_secret: bytes
    client_public: bytes


def keys_from(token: bytes) -> Keys:
    server, client = (z85.encode(hmac.digest(token, role, "sha256")) for role in (b"s", b"c"))
    return Keys(server, zmq.curve_public(server), client, zmq.curve_public(client))


def new_token() -> str:
    return os.urandom(32).hex()


def find_token(environ: Mapping[str, str]) -> bytes:
    """From the variable, else from the user's file, which is made if there is none."""
    if token := environ.get(TOKEN_VARIABLE, "").strip():
        return os.fsencode(token)
    home = environ.get("HOME") or os.path.expanduser("~")
    path = os.path.join(environ.get("XDG_CONFIG_HOME") or f"{home}/.config", "oarlock", "token")
    try:
        if not os.path.lexists(path):
            _create(path)
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise ValueError(f"other users can open the token in {path}; chmod 600 it")
            data = file.read(_LONGEST + 1)
            text = data.removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise ValueError(
            f"cannot keep a token in {path} ({error.strerror}); set {TOKEN_VARIABLE} instead"
        ) from None
    if not text or len(data) > _LONGEST:
        raise ValueError(f"{path} is empty, or over a token's 4 KiB; delete it to get a new one")
    return text


def _create(path: str) -> None:
    """Hosts that share a home may all try at once, and must end up with one token."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(6).hex()}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w") as file:
            file.write(new_token() + "\n")
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
