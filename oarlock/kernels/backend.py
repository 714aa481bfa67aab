"""What Group needs from a backend."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from oarlock.kernels.calls import Call

if TYPE_CHECKING:
    from oarlock.kernels.arrays import Array

Methods = Mapping[str, Callable[..., Any]]


class Backend:
    """Moves and reduces plain buffers, whose arguments Group has checked.

    This base class is itself the backend of a rank that is alone, where no call has any work.
    """

    name = "alone"

    def shortcuts(self, general: Methods) -> Methods:
        """Faster stand-ins for Group's methods, which pass what they cannot do on to `general`."""
        return {}

    def all_reduce(self, call: Call, data: "Array") -> None:
        pass

    def broadcast(self, call: Call, data: "Array") -> None:
        pass

    def barrier(self) -> None:
        pass

    def decline(self, name: str, reason: str) -> None:
        """This rank's call was invalid. Fail the peers' matching calls, without waiting."""
