"""One long job without a fault, which looks for leaks."""

from soak.stepping import PROGRAMS
from soak.trial import Trial


class EnduranceTrial(Trial):
    def run(self):
        backend, steps = "shm", 20_000
        if self.has("tcp", 0.5):
            backend, steps = "tcp", 5_000
        steps = min(steps, 100 * self.most_losses)
        with self.deadline.within(600):
            job = self.sandbox.launch("-n2", PROGRAMS / "endurance.py", backend, steps)
            self.launchers = [job]
            job.finish(0)
            self.check_nothing_is_left()
