"""A pool that goes through errors, interrupts and kills. The trial's own process is its caller.

Each answer must belong to its own call, a rank that has not been killed must keep its variables,
and the collectives must work after every fault.
"""

import contextlib
import importlib.util
import signal
import sys
import threading
import time

import psutil
import pytest

import oarlock
from soak import starts
from soak.faults import kill_if_alive
from soak.programs import pool_calls
from soak.records import JOB_ID, Loss
from soak.trial import START_LIMIT, Trial


def _interrupt_again(unraisable):
    """Python discards an interrupt that comes in a destructor."""
    assert unraisable.exc_type is KeyboardInterrupt, unraisable
    signal.setitimer(signal.ITIMER_REAL, 0.01)


class PoolTrial(Trial):
    def run(self):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = _interrupt_again
        self.number = 0
        with self.deadline.within(START_LIMIT):
            self.open_pool()
        faults = {
            self.raise_in_call: 5,
            self.interrupt_call: 8,
            self.exit_in_call: 3,
            self.kill_at_any_moment: 5,
            self.get_stuck_in_call: 1,
        }
        for _ in range(min(self.random.choice([10, 20, 30]), 2 * self.most_losses)):
            fault = self.choose(faults)
            with self.fault(_name(fault)):
                loss = fault()
                self.check_record(loss)
                # Otherwise the next fault meets groups that have yet to be repaired.
                if self.random.random() < 0.5:
                    self.call()
        with self.deadline.within(START_LIMIT):
            self.call()
        ending = self.random.choice([self.close_in_call, self.kill_agent, self.stop_command])
        with self.fault(f"last: {_name(ending)}"):
            status, code = ending()
            self.pool.close()
            self.check_nothing_is_left()
            self.record.check_ended(status, code)
            assert not (self.folder / "wrong").exists(), "calls have been mixed up"

    def open_pool(self):
        self.size = nprocs = self.random.choice([2, 3, 3, 4])
        options = {"job_id": JOB_ID}
        self.is_remote = self.has("ssh", 0.2)
        if self.is_remote:
            options |= starts.over_ssh(self.sandbox)
            self.size, nprocs = 4, 2
        self.uses_gloo = self.has("gloo in a pool", 0.1)
        if self.uses_gloo and not importlib.util.find_spec("torch"):
            pytest.skip("needs PyTorch")
        if self.has("preload", 1 if self.uses_gloo else 0.7):
            options["preload"] = ["torch" if self.uses_gloo else "numpy"]
        self.pool = oarlock.Pool(nprocs, **options)
        self.pids = [pid for pid, _ in self.pool.run(pool_calls.whereabouts)]
        self.attempt = 0
        self.pool.run(pool_calls.set_up, self.uses_gloo)
        self.say_something()

    def say_something(self):
        self.line = f"attempt {self.attempt} is ready"
        self.pool.on(self.any_rank()).run(pool_calls.say, self.line)

    def check_record(self, loss):
        assert not (self.folder / "wrong").exists(), "calls have been mixed up"
        attempts = self.record.check_running(self.attempt, dict(enumerate(self.pids)), self.line)
        if loss:
            loss.check(attempts[-2]["failure"])

    def any_rank(self):
        return self.random.randrange(self.size)

    def any_delay(self):
        return 10 ** self.random.uniform(-4.5, -0.7)

    def call(self, *mishap):
        self.number += 1
        padding = bytes(self.random.choice([0, 0, 1 << 17, 5 << 20]))
        if self.random.random() < 0.3:
            results = self.pool.submit(pool_calls.work, self.number, padding, *mishap).result()
        else:
            results = self.pool.run(pool_calls.work, self.number, padding, *mishap)
        assert results == [(self.number, len(padding), pid) for pid in self.pids], results

    def call_with(self, mishap):
        """Return the rank that had the mishap, and that the call has blamed."""
        rank = self.any_rank()
        blamed, report = None, ""
        try:
            self.call(rank, mishap, self.random.randrange(4))
        except oarlock.RankFailed as error:
            blamed, report = error.rank, str(error)
        assert blamed == rank, f"rank {blamed} was blamed for rank {rank}\n{report}"
        return rank

    def submit_stuck_call(self):
        rank, moment = self.any_rank(), self.random.randrange(4)
        future = self.pool.submit(pool_calls.work, 0, b"", rank, pool_calls.get_stuck, moment)
        self.wait_for((self.folder / "stuck").exists)
        (self.folder / "stuck").unlink()
        return rank, future

    def await_replacement(self, ranks):
        with contextlib.suppress(KeyboardInterrupt):  # The user may be impatient.
            signal.setitimer(signal.ITIMER_REAL, self.any_delay())
            with contextlib.suppress(oarlock.RankFailed):
                self.pool.run(pool_calls.whereabouts)
            time.sleep(3600)
        while True:  # A call may begin before the pool has heard of the last death.
            with contextlib.suppress(oarlock.RankFailed):
                pids, attempts = zip(*self.pool.run(pool_calls.whereabouts), strict=True)
                if all(pids[rank] != self.pids[rank] for rank in ranks):
                    break
        replaced = {rank for rank in range(self.size) if pids[rank] != self.pids[rank]}
        assert replaced == set(ranks), f"ranks {replaced} were replaced for {ranks}"
        self.pids, self.attempt = list(pids), attempts[0]
        self.pool.run(pool_calls.set_up, self.uses_gloo)
        self.say_something()

    # These are the faults. One that costs a single rank returns the `Loss` for the record.

    def raise_in_call(self):
        self.call_with(pool_calls.fail)

    def interrupt_call(self):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, self.any_delay())
            while True:
                self.call()
                self.call_with(pool_calls.fail)
        self.pool.interrupt()  # The signal may have come between `submit` and `result`.
        self.wait_for(lambda: not self.pool.busy)

    def exit_in_call(self):
        rank = self.call_with(pool_calls.die)
        self.await_replacement([rank])
        return Loss("exit", rank, 3)

    def kill_at_any_moment(self):
        """The kills come in a call, in a repair, or while a rank is replaced."""
        ranks = self.random.sample(range(self.size), self.random.choice([1, 1, 2]))
        timers = [
            threading.Timer(self.any_delay(), kill_if_alive, [self.pids[rank]]) for rank in ranks
        ]
        for timer in timers:
            timer.start()
        while any(timer.is_alive() for timer in timers):
            self.number += 1
            with contextlib.suppress(oarlock.RankFailed):
                mishap = self.random.choice([(), (0, pool_calls.fail, 1)])
                results = self.pool.run(pool_calls.work, self.number, b"", *mishap)
                assert [result[0] for result in results] == [self.number] * self.size
        self.await_replacement(ranks)
        if len(ranks) == 1:
            return Loss("signal", ranks[0], 137)
        return None

    def get_stuck_in_call(self):
        rank, future = self.submit_stuck_call()
        self.pool.interrupt()
        self.wait_for(lambda: repr(self.pool).count("running") <= 1)
        self.pool.interrupt()
        assert "interrupted" in str(future.exception())
        self.await_replacement([rank])

    # These end the pool, and return the status and the exit code for the record.

    def close_in_call(self):
        _, future = self.submit_stuck_call()
        self.pool.close()
        assert isinstance(future.exception(), oarlock.Error)
        return "stopped", 143

    def kill_agent(self):
        agent = psutil.Process(self.record.report()["pid"]).children()[0]
        agent.kill()
        self.await_error()
        return "lost", None

    def stop_command(self):
        self.record.command("stop", JOB_ID)
        self.await_error()
        return "stopped", 143

    def await_error(self):
        with contextlib.suppress(oarlock.Error):
            while True:
                self.call()


def _name(method):
    return "pool: " + method.__name__.replace("_", " ")
