"""What the tests of watching share."""

import json

# A straggler calls `lag` in each step. The slower the machine makes the rest of a step, the longer
# it sleeps, so it stays the cause of most of the waiting.
LAG = """\
import time
lagged_at = []
def lag():
    rest_of_step = time.monotonic() - lagged_at.pop() if lagged_at else 0
    time.sleep(0.15 + min(5 * rest_of_step, 3))
    lagged_at.append(time.monotonic())
"""


def said(job):
    """Return oarlock's own lines, less those that say only that hosts are slow to start."""
    lines = job.err.splitlines()
    return [line for line in lines if "oarlock:" in line and "hosts are here" not in line]


def bars(folder, rank):
    """Return a rank's calls from the timeline in `trace.json`."""
    trace = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event for event in trace if event["ph"] == "X" and event["pid"] == rank]
