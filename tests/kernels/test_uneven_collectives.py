"""The collectives whose blocks differ in length."""

from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent.parent / "ranks" / "uneven.py"

pytestmark = pytest.mark.timeout(180)


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(("backend", "cases"), [("shm", 16), ("tcp", 48)])
def test_random_calls_match_and_mistakes_are_reported(sandbox, backend, cases):
    job = sandbox.oarlock("launch", "-n", 3, PROGRAM, backend, cases)
    assert job.out.count(f"all matched on {backend}") == 3
    assert not job.err


@pytest.mark.heavy
def test_they_match_between_hosts(sandbox):
    job = sandbox.oarlock("launch", "-n", 4, "--env", "HOSTS=0,1,0,1", PROGRAM, "auto", 32)
    assert job.out.count("all matched on shm+tcp") == 4


@pytest.mark.peers
def test_they_match_on_gpus(gpus):
    job = gpus.oarlock("launch", "-n", 3, PROGRAM, "nccl", 16)
    assert job.out.count("all matched on nccl") == 3
    assert not job.err


@pytest.mark.peers
@pytest.mark.parametrize("library", ["torch", "paddle"])
def test_tensors_give_tensors(sandbox, library):
    job = sandbox.oarlock("launch", "-n", 2, "--preload", library, PROGRAM, "auto", 0, library)
    assert job.out.count("all matched") == 2


@pytest.mark.heavy
def test_a_script_that_ends_still_does_its_part(sandbox, backend):
    source = """
        import numpy as np, oarlock
        group = oarlock.init(os.environ["BACKEND"])
        group.all_to_all_v([np.ones(10**6)] * 3, wait=False)
        task = group.gather_v(np.full(1 + 10**6 * (rank == 2), rank), wait=False)
        if rank == 0: print([(len(block), int(block[-1])) for block in task.wait()])
    """
    job = sandbox.run(source, n=3)
    assert job.lines(0) == ["[(1, 0), (1, 1), (1000001, 2)]"]
    assert not job.err


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("mishap", "stage"),
    [
        ("raise KeyboardInterrupt", "_make_room"),
        ("raise KeyboardInterrupt", "_move_blocks"),
        ("os._exit(0)", "_move_blocks"),
        pytest.param("os._exit(0)", "_make_room", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_stops_inside_a_call_fails_its_peers(sandbox, backend, mishap, stage):
    source = f"""
        import numpy as np, oarlock
        from oarlock.kernels import uneven
        group = oarlock.init(os.environ["BACKEND"])
        def stop(*_): {mishap}
        if rank == 0: uneven._Exchange.{stage} = stop
        try:
            group.all_to_all_v([np.ones(10**6)] * 3)
        except KeyboardInterrupt:
            await_gate("b"); await_gate("c")
        except oarlock.PeerLost as error:
            print(str(error).split()[0])
            open_gate("abc"[rank])
    """
    job = sandbox.run(source, n=3)
    assert job.lines(1) == job.lines(2) == ["all_to_all_v(float64[*])"]


@pytest.mark.heavy
def test_a_rank_that_has_no_room_for_its_blocks_tells_the_others(sandbox):
    source = """
        import numpy as np, oarlock
        group = oarlock.init()
        try:
            group.gather_v(np.broadcast_to(np.ones(1), 2**58 * rank))
        except (MemoryError, oarlock.CollectiveMismatch) as error:
            print(isinstance(error, MemoryError), "Unable to allocate" in str(error))
        print(group.all_gather_v(np.arange(rank)))
    """
    job = sandbox.run(source)
    assert [job.lines(0)[0], job.lines(1)[0]] == ["True True", "False True"]
    assert job.lines(0)[1] == "[array([], dtype=int64), array([0])]"


@pytest.mark.heavy
@pytest.mark.slow_after(1)  # No MPI carries their blocks.
def test_they_match_on_mpi(mpiexec):
    assert mpiexec(3, PROGRAM, "mpi", 16).out.count("all matched on mpi") == 3


@pytest.mark.heavy
@pytest.mark.slow_after(1)
def test_the_table_for_users_of_mpi4py_matches_mpi4py(mpiexec):
    job = mpiexec(3, PROGRAM.with_name("mpi4py_table.py"), "auto")
    assert job.out.count("all rows match") == 3
