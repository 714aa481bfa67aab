"""Where arrays live, and which library works on them there."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np

from oarlock.env.kinds import KINDS
from oarlock.errors import Error
from oarlock.kernels.nccl import cuda


class Place(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.number}"

    @property
    def library(self) -> Any:
        if self.kind == "cpu":
            return np
        if self.kind == "gpu":
            return cuda.load_cupy()
        raise Error(
            f"oarlock can launch ranks on {self.kind.upper()}s, but has no kernels for them; "
            "use set_device('cpu'), or run the script on Paddle itself"
        )

    def entered(self) -> Any:
        """A context in which new arrays are made here."""
        xp = self.library
        return contextlib.nullcontext() if xp is np else xp.cuda.Device(self.number)

    def hold(self, array: Any) -> Any:
        """The array, or a copy if it is elsewhere."""
        if self.kind == "cpu":
            return to_host(array)
        with self.entered():
            return self.library.asarray(array)


CPU = Place("cpu")

_current: Place | None = None


def as_place(device: str | Place) -> Place:
    if isinstance(device, Place):
        return device
    found = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(device).lower().replace("cuda", "gpu"))
    if not found or found[1] not in KINDS:
        raise ValueError(f"a device is one of {', '.join(KINDS)}, or like 'gpu:1'; not {device!r}")
    return Place(found[1], int(found[2] or (cuda.own_device() if found[1] == "gpu" else 0)))


def set_device(device: str | Place) -> Place:
    """Where new tensors go from now on."""
    global _current
    place = as_place(device)
    if place.kind == "gpu":
        if place.number >= (count := cuda.device_count()):
            raise ValueError(f"there is no {place}: CUDA sees {count}")
        place.entered().use()
    _current = place
    return place


def current() -> Place:
    """By default the rank's GPU, if it has one and CuPy."""
    return _current or set_device("gpu" if cuda.is_wanted() else CPU)


def get_device() -> str:
    return str(current())


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else cuda.load_cupy()


def place_of(array: Any) -> Place:
    return CPU if library_of(array) is np else Place("gpu", array.data.device_id)


def to_host(array: Any) -> Any:
    return np.asarray(array) if library_of(array) is np else array.get()
