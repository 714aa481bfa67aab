"""Says so when a script may have failed because oarlock holds the port that it wanted."""

import re

from oarlock.launcher.failure.outcome import Failure

# The last of these is how gRPC, and so JAX, says it.
_IN_USE = r"(?im)^.*(address already in use|EADDRINUSE|Failed to add port to server).*$"
# Servers name a port as in "port: 80", "[::]:80", "10.0.0.1:80" or "('10.0.0.1', 80)".
_PORT = r"(?:\bport\W{1,3}|(?:\]|\*|\.\d+|localhost):|', )(\d{1,5})\b"


def explain(failure: Failure, master_port: int, hub_port: int) -> None:
    """Add a paragraph to the failure's detail, if it applies. `hub_port` is 0 on one host."""
    errors = [match[0] for match in re.finditer(_IN_USE, failure.detail)]
    if failure.rank is None or not errors:
        return
    named = {int(port) for error in errors for port in re.findall(_PORT, error)}
    hints = []
    if hub_port in named or (hub_port and not named):
        hints.append(
            f"oarlock itself holds port {hub_port} on the master's host, where the hosts meet. If "
            f"the script wants that port, give it the one in MASTER_PORT ({master_port}) instead."
        )
    if master_port in named or not named:
        hints.append(
            f"oarlock reserves MASTER_PORT ({master_port}). A script can bind that port with "
            "SO_REUSEADDR, except while PyTorch's store is on it."
        )
    if hints:
        failure.detail += "\n\n" + "\n".join(hints)
