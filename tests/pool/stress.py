"""Puts a pool through a random sequence of errors, interrupts and kills.

Usage: stress.py SEED TURNS [gloo]

Each answer must belong to its own call, a rank that has not been killed must keep its variables,
and the collectives must work after every mishap. A hang prints the stacks, and exits with code 1.
"""

import contextlib
import ctypes
import faulthandler
import os
import random
import signal
import sys
import threading
import time

import numpy as np

import oarlock

SIZE = 3
USES_GLOO = "gloo" in sys.argv
HANG = 120  # seconds


def set_up():
    variables = oarlock.namespace()
    variables.setdefault("born_as", os.getpid())
    group = variables.setdefault("group", oarlock.init())
    if group.rank < 2:
        variables["pair"] = group.subgroup([0, 1])
    if USES_GLOO:
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("gloo")


def work(number, padding, culprit=None, mishap=None, moment=None):
    """Make some collectives, before one of which the `culprit` has its `mishap`."""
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
        if step == 2 and USES_GLOO:
            import torch

            torch.distributed.all_reduce(torch.from_numpy(value))
        else:
            value = members.all_reduce(value)
        assert (value == members.size * (10 * number + step)).all(), "calls have been mixed up"
    return number, len(padding), variables["born_as"]


def fail():
    raise KeyError


def die():
    os._exit(3)


def get_stuck():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    open("stuck", "w").close()
    ctypes.PyDLL(None).sleep(10 * HANG)  # This holds the GIL.


def interrupt(*_):
    raise KeyboardInterrupt


def interrupt_again(unraisable):
    """Python discards an interrupt that comes in a destructor."""
    assert unraisable.exc_type is KeyboardInterrupt, unraisable
    signal.setitimer(signal.ITIMER_REAL, 0.01)


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


class Stress:
    def __init__(self, pool, seed):
        self.pool = pool
        self.random = random.Random(seed)
        self.number = 0
        self.pids = pool.run(os.getpid)
        pool.run(set_up)

    def call(self, *mishap):
        self.number += 1
        padding = bytes(self.random.choice([0, 0, 1 << 17, 5 << 20]))
        if self.random.random() < 0.3:
            results = self.pool.submit(work, self.number, padding, *mishap).result()
        else:
            results = self.pool.run(work, self.number, padding, *mishap)
        assert results == [(self.number, len(padding), pid) for pid in self.pids], results

    def call_with(self, mishap, rank):
        error = None
        try:
            self.call(rank, mishap, self.random.randrange(4))
        except oarlock.RankFailed as raised:
            error = raised
        assert error is not None
        assert error.rank == rank, error

    def call_for_ever(self):
        while True:
            self.call()
            self.call_with(fail, self.random.randrange(SIZE))

    def delay(self):
        return 10 ** self.random.uniform(-4.5, -0.5)

    def error(self):
        self.call_with(fail, self.random.randrange(SIZE))

    def interrupt(self):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, self.delay())
            self.call_for_ever()
        self.pool.interrupt()  # The signal may have come between `submit` and `result`.
        while self.pool.busy:
            time.sleep(0.01)

    def death(self):
        rank = self.random.randrange(SIZE)
        self.call_with(die, rank)
        self.replace([rank])

    def kill(self):
        """The kills come at any moment: in a call, in a repair, or while a rank is replaced."""
        ranks = self.random.sample(range(SIZE), self.random.choice([1, 1, 2]))
        timers = [threading.Timer(self.delay(), kill, [self.pids[rank]]) for rank in ranks]
        for timer in timers:
            timer.start()
        while any(timer.is_alive() for timer in timers):
            self.number += 1
            with contextlib.suppress(oarlock.RankFailed):
                mishap = self.random.choice([(), (0, fail, 1)])
                results = self.pool.run(work, self.number, b"", *mishap)
                assert [result[0] for result in results] == [self.number] * SIZE
        self.replace(ranks)

    def stuck(self):
        rank = self.random.randrange(SIZE)
        future = self.pool.submit(work, 0, b"", rank, get_stuck, self.random.randrange(4))
        while not os.path.exists("stuck"):
            time.sleep(0.01)
        os.remove("stuck")
        self.pool.interrupt()
        while repr(self.pool).count("running") > 1:
            time.sleep(0.01)
        self.pool.interrupt()
        assert "interrupted" in str(future.exception())
        self.replace([rank])

    def replace(self, ranks):
        with contextlib.suppress(KeyboardInterrupt):  # The user may be impatient.
            signal.setitimer(signal.ITIMER_REAL, self.delay())
            with contextlib.suppress(oarlock.RankFailed):
                self.pool.run(os.getpid)
            time.sleep(HANG)
        while True:  # A call may begin before the pool has heard of the last death.
            with contextlib.suppress(oarlock.RankFailed):
                pids = self.pool.run(os.getpid)
                if all(pids[rank] != self.pids[rank] for rank in ranks):
                    break
        assert {rank for rank in range(SIZE) if pids[rank] != self.pids[rank]} == set(ranks)
        self.pids = pids
        self.pool.run(set_up)


def main():
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = interrupt_again
    with oarlock.Pool(SIZE, preload=["torch" if USES_GLOO else "numpy"]) as pool:
        stress = Stress(pool, int(sys.argv[1]))
        mishaps = [stress.error, stress.interrupt, stress.death, stress.kill, stress.stuck]
        for turn in range(int(sys.argv[2])):
            faulthandler.dump_traceback_later(HANG, exit=True)
            (mishap,) = stress.random.choices(mishaps, weights=[4, 10, 2, 4, 1])
            print(turn, mishap.__name__, flush=True)
            mishap()
            if stress.random.random() < 0.5:
                stress.call()
        stress.call()


if __name__ == "__main__":
    main()
