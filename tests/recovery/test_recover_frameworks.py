"""`oarlock.recover` with PyTorch and with Paddle."""

import re

import pytest
from recovery_scripts import RANKS, needs

pytestmark = [pytest.mark.peers, pytest.mark.timeout(300)]


def train(sandbox, *arguments, faults=()):
    """Return the numbers that recovering_torch.py ends with. No fault may restart all ranks."""
    program = [RANKS / "recovering_torch.py", *arguments, *[f"--fault={each}" for each in faults]]
    job = sandbox.launch("-n", 3, "--max-restarts=9", "--preload=torch", *program).finish(0)
    assert len(set(re.findall(r"pid (\d+) goes on", job.out))) == 3 + len(faults), job.err
    assert "warning" not in job.err
    (digest,) = set(re.findall(r"digest (.*)", job.out))
    return [float(each) for each in digest.split()]


@needs("torch")
def test_ddp_ends_with_the_weights_of_an_unbroken_job(sandbox):
    expected = pytest.approx(train(sandbox, "gloo", "--accumulate=2"))
    # The first loss comes with half of an update's gradients, and two more follow before any step.
    faults = "0:5:backward", "1:4:start", "2:4:wrap", "1:9:update", "0:24:end"
    assert train(sandbox, "gloo", "--accumulate=2", faults=faults) == expected
    faults = "0:7:late", "2:9:unscaled", "1:12:backward"
    options = "--accumulate=2", "--early", "--late-call"
    assert train(sandbox, "oarlock", *options, faults=faults) == expected


@needs("torch")
def test_two_updates_in_a_step_are_undone_together(sandbox):
    source = """
        import oarlock, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        models = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
        first, second = [torch.optim.SGD(each.parameters(), 1) for each in models]
        for each in models:
            torch.nn.init.zeros_(each.weight)
        def train(state):
            print("from", state.step)
            wrappers = [torch.nn.parallel.DistributedDataParallel(each) for each in models]
            while state.step < 8:
                for ddp, optimizer in zip(wrappers, [first, second]):
                    if (os.environ["OARLOCK_ATTEMPT"], rank, state.step) == ("0", 0, 4):
                        if optimizer is second:
                            os.kill(os.getpid(), signal.SIGKILL)
                    optimizer.zero_grad()
                    ddp(torch.ones(1)).backward()
                    optimizer.step()
                state.step += 1
        oarlock.recover(train, a=models[0], b=models[1], first=first, second=second, step=0)
        print([each.weight.item() for each in models])
    """
    job = sandbox.run(source, "--max-restarts=1", "--preload=torch")
    assert job.lines(0) == job.lines(1) == ["from 0", "from 4", "[-8.0, -8.0]"]


@needs("torch")
def test_sharded_state_restarts_all_ranks(sandbox):
    source = """
        import oarlock, torch, torch.distributed as dist
        attempt = int(os.environ["OARLOCK_ATTEMPT"])
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        state = {"model": model}
        if attempt == 1:
            from torch.distributed.optim import ZeroRedundancyOptimizer
            dist.init_process_group("gloo")
            state["zero"] = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        def train(state):
            print("from", state.step)
            if attempt == 0:
                from torch.distributed.fsdp import fully_shard
                dist.init_process_group("gloo")
                fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
            if attempt == 2:
                from torch.distributed.tensor import Shard, ones
                dist.init_process_group("gloo")
                mesh = dist.init_device_mesh("cpu", (2,))
                state.nested = {"x": ones(4, device_mesh=mesh, placements=[Shard(0)])}
            while attempt < 3:
                dist.barrier()
                if (rank, state.step) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                state.step += 1
        oarlock.recover(train, **state, step=0)
    """
    job = sandbox.run(source, "--max-restarts=3", "--preload=torch,torch.distributed.fsdp")
    assert job.lines(0) == ["from 0"] * 4
    for name in "model", "zero", "nested":
        assert f"all ranks restart, as state.{name} is sharded" in job.err


@needs("paddle")
def test_paddle_ends_with_the_weights_of_one_process(sandbox):
    flags = "-n", 3, "--max-restarts=2", "--preload=paddle"
    job = sandbox.launch(*flags, RANKS / "recovering_paddle.py").finish(0)
    assert job.out.count("the right values") == 3
    assert len(set(re.findall(r"pid (\d+) goes on", job.out))) == 3 + 2


@needs("paddle")
def test_paddles_own_reduction_restarts_all_ranks(sandbox):
    source = """
        import oarlock, paddle
        paddle.seed(0)
        model = paddle.nn.Linear(2, 2)
        def train(state):
            print("from", state.step)
            paddle.distributed.init_parallel_env()
            parallel = paddle.DataParallel(model)
            while state.step < 5:
                if (os.environ["OARLOCK_ATTEMPT"], rank, state.step) == ("0", 1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                parallel(paddle.ones([1, 2])).sum().backward()
                state.step += 1
        oarlock.recover(train, model=model, step=0)
    """
    job = sandbox.run(source, "--max-restarts=1", "--preload=paddle")
    assert [line for line in job.lines(0) if line.startswith("from")] == ["from 0", "from 0"]
    assert "because Paddle's DataParallel cannot go on after a loss" in job.err
