"""Checks the DataLoader's order, its workers, and how it resumes. test_loop.py has Paddle's view."""

import itertools
import os
import random
import signal
import socket

import numpy as np
import pytest

import oarlock
from oarlock import train
from oarlock.train import io, static

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Calls(io.Dataset):
    """Each sample is the result of a function of its index."""

    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.length


class Stream(io.IterableDataset):
    def __iter__(self):
        worker = io.get_worker_info()
        if worker:
            return iter(range(worker.id, 11, worker.num_workers))
        return iter(range(11))


class Cursor(io.IterableDataset):
    """An endless stream that keeps its own position."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def set_state_dict(self, state):
        self.position = state["position"]


def by_sampler(sampler):
    return {"dataset": range(11), "batch_sampler": sampler}


KINDS = {
    "shuffled": lambda: {"dataset": range(11), "batch_size": 3, "shuffle": True},
    "stream": lambda: {"dataset": Stream(), "batch_size": 3},
    "distributed": lambda: by_sampler(io.DistributedBatchSampler(range(11), 2, 2, 1, True)),
    "weighted": lambda: by_sampler(
        io.BatchSampler(sampler=io.WeightedRandomSampler(range(11), 7), batch_size=2)
    ),
}


def epochs(loader, count):
    """Yield each batch as a list, and None after each epoch."""
    for _ in range(count):
        for batch in loader:
            yield batch.tolist()
        yield None


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loader_resumes_anywhere_with_the_same_batches(kind, workers):
    loader = io.DataLoader(**KINDS[kind](), num_workers=workers)
    whole, states = [], []
    for batch in epochs(loader, 3):
        whole.append(batch)
        states.append(loader.state_dict())
    for done, state in enumerate(states[:7], start=1):
        resumed = io.DataLoader(**KINDS[kind](), num_workers=workers)
        resumed.set_state_dict(state)
        assert list(epochs(resumed, 3 - state["epoch"])) == whole[done:]


def test_a_shuffle_follows_the_seed_and_not_the_workers():
    def order(seed, workers=0):
        train.seed(seed)
        loader = io.DataLoader(range(30), batch_size=30, shuffle=True, num_workers=workers)
        return list(epochs(loader, 2))

    first, _, second, _ = order(0)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(30))
    assert order(0) == order(0, workers=2) != order(1)


def test_a_pass_that_was_left_counts_as_an_epoch_and_no_longer_moves_the_position():
    loader = io.DataLoader(range(4))
    old = iter(loader)
    next(old)
    assert next(iter(loader)).item() == 0
    assert len(list(old)) == 3
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (1, 1)


def test_a_stream_with_a_state_keeps_its_own_position():
    loader = io.DataLoader(Cursor(), batch_size=2)
    next(iter(loader))
    resumed = io.DataLoader(Cursor(), batch_size=2)
    resumed.set_state_dict(loader.state_dict())
    assert next(iter(resumed)).tolist() == [3, 4]
    with pytest.raises(oarlock.Error, match="workers read ahead"):
        io.DataLoader(Cursor(), num_workers=1).state_dict()
    with pytest.raises(ValueError, match="not that of a DataLoader with this kind"):
        io.DataLoader(range(2)).set_state_dict(loader.state_dict())


def test_workers_do_not_move_a_distributed_sampler_ahead():
    sampler = io.DistributedBatchSampler(range(20), 2)
    next(iter(io.DataLoader(range(20), batch_sampler=sampler, num_workers=3)))
    assert sampler.state_dict() == {"epoch": 0, "samples": 2}


def test_workers_draw_other_numbers_than_each_other_and_in_each_epoch():
    draws = Calls(lambda _: [np.random.rand(), random.random(), train.rand([]).item()], length=2)
    loader = io.DataLoader(draws, num_workers=2)
    assert len({x.item() for _ in range(2) for batch in loader for x in batch}) == 12


def test_no_worker_outlives_its_pass():
    for batches in 1, None:
        loader = io.DataLoader(Calls(lambda _: os.getpid()), num_workers=2)
        for batch in list(itertools.islice(loader, batches)):
            with pytest.raises(ProcessLookupError):
                os.kill(batch.item(), 0)


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("sample", "error", "text"),
    [
        (lambda index: [0, 1, 2][index], IndexError, "out of range"),
        (lambda _: fail(UnpicklableError("a", "b")), oarlock.Error, "UnpicklableError: a b"),
        (lambda _: next(iter(())), RuntimeError, "StopIteration"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), oarlock.Error, "0 was killed by SIGKILL"),
        (lambda _: os._exit(3), oarlock.Error, "worker 0 exited with code 3"),
    ],
)
def test_a_workers_failure_reaches_the_script(sample, error, text):
    with pytest.raises(error, match=text):
        list(io.DataLoader(Calls(sample), num_workers=2))


def test_a_stuck_worker_times_out_and_a_failed_one_shows_its_traceback():
    with pytest.raises(TimeoutError, match=r"worker 0 made no batch in 0\.01 s"):
        list(io.DataLoader(Calls(lambda _: signal.pause()), num_workers=1, timeout=0.01))
    with pytest.raises(KeyError) as caught:
        list(io.DataLoader(range(2), num_workers=1, worker_init_fn=lambda n: fail(KeyError(n))))
    assert "in fail\n" in str(caught.value.__cause__)


def test_workers_ignore_the_default_timeout_of_sockets():
    socket.setdefaulttimeout(0)  # With this, a worker's first wait for a request would fail.
    try:
        assert len(list(io.DataLoader(range(50), num_workers=2))) == 50
    finally:
        socket.setdefaulttimeout(None)


def test_a_batch_shares_no_memory_with_the_data_set():
    buffer = np.zeros(2)
    (batch,) = io.DataLoader([buffer], batch_size=None)
    buffer += 1
    assert batch.tolist() == [0, 0]


def test_a_batch_from_a_read_only_array_can_be_changed():
    (batch,) = io.DataLoader([np.frombuffer(b"ab", "uint8")], batch_size=None, num_workers=1)
    batch[0] = 1
    assert batch.tolist() == [1, 98]


def test_a_loader_feeds_a_program():
    program = static.Program()
    with static.program_guard(program):
        x, y = static.data("x", [-1, 2]), static.data("y", [-1], "int64")
        total = x.sum() + y.sum()
        dataset = io.TensorDataset([np.ones((3, 2), "float32"), np.arange(3)])
        loader = io.DataLoader(dataset, [x, y], return_list=False, batch_size=2)
        assert [static.Executor().run(program, feed, [total])[0] for feed in loader] == [5, 4]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: io.DataLoader(range(3), batch_size=0), "batch_size must be a whole number"),
        (lambda: io.DataLoader(range(3), num_workers=-1), "num_workers must be"),
        (lambda: io.DataLoader(Stream(), shuffle=True), "has its own order"),
        (lambda: io.DataLoader(iter([1])), "derive a stream of samples from io.IterableDataset"),
        (lambda: io.DataLoader(range(3), batch_sampler=[[0]], batch_size=2), "batch_sampler only"),
        (lambda: io.DataLoader(range(3), places=["cpu", "cpu"]), "fills one place"),
        (lambda: len(io.DataLoader(Stream())), "has no length"),
        (lambda: list(io.DataLoader(Calls(np.ones), batch_size=2)), r"shapes, such as \(0,\) and"),
        (lambda: list(io.DataLoader([[1], [1, 2]], batch_size=2)), "lengths, such as 1 and 2"),
        (lambda: list(io.DataLoader([None])), "not a NoneType"),
        (lambda: list(io.DataLoader([1, None], batch_size=2)), "samples of NoneType and int"),
        (lambda: list(io.DataLoader([1, "2"], batch_size=2)), "samples of int and str"),
        (lambda: list(io.DataLoader([1, [2, 3]], batch_size=2)), "samples of int and list"),
        (lambda: io.TensorDataset([np.ones(2), np.ones(3)]), "equally many rows"),
        (lambda: io.TensorDataset(np.ones((2, 2))), "takes a list"),
        (lambda: io.RandomSampler(range(2), num_samples=3), "needs replacement=True"),
        (lambda: io.WeightedRandomSampler([0, 0], 1), "not all 0"),
        (lambda: io.random_split(range(5), [2, 2]), "add up to 1 or to the 5 samples"),
    ],
)
def test_bad_arguments_and_samples_are_explained(call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call()


@pytest.mark.heavy
def test_workers_survive_a_signal_that_the_script_handles_and_end_with_their_rank(sandbox):
    source = """
        from oarlock import train
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.setpgid(0, 0)
        batches = iter(train.io.DataLoader(range(99), num_workers=2))
        next(batches), next(batches)
        os.killpg(0, signal.SIGTERM)
        print([next(batches).item() for _ in range(5)], flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert sandbox.python(source).finish().out == "[2, 3, 4, 5, 6]\n"


@pytest.mark.heavy
def test_ranks_resume_at_one_position_each_in_its_own_order(sandbox):
    source = """
        from oarlock import train
        def make():
            return train.io.DataLoader(range(50), shuffle=True)
        loader = make()
        start = loader.state_dict()
        order = [batch.item() for batch in loader]
        loader.set_state_dict(start | {"batches": 3 + rank})
        train.Checkpoint("saved", loader=loader).save()
        resumed = make()
        train.Checkpoint("saved", loader=resumed).restore()
        print([batch.item() for batch in resumed] == order[3:])
    """
    job = sandbox.run(source)
    assert job.lines(0) == job.lines(1) == ["True"]
