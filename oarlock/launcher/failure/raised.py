"""An exception in a rank, as the agent or a pool's caller knows it. Ranks import this too."""

import re
from typing import NamedTuple

# These are the ways in which oarlock, Gloo, NCCL and the frameworks' stores say that a peer has
# gone. DDP passes our errors on inside a RuntimeError, and Paddle says TIMEOUT for a loss too.
_LOST_A_PEER = (
    r"oarlock\.(PeerLost|CollectiveTimeout|CollectiveMismatch)"
    r"|oarlock\.[\w.]*GroupDropped"
    r"|RuntimeError: .*callback: (PeerLost|CollectiveTimeout|CollectiveMismatch|GroupDropped)"
    r"|torch\.distributed\.DistNetworkError.*(closed|reset|Broken pipe)"
    r"|.*\bgloo\b.*(Connection (closed|reset) by peer|Broken pipe|Socket (unexpectedly )?closed)"
    r"|.*\bgloo\b.*(Timed out waiting|Connection timed out|TIMEOUT self_rank)"
    r"|.*\bNCCL\b.*(ncclRemoteError|remote process exited)"
)
_LONGEST_HEADLINE = 200


def tells_of_lost_peer(text: str) -> bool:
    return bool(re.match(_LOST_A_PEER, text[:2000], re.DOTALL))


class Raised(NamedTuple):
    """An exception that ended a script."""

    summary: str  # This has the form "Type: message".
    origin: str  # This is the summary of the first exception in its chain.
    traceback: str
    printed: bool  # The rank has written the traceback to stderr itself.

    @property
    def is_effect(self) -> bool:
        """True if the exception was only the effect of another rank's failure."""
        return tells_of_lost_peer(self.origin)

    @property
    def is_timeout(self) -> bool:
        return self.is_effect and "Timed out waiting" in self.origin

    @property
    def found_no_route(self) -> bool:
        """True if one of oarlock's own calls could not connect to a rank of another host."""
        # A victim's error quotes that of the rank which it has lost, so only the start counts.
        _, _, reason = self.origin.partition(" cannot finish: ")
        return bool(re.match(r"\w+ \d+ is on a host to which there is no route", reason))

    @property
    def headline(self) -> str:
        """One line that names the error."""
        text = self.summary
        if tells_of_lost_peer(text):
            # A collective in a `finally` block may have failed on top of the real error.
            text = self.origin
        first_line = text.partition("\n")[0]
        if first_line == text and len(first_line) <= _LONGEST_HEADLINE:
            return first_line
        return f"{first_line[:_LONGEST_HEADLINE]} ..."
