"""Scripts written for other launchers, unmodified, on the real frameworks."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest
from harness import ENDLESS_GRACE, NO_HURRY

from oarlock.env.settings import FLAGS, full_name

pytestmark = [
    pytest.mark.peers,
    pytest.mark.timeout(240),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="run make test-all"),
]

DDP = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        model(torch.full((2, 4), dist.get_rank() + step / 5)).square().mean().backward()
        optimizer.step()
    with open(f"{sys.argv[1]}-{dist.get_rank()}", "w") as file:
        print(dist.get_world_size(), model.module.weight.tolist(), file=file)
    del model
    dist.destroy_process_group()
"""

PADDLE = """
    import paddle, paddle.distributed as dist
    dist.init_parallel_env()
    total = paddle.to_tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    paddle.seed(dist.get_rank())
    model = paddle.DataParallel(paddle.nn.Linear(4, 1))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    model(paddle.full([2, 4], dist.get_rank() + 1.0)).mean().backward()
    optimizer.step()
    print("result", dist.get_world_size(), total.item(), model.parameters()[0].numpy().tolist())
    dist.barrier()
"""


def results(job, rank):
    """Return what a rank printed after the word "result". The frameworks print much else."""
    return [line.removeprefix("result ") for line in job.lines(rank) if line.startswith("result")]


def test_a_torchrun_command_line_gives_torchruns_weights(sandbox):
    line = ["--nnodes=1", "--nproc_per_node=2", "--master_addr=127.0.0.1", sandbox.script(DDP)]
    torchrun = Path(sys.executable).with_name("torchrun")
    sandbox.popen([torchrun, *line, "theirs"], env={"GLOO_SOCKET_IFNAME": "lo"}).finish(0)
    sandbox.oarlock("launch", *line, "ours", env={"TORCHELASTIC_USE_AGENT_STORE": "True"})
    weights = {(sandbox.folder / name).read_text() for name in ("theirs-0", "ours-0", "ours-1")}
    assert len(weights) == 1
    assert weights.pop().startswith("2 [[")


def test_a_paddle_command_line_trains_with_paddle(sandbox):
    script = sandbox.script(PADDLE)
    job = sandbox.launch("--nproc_per_node", "2", "--log_dir", "log", script).finish(0)
    assert results(job, 0) == results(job, 1)
    assert results(job, 0)[0].startswith("2 3.0 [[")
    assert "result" in (sandbox.folder / "log" / "workerlog.1").read_text()


def test_pytorch_paddle_and_oarlock_share_one_process(sandbox):
    source = """
        import torch, torch.distributed, paddle, oarlock
        torch.distributed.init_process_group("gloo")
        paddle.distributed.init_parallel_env()
        first = torch.ones(1)
        second = paddle.ones([1])
        torch.distributed.all_reduce(first)
        paddle.distributed.all_reduce(second)
        third = oarlock.init().all_reduce(torch.ones(1))
        print("result", first.item(), second.item(), third.item())
        torch.distributed.destroy_process_group()
    """
    assert results(sandbox.run(source, "--preload=torch,paddle"), 1) == ["2.0 2.0 2.0"]


def test_accelerate_connects_on_cpu_without_being_asked(sandbox):
    source = """
        import accelerate, torch
        accelerator = accelerate.Accelerator()
        print("result", accelerator.gather(torch.tensor([rank])).tolist(), accelerator.is_local_main_process)
        accelerator.end_training()
    """
    assert results(sandbox.run(source, "--preload=torch"), 1) == ["[0, 1] False"]


def test_lightning_uses_our_ranks_even_inside_a_slurm_allocation(sandbox):
    source = """
        import lightning, torch
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        print("result", fabric.global_rank, fabric.all_reduce(torch.ones(1), reduce_op="sum").item())
    """
    allocation = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "train"}
    job = sandbox.run(source, "--preload=torch", env=allocation)
    assert (results(job, 0), results(job, 1)) == (["0 2.0"], ["1 2.0"])


def test_jax_finds_its_coordinator(sandbox):
    source = """
        import jax
        jax.distributed.initialize(num_processes=int(os.environ["WORLD_SIZE"]), process_id=rank)
        print("result", jax.process_index(), jax.process_count())
    """
    assert results(sandbox.run(source), 1) == ["1 2"]


@pytest.mark.parametrize("flags", [("--preload=jax",), ()])
@pytest.mark.slow_after(1)
def test_a_script_may_choose_the_port_of_jaxs_coordinator(sandbox, flags):
    source = f"""
        import jax, psutil
        jax.distributed.initialize("localhost:{sandbox.port()}", 2, rank)
        sockets = psutil.Process().net_connections()
        addresses = {{each.laddr.ip for each in sockets if each.status == "LISTEN"}}
        print("result", addresses <= {{"::1", "127.0.0.1", "::ffff:127.0.0.1"}}, jax.process_count())
    """
    assert results(sandbox.run(source, *flags), 0) == ["True 2"]


