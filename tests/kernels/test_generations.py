"""Dropping all groups and forming them anew, and that no call pairs with an abandoned one."""

import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).parent.parent / "ranks"

pytestmark = pytest.mark.timeout(240)

# Each is a backend to ask for, further flags, and the backend that the ranks then get.
SETUPS = {
    "shm": ("shm", [], "shm"),
    "tcp": ("tcp", [], "tcp"),
    "hosts": ("auto", ["--env", "HOSTS=0,0,1"], "shm+tcp"),
}

LEAK_CHECK = """
    import gc, threading, numpy as np, oarlock, psutil
    from oarlock.kernels.generations import drop_groups, form_groups
    world = oarlock.init(os.environ["BACKEND"])
    part, store, xp = world.split(0), oarlock.Store(), np
    if world.backend == "nccl": import cupy as xp
    def meet(key):
        store.set(f"{key} {rank}", ""); store.get(f"{key} {1 - rank}")
    def use(generations):
        for number in generations:
            for _ in range(2): assert part.all_reduce(xp.full(1, number)).item() == 2 * number
            world.all_reduce(world.empty(1000), "max")
            sending = world.send(xp.full(20_000, number), 1 - rank, wait=False)
            assert world.recv(xp.empty(20_000, int), 1 - rank)[-1].item() == number
            sending.wait()
            meet(number)
            if rank == 0:  # These are still unfinished when the groups are dropped.
                world.barrier(wait=False), world.recv(np.ones(1), 1, wait=False), part.send(np.ones(10**6), 1, wait=False)
                drop_groups("is testing")
            meet(f"{number} dropped")
            form_groups()
            meet(f"{number} formed")
        gc.collect()
        maps = open("/proc/self/maps").read()
        return psutil.Process().num_fds(), threading.active_count(), maps.count("memfd:oarlock")
    print(*use(range(2)))
    print(*use(range(2, int(os.environ["GENERATIONS"]))))
"""


def check_for_leaks(sandbox, backend, generations):
    job = sandbox.run(LEAK_CHECK, env={"BACKEND": backend, "GENERATIONS": str(generations)})
    for rank in range(2):
        before, after = ([int(word) for word in line.split()] for line in job.lines(rank))
        # ZeroMQ closes its sockets on a thread of its own, so the last few may still be open.
        assert after[0] <= before[0] + 4, "descriptors"
        assert after[1] <= before[1], "threads"
        assert after[2] == before[2], "mappings"
    assert not job.err


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.heavy_after(1)
def test_every_group_works_again_after_each_way_of_getting_out_of_step(sandbox, setup):
    backend, flags, name = SETUPS[setup]
    job = sandbox.oarlock("launch", "-n", 3, *flags, RANKS / "regroup.py", backend)
    assert job.out.count(f"regrouped on {name}\n") == 3


@pytest.mark.peers
def test_every_group_works_again_on_gpus(gpus):
    job = gpus.oarlock("launch", "-n", 3, RANKS / "regroup.py", "nccl")
    assert job.out.count("regrouped on nccl") == 3


@pytest.mark.heavy
@pytest.mark.slow_after(1)
def test_every_group_works_again_on_mpi(mpiexec):
    assert mpiexec(3, RANKS / "regroup.py", "mpi").out.count("regrouped on") == 3


@pytest.mark.parametrize("generations", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.heavy_after(1)
def test_generations_leave_no_descriptors_threads_or_mappings(sandbox, backend, generations):
    check_for_leaks(sandbox, backend, generations)


@pytest.mark.peers
def test_generations_on_gpus_leave_nothing_either(gpus):
    check_for_leaks(gpus, "nccl", 12)


def test_a_rank_that_fails_before_init_frees_the_others(sandbox):
    source = """
        import numpy as np, oarlock
        from oarlock.kernels.generations import drop_groups
        if rank == 0:
            try:
                oarlock.init()
            except oarlock.PeerLost as error:
                print(error)
        else:
            await_gate("a")
        drop_groups("raised ValueError")
        print(oarlock.init().all_reduce(np.ones(1)))
    """
    job = sandbox.start(source)
    sandbox.status(job, lambda ranks: ranks[0]["state"] == "waiting")
    sandbox.open_gate("a")
    assert job.finish(0).lines(0) == [
        "oarlock.init() cannot finish: rank 1 raised ValueError",
        "[2.]",
    ]


@pytest.mark.heavy
def test_a_world_that_only_one_rank_finished_making_is_made_again(sandbox):
    source = """
        import numpy as np, oarlock
        from oarlock.kernels import generations, group
        attach = group.Group._attach
        def interrupt(*_):
            group.Group._attach = attach
            raise KeyboardInterrupt
        if rank: group.Group._attach = interrupt
        try:
            first = oarlock.init()
            open_gate("a")
        except KeyboardInterrupt:
            await_gate("a")
        generations.form_groups()
        print(oarlock.init().all_reduce(np.ones(1)))
    """
    assert sandbox.run(source).lines(0) == ["[2.]"]


def test_a_process_outside_any_job_can_drop_its_groups_too(sandbox):
    script = sandbox.script("""
        import numpy as np, oarlock
        from oarlock.kernels.generations import drop_groups
        group = oarlock.init()
        group.send(np.array(1), 0)
        waiting = group._recv(np.array(0), 0, tag=5, wait=False)
        drop_groups("was stopped")
        print(waiting.exception())
        assert oarlock.init() is group
        group.send(np.array(2), 0)
        print(group.recv(np.array(0), 0), group.all_reduce(np.ones(1)))
    """)
    job = sandbox.popen([sys.executable, script]).finish(0)
    assert job.out.splitlines() == ["the groups were dropped when rank 0 was stopped", "2 [1.]"]


@pytest.mark.heavy
def test_unused_groups_do_not_pile_up_while_the_collector_rests(sandbox, backend):
    source = """
        import gc, oarlock
        group = oarlock.init(os.environ["BACKEND"])
        gc.disable()
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(120):
            group.split(0).barrier()
        print(len(os.listdir("/proc/self/fd")) - before)
    """
    assert int(sandbox.run(source).lines(0)[0]) < 50
