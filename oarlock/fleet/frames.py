"""Reads the arrays that follow a message as raw frames."""

from typing import Any

import numpy as np

from oarlock import interrupts
from oarlock.rendezvous.protocol import Refusal


def array_from(frame: Any, dtype: Any, *shape: int) -> Any:
    """Return a frame as an array, or raise Refusal if the frame's length does not fit the shape."""
    try:
        array = np.frombuffer(frame, dtype).reshape(shape)
    except ValueError as error:
        if interrupts.is_interrupt(error):
            raise
        raise Refusal(
            f"a frame of {len(frame):,} bytes is no {np.dtype(dtype)}{list(shape)}"
        ) from None
    if not array.flags.aligned:  # ZeroMQ packs small frames together, at any offset.
        return array.copy()
    return array
