"""PyTorch's and Paddle's tensors, torch.distributed on oarlock, and ranks of other launchers."""

import importlib.util
import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).parent.parent / "ranks"
TORCHRUN = Path(sys.executable).with_name("torchrun")

pytestmark = pytest.mark.timeout(240)


def needs_peers(test):
    missing = not importlib.util.find_spec("torch")
    return pytest.mark.peers(pytest.mark.skipif(missing, reason="run make test-all")(test))


@needs_peers
@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_tensors_pass_through_without_a_copy(sandbox, name):
    source = f"""
        import {name} as fw, oarlock
        from oarlock.kernels.arrays.host import as_array
        group = oarlock.init()
        for dtype in fw.float32, fw.bfloat16, fw.float16, fw.int64:
            x = fw.full([2, 3], rank + 1, dtype=dtype)
            assert as_array(x).ctypes.data == x.data_ptr()
            assert group.all_reduce(x) is x
            group.all_reduce(x.t(), wait=False).wait()
            everyones = group.all_gather(x)
            assert isinstance(everyones, fw.Tensor) and everyones.dtype == dtype
            assert as_array(everyones).astype(int).tolist() == [[[6] * 3] * 2] * 2
        weight = fw.nn.Linear(2, 2).weight
        first, second = group.all_gather(group.broadcast(weight)).tolist()
        assert first == second == weight.tolist()
    """
    sandbox.run(source, f"--preload={name}")


@needs_peers
def test_torch_distributed_gives_gloos_results(sandbox):
    preload = "--preload=torch._dynamo,torch.distributed.fsdp"
    job = sandbox.oarlock("launch", "-n", 3, preload, RANKS / "torch_backend.py")
    assert job.out.count("the same as on Gloo") == 3
    assert "oarlock: warning" not in job.err


@needs_peers
def test_a_forked_child_can_make_a_default_group_after_its_parent(sandbox):
    source = """
        import multiprocessing, torch, torch.distributed as dist
        def reduce_once(name):
            meeting = f"file://{os.path.abspath(name)}"
            dist.init_process_group("oarlock", init_method=meeting, rank=rank, world_size=2)
            dist.all_reduce(x := torch.ones(1))
            dist.destroy_process_group()
            print(name, x.item())
        reduce_once("parent")
        child = multiprocessing.get_context("fork").Process(target=reduce_once, args=["child"])
        child.start()
        child.join()
    """
    assert sandbox.run(source, "--preload=torch").lines(0) == ["parent 2.0", "child 2.0"]


@needs_peers
def test_a_rank_that_leaves_ddp_early_is_blamed(sandbox):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("oarlock")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        for step in range(5 - rank):
            model(torch.ones(4)).backward()
    """
    report = sandbox.run(source, "--preload=torch._dynamo", code=1).report
    assert "rank 1 exited with code 0" in report
    assert "all_reduce(float32[5], op='sum') at job.py:" in report


@needs_peers
def test_the_torch_backend_works_under_torch_multiprocessing_and_twice(sandbox):
    script = sandbox.script("""
        import torch, torch.distributed as dist
        def main(rank):
            for turn in range(2):
                dist.init_process_group("oarlock", f"file://{os.getcwd()}/{turn}", rank=rank, world_size=2)
                dist.all_reduce(x := torch.ones(1))
                assert x == 2
                dist.destroy_process_group()
        if __name__ == "__main__":
            assert "oarlock.kernels" not in sys.modules
            torch.multiprocessing.spawn(main, nprocs=2)
    """)
    sandbox.popen([sys.executable, script]).finish(0)


UNDER_ANOTHER_LAUNCHER = """
    import numpy as np, oarlock
    group = oarlock.init()
    total = group.split(0).all_reduce(np.array(group.rank + 1))
    oarlock.Store().barrier()
    try:
        if group.rank: group.barrier()
    except oarlock.PeerLost as error:
        open("result", "w").write(f"{group.backend} {total} {group.local_rank} {str(error).partition('finish: ')[2]}")
"""


def check_init_under(sandbox, command, **options):
    sandbox.popen([*command, sandbox.script(UNDER_ANOTHER_LAUNCHER)], **options).finish(0)
    assert (sandbox.folder / "result").read_text() == "shm 3 1 rank 0 has exited"


@needs_peers
def test_init_under_torchrun(sandbox):
    check_init_under(
        sandbox, [TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    )


@needs_peers
def test_init_under_paddles_launcher(sandbox):
    flags = "--host", "127.0.0.1", "--nproc_per_node", "2"
    command = [sys.executable, "-m", "paddle.distributed.launch", *flags]
    # Paddle's launcher cannot take an empty CUDA_VISIBLE_DEVICES.
    check_init_under(sandbox, command, env={"CUDA_VISIBLE_DEVICES": None})


@pytest.mark.heavy
def test_init_under_mpirun(sandbox, mpi_home):
    command = [mpi_home / "bin/mpiexec", "-n", 2]
    if mpi_home.name == "openmpi":
        command += "--allow-run-as-root", "--oversubscribe"
    path = {"PATH": f"{mpi_home / 'bin'}:{sandbox.environ['PATH']}"}
    check_init_under(sandbox, [*command, sys.executable], env=path)


def by_hand(sandbox, script, rank, job):
    """Start one rank of a job of two, with no launcher."""
    variables = {
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": f"{sandbox.folder} {job}",
    }
    return sandbox.popen([sys.executable, script, job], env=variables)


@pytest.mark.heavy
def test_two_jobs_started_by_hand_stay_apart(sandbox):
    script = sandbox.script("import oarlock; print(oarlock.init().all_gather_object(sys.argv[1]))")
    ranks = [by_hand(sandbox, script, rank, job) for rank in (1, 0) for job in "ab"]
    assert [rank.finish(0).out for rank in ranks] == ["['a', 'a']\n", "['b', 'b']\n"] * 2


@pytest.mark.heavy
def test_without_an_agent_a_rank_warns_of_the_absent_one_itself(sandbox):
    job = by_hand(
        sandbox, sandbox.script("import oarlock; oarlock.init(timeout=1)"), 0, "a"
    ).finish(1)
    assert "warning: oarlock.init() has waited" in job.err
    assert job.err.endswith("rank 1 did not arrive\n")
