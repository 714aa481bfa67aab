"""Writes the record of a long job on many ranks, which no test could wait for.

    OARLOCK_STATE_DIR=FOLDER python tests/made_up_job.py

writes the job whose report is pictured in docs/records.md.
"""

import itertools
import os
import random

from oarlock import linux
from oarlock.launcher import events
from oarlock.launcher.agent.record_entries import Translator
from oarlock.launcher.description import JobDescription
from oarlock.launcher.failure.outcome import Failure, Outcome
from oarlock.records import folders
from oarlock.records.samples import Sample
from oarlock.records.writer import Batch, RecordWriter

START = 1_798_000_000.0
DAY = 86400
GB = 10**9
# The first two attempts end when the leaking rank is killed, and the third when a rank hangs.
DAYS = 0, 2.6, 5.2, 7
_SAMPLES_PER_RANK = 600  # A real record of this size keeps about so many.


def leaking_rank(ranks):
    return ranks * 3 // 7


def idle_rank(ranks):
    return ranks * 4 // 5


def write(root, ranks=256, job_id="llama-8b", command=("python", "train.py", "--lr", "3e-4")):
    """Write the record below the folder `root`, and return its path."""
    flags = [("nprocs", "8"), ("hostfile", "hosts.txt"), ("max-restarts", "2")]
    translator = Translator(JobDescription(flags, [], "/nowhere", None, None, None))
    entries = [translator.translate(event) for event in _events(ranks, job_id, list(command))]
    entries[0]["folder"] = "/data/runs"
    entries[0]["agent"] |= dict.fromkeys(linux.Machine._fields, "elsewhere")
    path = os.path.join(root, folders.new_name(1))
    RecordWriter(path, 1).write(Batch(entries, list(_samples(ranks)), [], {}, 1 << 20))
    return path


def _events(ranks, job_id, command):
    def at(day, change):
        return events.Event(START + day * DAY, change)

    hosts = [f"gpu{number:02}" for number in range((ranks + 7) // 8)]
    yield at(0, events.JobStarted(job_id, "made up", "login", 4000, command))
    for attempt, (first_day, last_day) in enumerate(itertools.pairwise(DAYS)):
        failure = _failure(attempt, ranks, hosts)
        yield at(first_day, events.AttemptStarted(attempt, job_id, "made up", hosts, ranks))
        for rank in range(ranks):
            yield at(first_day, events.RankStarted(attempt, rank, hosts[rank // 8], 5000 + rank))
        for rank in range(ranks):
            yield at(last_day, events.RankExited(attempt, rank, -9))
        if attempt < 2:
            yield at(last_day, events.Restarting(failure, attempt + 1, 2, ""))
    yield at(
        DAYS[-1],
        events.JobEnded(Outcome(job_id, "failed", 1, 3, [], failure, [], [idle_rank(ranks)])),
    )


def _failure(attempt, ranks, hosts):
    rank = leaking_rank(ranks)
    kind, summary = "out-of-memory", f"rank {rank} was killed by SIGKILL"
    if attempt == 2:
        rank = idle_rank(ranks)
        kind, summary = "exception", f"rank {rank} raised TimeoutError: no batch has arrived"
    others = [other for other in range(ranks) if other != rank]
    return Failure(kind, summary, 1, attempt, rank, hosts[rank // 8], 5000 + rank, stopped=others)


def _samples(ranks):
    noise = random.Random(0)
    seconds = DAYS[-1] * DAY / _SAMPLES_PER_RANK
    usual = [noise.uniform(5.5, 6.5) * GB for _ in range(ranks)]
    for step in range(1, _SAMPLES_PER_RANK):
        day = step * seconds / DAY
        age = day - max(start for start in DAYS if start <= day)
        for rank in range(ranks):
            memory = usual[rank] * noise.uniform(0.99, 1.01)
            cpu = noise.gauss(180, 6)
            if rank == leaking_rank(ranks):
                memory += age * 11 * GB
            if rank == idle_rank(ranks) and day > 6:
                cpu = noise.uniform(0, 2)
            yield Sample(START + day * DAY, rank, seconds, cpu, int(memory), 0)


if __name__ == "__main__":
    write(folders.root())
