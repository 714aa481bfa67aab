"""The exceptions that users catch. They go by their public names, as in `oarlock.PeerLost`."""


class Error(Exception):
    """The base of oarlock's own errors."""

    __module__ = "oarlock"


class CollectiveMismatch(Error):
    """The ranks disagree on the operation, shape, dtype or root."""

    __module__ = "oarlock"


class PeerLost(Error):
    """A rank that this call needs has failed or exited."""

    __module__ = "oarlock"


class CollectiveTimeout(Error, TimeoutError):
    """A rank that this call needs is alive but did not arrive in time."""

    __module__ = "oarlock"