@pytest.mark.parametrize(
    ("fault", "code", "summary"),
    [
        ("raise ValueError('the cause')", 1, "raised ValueError: the cause"),
        ("sys.exit(0)", 1, "(exited with code 0|left the group) while others still needed it"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
    ],
)
@pytest.mark.slow_after(2)
def test_gloos_connection_errors_are_not_the_cause(sandbox, fault, code, summary):
    source = f"""
        import atexit, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            if rank == 1:
                {fault}
            atexit.register(open_gate, "a")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            if rank == 1:
                await_gate("a")  # Rank 0 opens this gate as it exits, so rank 0 fails first.
    """
    job = sandbox.run(source, ENDLESS_GRACE, "--preload=torch", code=code, setup=NO_HURRY)
    assert re.search(f"\nrank 1 {summary}", job.report)
    assert "by peer" not in job.err


def test_paddles_connection_errors_are_not_the_cause(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        dist.init_parallel_env()
        dist.barrier()
        if rank == 0:
            dist.all_reduce(paddle.ones([1]))
    """
    job = sandbox.run(source, ENDLESS_GRACE, "--preload=paddle", code=1, setup=NO_HURRY)
    assert "\nrank 1 exited with code 0 while" in job.report


def test_every_flag_of_both_launchers_is_known(sandbox):
    source = """
        import argparse, json
        from paddle.distributed.fleet.launch import _parse_args
        from paddle.distributed.launch.context.args_envs import parse_args
        from torch.distributed.run import get_args_parser
        names = []
        add_argument = argparse._ActionsContainer.add_argument
        def record_and_add(self, *args, **kwargs):
            names.extend(args)
            return add_argument(self, *args, **kwargs)
        argparse._ActionsContainer.add_argument = record_and_add
        sys.argv = ["launch", "train.py"]
        get_args_parser()
        parse_args()
        _parse_args()
        print(json.dumps([name[2:] for name in names if name.startswith("--") and name != "--help"]))
    """
    flags = json.loads(sandbox.python(source).finish(0).out.splitlines()[-1])
    assert len(flags) > 90
    assert [flag for flag in flags if full_name(flag) not in FLAGS] == []


def test_gloos_timeout_blames_the_rank_that_stayed_away(sandbox):
    source = """
        import datetime, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        def evaluate():
            open_gate("a")
            forever()
        if rank == 1:
            evaluate()
        await_gate("a")
        # Only this call has a short timeout. A group's timeout would also limit its connecting.
        options = dist.AllreduceOptions()
        options.timeout = datetime.timedelta(seconds=0.2)
        dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
    """
    report = sandbox.run(source, "--grace=2", "--preload=torch", code=1).report
    assert report.index("in evaluate") < report.index("rank 1 kept the others waiting")


def test_a_victim_that_catches_gloos_error_and_exits_is_still_a_victim(sandbox):
    source = """
        import atexit, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            if rank == 1:
                raise KeyError("the cause")
            dist.all_reduce(torch.ones(1))
        except Exception:
            dist.destroy_process_group()
            if rank == 1:
                await_gate("a")
            else:
                atexit.register(open_gate, "a")
            sys.exit(1)
    """
    job = sandbox.run(source, ENDLESS_GRACE, "--preload=torch", code=1, setup=NO_HURRY)
    assert "while handling KeyError: 'the cause'" in job.report


def test_a_crash_under_paddle_has_the_python_line_and_paddles_trace(sandbox):
    source = """
        import ctypes, paddle, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    """
    job = sandbox.run(source, n=1, code=139)
    assert "in string_at" in job.report
    assert "C++ Traceback" in job.out


def test_preloaded_pytorch_trains_with_its_own_random_streams(sandbox):
    before_training = """
    was_preloaded = "torch" in sys.modules
    import torch
    print("result", was_preloaded, torch.rand(1).item())
    """
    words = "-n", 2, "--preload=torch", sandbox.script(before_training + DDP), "out"
    job = sandbox.launch(*words, env={"OMP_NUM_THREADS": "2"}).finish(0)
    (first,) = results(job, 0)
    (second,) = results(job, 1)
    assert first.startswith("True")
    assert first != second
    assert (sandbox.folder / "out-0").read_text() == (sandbox.folder / "out-1").read_text()


def test_preloaded_paddle_trains_with_its_own_random_streams(sandbox):
    # Paddle gives this logger a handler on rank 0 only.
    before_training = """
    print("result", "paddle" in sys.modules)
    import logging, paddle
    print("result", len(logging.getLogger("hapi").handlers))
    print("result", paddle.rand([1]).item())
    """
    job = sandbox.run(before_training + PADDLE, "--preload", "paddle")
    # Each of these has a value for each rank.
    was_preloaded, handlers, random, weights = zip(results(job, 0), results(job, 1), strict=True)
    assert was_preloaded == ("True", "True")
    assert handlers == ("1", "0")
    assert random[0] != random[1]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import jax; jax.numpy.ones(2).sum()", "started threads"),
        ("import torch; torch.manual_seed(0)", "seeded torch's"),
        ("import paddle; W = paddle.rand([2])", "drew from paddle's"),
        ("import jax", ""),
        ("from transformers import Trainer", ""),
        ("import torch; torch.ones(10**6).exp()", "started threads"),
        ("import torch; LAYER = torch.nn.Linear(2, 2)", "drew from torch's"),
        ("import paddle; paddle.seed(0)", "seeded paddle's"),
        ("import lightning", "RANK, which differs by rank"),
    ],
)
@pytest.mark.slow_after(3)
def test_which_imports_of_the_frameworks_can_be_preloaded(sandbox, source, reason):
    (sandbox.folder / "heavy.py").write_text(source)
    script = "print('heavy' in sys.modules)"
    job = sandbox.run(script, "--preload", "heavy", env={"OMP_NUM_THREADS": "2"})
    assert reason in job.err
    assert job.lines(1) == [str(not reason)], job.err


def test_a_spawned_rank_can_save_and_load_data_with_the_scripts_classes(sandbox):
    source = """
        import oarlock, torch
        class Net(torch.nn.Linear): pass
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, n): return n * n
        def work():
            torch.save(Net(2, 2), "net.pt")
            loader = torch.utils.data.DataLoader(Squares(), 4, num_workers=1, multiprocessing_context="forkserver")
            return next(iter(loader))
        (batch,) = oarlock.spawn(work).results
        print(batch.tolist(), type(torch.load("net.pt", weights_only=False)) is Net)
    """
    assert sandbox.python(source).finish(0).out == "[0, 1, 4, 9] True\n"
