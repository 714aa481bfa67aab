"""How a program reports its steps to the trial, and takes orders from it.

Each rank appends a line to `steps.RANK` for each step that it has finished, and notes a wrong
value in `wrong`. The trial writes an order to `order`, or makes the file `enough` to end the job.
While the file `rest` exists, the steps are slower.
"""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

SETTINGS = json.loads(Path("settings.json").read_text())
LONG = 3600  # No timeout of this length fires.


class Order(NamedTuple):
    name: str = ""
    culprit: int = -1
    number: int = 0


def rank():
    return int(os.environ["RANK"])


def begin():
    print(f"began attempt {os.environ['OARLOCK_ATTEMPT']} as {os.getpid()}", flush=True)
    if SETTINGS["daemon"]:
        _start_daemon()


@functools.cache
def _start_daemon():
    """Leave a process for oarlock to end."""
    return subprocess.Popen(["sleep", str(LONG)], start_new_session=True)


def check(is_right, what):
    if not is_right:
        Path("wrong").write_text(f"{what} on rank {rank()}")


def finish(step, digest="-"):
    attempt = os.environ["OARLOCK_ATTEMPT"]
    os.write(1, f"step {step} of attempt {attempt}\n".encode())
    with open(f"steps.{rank()}", "a") as file:
        file.write(f"{attempt} {os.getpid()} {step} {digest}\n")
    # One rank at a time rests. That spares the cores, and faults find the others inside a call.
    if step % int(os.environ["WORLD_SIZE"]) == rank() and "last_step" not in SETTINGS:
        time.sleep(0.01)
        for _ in range(10):
            if os.path.exists("rest"):
                time.sleep(0.03)


def next_order(broadcast):
    """Return this step's order on all ranks, and obey it if it is one for any program."""
    order = Order(*broadcast(_read_order() if rank() == 0 else None))
    if rank() == order.culprit:
        if order.name == "raise":
            raise KeyError("a bad batch")
        if order.name == "exit":
            sys.exit(3)
        if order.name == "leave":
            os._exit(0)
        if order.name == "sleep":
            time.sleep(LONG)
        if order.name == "suspend":
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(LONG)
        if order.name == "late":
            while not os.path.exists(f"go-on.{order.number}"):
                time.sleep(0.05)
    return order


def next_order_in(group):
    """Do the same for a program that uses oarlock's groups, with the orders that need those."""
    import numpy as np

    import oarlock

    order = next_order(group.broadcast_object)
    if order.name in ("sleep", "suspend"):
        # Only the call that can never end has a short timeout, so a busy machine does no harm.
        oarlock.init(SETTINGS["backend"], timeout=3).barrier()
    if order.name == "mismatch":
        group.all_reduce(np.ones(3 + (group.rank == order.culprit)))
    if order.name == "late":
        run_at_own_place(order, "group.barrier()", group=group)
    return order


def run_at_own_place(order, source, **variables):
    """Run code as the file `order-N.py`, because oarlock warns only once of each place."""
    exec(compile(source, f"order-{order.number}.py", "exec"), variables)


def _read_order():
    if os.path.exists("enough"):
        return ["enough"]
    with contextlib.suppress(FileNotFoundError):
        order = json.loads(Path("order").read_text())
        os.unlink("order")
        return order
    return []
