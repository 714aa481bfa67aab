"""The `tcp` backend's schedules, and the C and the Python that carry them out."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fake_members import connected

from oarlock import linux
from oarlock.kernels import calls
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.backends import _native
from oarlock.kernels.backends.hierarchical import HierarchicalBackend
from oarlock.kernels.backends.tcp import algorithms, stages
from oarlock.kernels.backends.tcp.compiled import CompiledTcp
from oarlock.kernels.backends.tcp.portable import PortableTcp
from oarlock.kernels.backends.tcp.schedule import STEP, Action
from oarlock.kernels.calls import Call

RANKS = Path(__file__).parent.parent / "ranks"
KINDS = sorted({*calls.IN_PLACE, *calls.DEALING, "all_gather", "gather"})


def with_and_without_the_kernel(hosts, chance):
    everyone = connected(hosts)
    types = ([CompiledTcp, PortableTcp] * len(everyone))[: len(everyone)]
    chance.shuffle(types)
    return [make(members) for make, members in zip(types, everyone, strict=True)]


class InStages(CompiledTcp):
    """The `shm+tcp` backend, without the set-up that needs a job."""

    _plan = HierarchicalBackend._plan


def in_stages(hosts, _chance):
    ports = {}
    for ranks in hosts:
        if len(ranks) > 1:
            memory = linux.anonymous_memory(_native.segment_size(len(ranks)))
            for index, rank in enumerate(ranks):
                ports[rank] = _native.Port(memory, index, len(ranks), True, None)
            os.close(memory)
    return [InStages(members, ports.get(members.rank)) for members in connected(hosts)]


@contextlib.contextmanager
def group_of_threads(backends):
    """Yield a function that makes one step on all ranks."""
    with ThreadPoolExecutor(len(backends)) as pool:
        yield lambda steps: list(pool.map(lambda b, step: b.try_run(*step), backends, steps))
    for backend in backends:
        backend.release()
        for unused in backend.members.sockets.values():
            unused.close()


@pytest.fixture
def small_pieces(monkeypatch):
    """Make arrays of some kilobytes count as large. A piece is still more than a socket holds."""
    monkeypatch.setattr(algorithms, "_SMALL", 1 << 10)
    monkeypatch.setattr(algorithms, "_PIECE", 6 << 10)
    monkeypatch.setattr(stages, "_SMALL", 4 << 10)


def random_call(chance, size):
    """Return a call, and the source of each rank."""
    kind = chance.choice(KINDS)
    length = chance.choice([0, 1, 17, chance.randrange(400), chance.randrange(20000)])
    if kind in calls.DEALING:
        length = length // 2 * size
    root = chance.randrange(size) if calls.root_name(kind) else 0
    sources = np.random.default_rng(chance.randrange(99)).random((size, length), "float32")
    return Call(kind, ("", 0), sources.dtype, (length,), root=root), sources


def total(arrays):
    return sum(arrays[1:], arrays[0])  # From left to right, which fixes the bits.


def result_of(call, sources, rank, hosts=()):
    if hosts and call.kind == "all_reduce":
        return total([total(sources[ranks]) for ranks in hosts])
    if call.kind in calls.DEALING:
        sources = np.split(sources, len(sources), axis=1)[rank]
    if call.kind in calls.REDUCING:
        return total(sources)
    if call.kind in calls.FROM_ROOT:
        return sources[call.root]
    return sources.reshape(-1)


def step_of(call, sources, rank):
    """Return the arguments of a rank's `try_run`."""
    source = sources[rank].copy()
    if call.kind in calls.IN_PLACE:
        return call, source, source
    target = np.full_like(result_of(call, sources, rank), -1)
    if call.kind == "all_gather" or call.kind == "gather":
        target = target.reshape(sources.shape)
        if rank % 2:  # These ranks gather in place.
            target[rank] = source
            source = target[rank]
    return (
        call,
        source if calls.gives(call, rank) else None,
        target if calls.takes(call, rank) else None,
    )


@pytest.mark.parametrize(
    ("make", "layout"),  # A layout has each rank's host.
    [
        (with_and_without_the_kernel, "aa"),
        (with_and_without_the_kernel, "abc"),
        (with_and_without_the_kernel, "abaac"),
        (in_stages, "aabb"),
        (in_stages, "abacb"),
        (with_and_without_the_kernel, "aabb"),
        (with_and_without_the_kernel, "abbcacb"),
        (in_stages, "abb"),
        (in_stages, "abcdeaae"),
    ],
)
@pytest.mark.heavy_after(4)
def test_random_calls_give_the_right_bits_or_change_nothing(small_pieces, make, layout):
    chance = random.Random(layout)
    size = len(layout)
    hosts = [[rank for rank in range(size) if layout[rank] == host] for host in sorted({*layout})]
    with group_of_threads(make(hosts, chance)) as run:
        for _ in range(100):
            made = [random_call(chance, size)] * size
            if chance.random() < 0.3:
                made[chance.randrange(size)] = random_call(chance, size)
            agreed = len({call for call, _ in made}) == 1
            if agreed:
                made = [made[0]] * size
            steps = [step_of(*made[rank], rank) for rank in range(size)]
            assert run(steps) == [agreed] * size
            for rank, (call, _, target) in enumerate(steps):
                expected = step_of(*made[rank], rank)[2]
                if agreed and calls.takes(call, rank):
                    expected = result_of(*made[rank], rank, make is in_stages and hosts)
                if target is not None:
                    assert target.tobytes() == expected.tobytes(), (call, rank)


