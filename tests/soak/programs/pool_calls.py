"""The functions that a pool's trial runs on its ranks."""

import ctypes
import os
import signal

import numpy as np

import oarlock


def set_up(uses_gloo):
    variables = oarlock.namespace()
    variables["uses_gloo"] = uses_gloo
    variables.setdefault("born_as", os.getpid())
    group = variables.setdefault("group", oarlock.init())
    if group.rank < 2:
        variables["pair"] = group.subgroup([0, 1])
    if uses_gloo:
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("gloo")


def work(number, padding, culprit=None, mishap=None, moment=None):
    """Make some calls, before one of which the `culprit` has its `mishap`."""
    variables = oarlock.namespace()
    group = variables["group"]
    for step in range(4):
        if (group.rank, step) == (culprit, moment):
            mishap()
        value = np.full(1 + 50_000 * (number % 2), 10.0 * number + step)
        members = group
        if step == 1:
            if group.rank >= 2:
                continue
            members = variables["pair"]
        if step == 2 and variables["uses_gloo"]:
            import torch

            torch.distributed.all_reduce(torch.from_numpy(value))
        elif step == 2:  # A message that an abandoned call has left must not reach this one.
            sending = group.send(group.size * value, (group.rank + 1) % group.size, wait=False)
            value = group.recv(None, (group.rank - 1) % group.size)
            sending.wait()
        else:
            value = members.all_reduce(value)
        if (value != members.size * (10 * number + step)).any():
            open("wrong", "w").close()
    return number, len(padding), variables["born_as"]


def whereabouts():
    return os.getpid(), int(os.environ["OARLOCK_ATTEMPT"])


def say(line):
    print(line)


def fail():
    raise KeyError


def die():
    os._exit(3)


def get_stuck():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    open("stuck", "w").close()
    ctypes.PyDLL(None).sleep(3600)  # This holds the GIL.
