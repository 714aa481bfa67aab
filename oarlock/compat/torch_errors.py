"""Turns oarlock's errors into those that a script which was written for Gloo can catch."""

import functools
from typing import Any, NoReturn

from oarlock import interrupts
from oarlock.errors import CollectiveTimeout, Error


def raise_for_torch(error: Exception, advice: str) -> NoReturn:
    """Raise an error of the same kind that is also a RuntimeError, as all of Gloo's are.

    `advice` is added if the call itself is at fault, and not the job.
    """
    kind: type = type(error)
    if interrupts.is_interrupt(error) or isinstance(error, _Converted):
        raise error
    if isinstance(error, Error):  # It stays the same object, which the agent may have heard of.
        error.__class__ = _with_runtime_error(kind)
        if isinstance(error, CollectiveTimeout):
            error.args = (f"{error}; raise the timeout if that is too soon",)
    elif kind is TimeoutError:  # The script has given `wait` a timeout.
        raise _with_runtime_error(kind)(f"timed out: {error}") from error
    elif kind in (TypeError, ValueError):
        raise _with_runtime_error(kind)(f"{error}{advice}") from error
    raise error


class _Converted:
    """Marks an error that has been through `raise_for_torch`."""


@functools.cache
def _with_runtime_error(kind: type) -> Any:
    bases: tuple[type, ...] = kind, _Converted
    if not issubclass(kind, RuntimeError):
        bases += (RuntimeError,)
    # It keeps its name, by which the agent knows a victim. A pickle finds only `kind` by that name.
    members = {"__module__": kind.__module__, "__reduce__": lambda error: (kind, error.args)}
    return type(kind.__name__, bases, members)