@pytest.mark.parametrize("size", [2, 3])
def test_c_and_python_give_the_same_nan(size):
    """Processors and compilers differ in which of two NaNs wins, and in the sign of a new one."""
    chance = np.random.default_rng(size)
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, 1])
    values.view("uint64")[:2] |= np.uint64(1 << 50)  # Even bfloat16 keeps this bit of a NaN.
    everyone = with_and_without_the_kernel([range(size)], random.Random(0))
    with group_of_threads(everyone) as run:
        for name in dtypes.bfloat16(), *"efdFD":
            dtype = np.dtype(name)
            part = np.empty(0, dtype).real.dtype
            for op in dtypes.ops_for(dtype):
                arrays = chance.choice(values, (size, 202)).astype(part).view(dtype)
                call = Call("all_reduce", ("", 0), dtype, arrays[0].shape, op)
                assert all(run([(call, each, each) for each in arrays]))
                assert len({each.tobytes() for each in arrays}) == 1, call
                parts = arrays[0].view(part)
                nans = {each.tobytes() for each in parts[np.isnan(parts)]}
                assert nans == {np.array(np.nan, part).tobytes()}, call


@pytest.mark.heavy
def test_calls_go_on_after_the_kernel_has_forgotten_its_schedules():
    with group_of_threads([CompiledTcp(members) for members in connected([[0, 1]])]) as run:
        for number in [*range(10_000), 0]:  # Their schedules take more than the cache holds.
            call = Call("all_reduce", ("", 0), np.dtype(int), (1,), extra=number)
            arrays = np.array([number]), np.array([1])
            assert run([(call, each, each) for each in arrays]) == [True, True]
            assert arrays[0] == arrays[1] == number + 1


def bytes_sent(hosts, kind, block):
    """Return the bytes that each rank sends to each other in a call."""
    size = sum(map(len, hosts))
    sent = np.zeros((size, size), int)
    for rank in range(size):
        place = algorithms.Place(rank, size, hosts)
        steps = algorithms.plan(place, kind, 0, block).steps
        for action, peer, _, _, length in STEP.iter_unpack(steps):
            if action in (Action.SEND, Action.ANNOUNCE):
                sent[rank, peer] += length
    return sent


def test_large_arrays_go_in_the_fewest_bytes():
    block = 12 << 20
    apart = (0,), (1,), (2,), (3,)
    assert bytes_sent(apart, "all_reduce", block).sum(axis=1).tolist() == [block * 3 // 2] * 4
    assert bytes_sent(apart, "broadcast", block).sum(axis=1).max() == block
    # Each block of the first host crosses to the second only once.
    assert bytes_sent(((0, 1), (2, 3, 4)), "all_gather", block)[:2, 2:].sum() == 2 * block


@pytest.mark.parametrize("size", [2, 64, 1024])
def test_scratch_space_is_limited(size):
    place = algorithms.Place(0, size, (tuple(range(size)),))
    assert algorithms.plan(place, "all_reduce", 0, 32 << 20).scratch_bytes < 17 << 20


def test_a_repeated_call_runs_no_python_and_others_are_still_right(sandbox):
    source = """
        import numpy as np, oarlock
        group, x, calls = oarlock.init("tcp"), np.ones(4), []
        # A long wait does call into Python, so take the quickest of many tries.
        for _ in range(200):
            calls.append(0)
            sys.setprofile(lambda frame, event, _: calls.append(calls.pop() + (event == "call")))
            group.all_reduce(x, op="max")
            sys.setprofile(None)
        for length in [*range(20), *range(20), *range(2**16, 2**16 + 5)]:
            # One rank takes the shortcut and the other does not.
            x = np.full(length, rank + 1.0)
            task = group.all_reduce(x, wait=bool(rank))
            assert ((x if rank else task.wait()) == 3).all()
        print(min(calls))
    """
    assert sandbox.run(source).lines(0) == ["0"]


@pytest.mark.heavy
def test_disagreements_between_hosts_change_nothing(sandbox):
    source = """
        os.environ["GROUP_RANK"] = "0011"[rank]
        import itertools, numpy as np, oarlock
        group = oarlock.init()
        kinds = "all_reduce", "broadcast", "all_gather", "reduce_scatter"
        cases = [*itertools.product(kinds, [4, 10**5], "d"), ("all_reduce", 4, "e")]
        for number, (usual, odd) in enumerate(itertools.permutations(cases, 2)):
            is_odd = rank in [[0], [3], [2, 3]][number % 3]
            kind, length, dtype = odd if is_odd else usual
            x = np.full(length, rank, dtype)
            try:
                getattr(group, kind)(x)
            except oarlock.CollectiveMismatch:
                print((x == rank).all())
        print(group.backend, group.all_reduce(np.ones(1)))
    """
    job = sandbox.run(source, "--preload", "numpy", n=4)
    for rank in range(4):
        assert job.lines(rank) == ["True"] * 72 + ["shm+tcp [4.]"]


@pytest.mark.heavy
@pytest.mark.timeout(180)
def test_ranks_without_the_kernel_work_with_those_that_have_it(sandbox):
    def output(*words):
        return sandbox.oarlock("launch", "-n", 3, *words).lines(1)

    mixed = RANKS / "without_kernel.py", "0,2"
    suite = RANKS / "collectives.py"
    (line,) = output(*mixed, suite, "auto", 50, 3)
    assert [line.replace("tcp", "shm")] == output(suite, "auto", 50, 3)
    assert output(*mixed, RANKS / "regroup.py", "auto") == ["regrouped on tcp"]
    sandbox.environ["PYTHONPATH"] = str(RANKS)
    interrupted = output(*mixed, RANKS / "random_interrupts.py", "auto", 15, 1)
    assert any(line.startswith("no wrong value") for line in interrupted)
