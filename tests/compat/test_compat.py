"""These tests run Paddle scripts under `python -m oarlock.compat`, where `paddle` is oarlock.

They cover the command itself, the module paths, `spawn`, the older API and the collectives.
"""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest

COMPAT = "-m", "oarlock.compat"
PRELOAD = "--preload=oarlock.fleet"


def run_without_launcher(sandbox, source, code=0, **options):
    """Run a script to its end as a single process, under `python -m oarlock.compat`."""
    command = [sys.executable, *COMPAT, sandbox.script(source)]
    return sandbox.popen(command, **options).finish(code)


def test_it_runs_a_module_with_its_arguments(sandbox):
    sandbox.script("import paddle; print(paddle.__version__, sys.argv[1:])")
    job = sandbox.popen([sys.executable, *COMPAT, "-m", "job", "--flag"]).finish(0)
    assert job.out == "3.3.1 ['--flag']\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "usage: "), (["-m"], "usage: "), (["-x"], "usage: "), (["no.py"], "no script 'no.py'")],
)
def test_a_command_without_a_script_is_refused(sandbox, words, message):
    assert message in sandbox.popen([sys.executable, *COMPAT, *words]).finish(1).err


@pytest.mark.peers
@pytest.mark.timeout(240)
@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="run make test-all")
def test_one_script_gives_paddles_weights_with_each_optimizer(sandbox):
    script = Path(__file__).parent.parent / "ranks" / "paddle_script.py"
    sandbox.oarlock("launch", "-n", 2, script, "theirs")
    sandbox.oarlock("launch", "-n", 2, *COMPAT, script, "ours")
    ours = np.load(sandbox.folder / "ours.npz")
    theirs = np.load(sandbox.folder / "theirs.npz")
    assert list(ours) == list(theirs)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, err_msg=name)


def test_spawned_ranks_get_the_adapter_but_other_subprocesses_do_not(sandbox):
    source = """
        import subprocess, paddle, paddle.nn as nn, paddle.distributed as dist
        def work():
            import paddle as again
            dist.init_parallel_env()
            return again.Tensor.__module__[:7], dist.get_backend(), dist.ParallelEnv().dev_id, type(nn.Linear(1, 1).weight).__name__
        paddle.enable_static()
        print(dist.spawn(work, nprocs=2, backend="gloo").return_queues[1].get())
        subprocess.run([sys.executable, "-c", "import sys; assert 'shadow' not in str(sys.path)"], check=True)
    """
    assert run_without_launcher(sandbox, source).out == "('oarlock', 'GLOO', 0, 'Variable')\n"


def test_a_name_that_is_not_provided_says_so(sandbox):
    source = """
        for line in "import paddle.vision", "from paddle.nn import Conv2D", "import paddle; paddle.fft":
            try:
                exec(line)
            except (ImportError, AttributeError) as error:
                print(error)
    """
    assert run_without_launcher(sandbox, source).out.count("oarlock does not provide paddle.") == 3


@pytest.mark.heavy
def test_other_accelerators_are_planned_but_have_no_kernels(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        from paddle.distributed.spawn import _get_subprocess_env_list, _get_default_nprocs
        paddle.set_device("mlu")
        print(_get_default_nprocs(), _get_subprocess_env_list(3, {})[2]["FLAGS_selected_mlus"])
        dist.spawn(dist.init_parallel_env, backend="cncl")
    """
    job = run_without_launcher(sandbox, source, code=1, env={"MLU_VISIBLE_DEVICES": "4,5,6"})
    assert job.out == "3 2\n"
    assert "can launch ranks for xccl, but has no kernels" in job.err


def test_the_older_paths_build_shard_and_run_programs(sandbox):
    source = """
        import numpy as np, paddle, paddle.fluid as fluid
        from paddle.distributed.fleet import auto
        from paddle.distributed.auto_parallel import completion, dist_context, partitioner
        x = fluid.data("x", [-1, 4])
        loss = fluid.layers.reduce_mean(fluid.layers.fc(x, 3))
        _, pairs = fluid.optimizer.Adam(0.1).minimize(loss)
        main, startup = fluid.default_main_program(), fluid.default_startup_program()
        executor = fluid.Executor(fluid.CPUPlace())
        executor.run(startup)
        strategy = fluid.ExecutionStrategy()
        strategy.num_threads = 7
        compiled = fluid.CompiledProgram(main).with_data_parallel(exec_strategy=strategy, places=fluid.cpu_places(2))
        print(executor.run(compiled, {"x": np.ones((6, 4), "f")}, [loss])[0].shape)
        auto.shard_tensor(x, auto.ProcessMesh([0, 1], ["dp"]), ["dp", None])
        context = dist_context.DistributedContext()
        completion.Completer(context).complete_forward_annotation(main)
        part, _, pairs = partitioner.Partitioner(context, 1).partition(main, startup, pairs)
        kinds = (context.get_op_dist_attr_for_program(op).impl_type for op in part.global_block().ops)
        print(*(kind for kind in kinds if kind != "default"), len(pairs))
        with paddle.pir_utils.IrGuard():
            print(paddle.in_dynamic_mode())
        print(paddle.in_dynamic_mode())
    """
    lines = run_without_launcher(sandbox, source).out.splitlines()
    assert lines == ["(2,)", "sum count add_grad matmul_grad 2", "False", "True"]


def test_an_eager_tensor_takes_placements_and_stays_whole_with_one_warning(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        mesh = dist.ProcessMesh([[0], [1]])
        x = dist.shard_tensor([[1, 2]], mesh, [dist.Shard(1)])
        y = dist.reshard(x + 1, mesh, [dist.Shard(1), dist.Shard(0)])
        print(x.placements, y.placements, y.tolist())
    """
    job = run_without_launcher(sandbox, source)
    assert job.out == "[Shard(dim=1), Replicate()] [Shard(dim=1), Shard(dim=0)] [[2, 3]]\n"
    assert job.err.count("splits only static programs") == 1


def test_what_the_first_release_allowed_and_paddle_does_not_only_warns(sandbox):
    source = """
        import paddle
        from paddle.distributed import fleet
        fleet.init(is_collective=True)
        fleet.init_worker()
        hits = paddle.to_tensor([1, 0, 1, 1])
        print(hits.mean().item())
        print(paddle.mean(-hits).item())
        print(hits.astype("float32").mean().item())
        fleet.stop_worker()
    """
    job = sandbox.oarlock("launch", "-n", 1, *COMPAT, sandbox.script(source))
    assert re.findall(r"-?0.75", job.out) == ["0.75", "-0.75", "0.75"]
    assert re.findall(r"job.py:\d+: UserWarning: (\S+ \w+)", job.err) == [
        "fleet.init_worker() does",
        "the mean",
        "the mean",
        "fleet.stop_worker() does",
    ]


def test_a_dtype_prints_as_paddles_and_a_kept_gradient_is_cleared(sandbox):
    source = """
        import numpy as np, paddle
        for x in paddle.to_tensor([3.0], stop_gradient=False), paddle.create_parameter([1], "float32"):
            (2 * x).backward()
            kept = x.grad
            before = kept.item()
            x.clear_grad()
            print(before, kept.item(), x.dtype, np.ones(1, x.dtype).dtype)
    """
    assert run_without_launcher(sandbox, source).out == "2.0 0.0 paddle.float32 float32\n" * 2


def test_alltoall_in_the_older_order_works_or_warns(sandbox):
    source = """
        import warnings, paddle, paddle.distributed as dist
        dist.init_parallel_env()

        def blocks():
            return [paddle.to_tensor([10 * rank + n + 1]) for n in range(2)]

        def zeros():
            return [paddle.zeros([1], "int64") for _ in range(2)]

        def show(call, first, second):
            with warnings.catch_warnings(record=True) as caught:
                call(first, second)
            files = [os.path.basename(each.filename) for each in caught]
            print([each.item() for each in first], [each.item() for each in second], *files)

        show(dist.alltoall, blocks(), [])
        show(dist.alltoall, zeros(), blocks())
        show(lambda a, b: dist.alltoall(out_tensor_list=a, in_tensor_list=b), blocks(), blocks())
        reused = zeros()
        for _ in range(2):
            show(dist.alltoall, reused, blocks())
        show(dist.alltoall, blocks(), zeros())
        show(dist.alltoall, blocks(), zeros())  # One line of a script gets one warning.
        show(dist.alltoall_single, paddle.concat(zeros()), paddle.concat(blocks()))
        show(dist.alltoall_single, paddle.concat(blocks()), paddle.concat(zeros()))
    """
    job = sandbox.oarlock("launch", "-n", 2, PRELOAD, *COMPAT, sandbox.script(source))
    assert job.lines(0) == [
        "[1, 2] [1, 11]",
        "[1, 11] [1, 2]",
        "[1, 11] [1, 2]",
        "[1, 11] [1, 2]",
        "[1, 11] [1, 2]",
        "[0, 0] [0, 0] job.py",
        "[0, 0] [0, 0]",
        "[1, 11] [1, 2]",
        "[0, 0] [0, 0] job.py",
    ]


def test_paddles_collectives(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        dist.init_parallel_env()
        pair = dist.new_group([2, 1])

        def mine():
            return paddle.to_tensor([rank, 10 + rank])

        x = mine()
        task = dist.all_reduce(x, dist.ReduceOp.MAX, pair, sync_op=False)
        if rank == 0:  # This rank is not in the group.
            assert task is None
        else:
            assert task.wait()
        print("all_reduce", x.tolist())

        x = mine()
        dist.broadcast(x, 2, pair)
        print("broadcast", x.tolist())

        x = mine()
        dist.reduce(x, 1)
        print("reduce", x.tolist())

        parts = []
        dist.all_gather(parts, mine(), pair)
        print("all_gather", [part.tolist() for part in parts])

        parts = []
        dist.gather(mine(), parts, 1, pair)
        print("gather", [part.tolist() for part in parts])

        x = mine()
        dist.scatter(x, [mine() * n for n in range(3)], 2)
        print("scatter", x.tolist())

        x = mine()
        dist.reduce_scatter(x, [mine() * n for n in range(3)])
        print("reduce_scatter", x.tolist())

        parts = []
        dist.alltoall(parts, [mine(), -mine()], pair)
        print("alltoall", [part.tolist() for part in parts])

        x = paddle.zeros([3 * rank], "int64")
        dist.alltoall_single(x, paddle.full([3], rank, "int64"), [0, 1, 2], [rank] * 3)
        print("alltoall_single", x.tolist())

        x = mine()
        ring = [dist.P2POp(dist.isend, mine(), (rank + 1) % 3), dist.P2POp(dist.irecv, x, (rank - 1) % 3)]
        assert all(task.wait() for task in dist.batch_isend_irecv(ring))
        print("ring", x.tolist())

        gathered, broadcast, scattered = [], [rank], []
        dist.all_gather_object(gathered, rank)
        dist.broadcast_object_list(broadcast, 2)
        dist.scatter_object_list(scattered, list("abc"))
        print("objects", gathered, broadcast, scattered)
        print("barrier", dist.barrier())

        with paddle.pir_utils.IrGuard():
            x = mine()
            parts = []
            dist.all_gather(parts, x)
            dist.all_reduce(x)
            print("static", *paddle.static.Executor().run(fetch_list=[parts[2], x]))
    """
    job = sandbox.oarlock("launch", "-n", 3, PRELOAD, *COMPAT, sandbox.script(source))
    assert job.lines(1) == [
        "all_reduce [2, 12]",
        "broadcast [2, 12]",
        "reduce [3, 33]",
        "all_gather [[1, 11], [2, 12]]",
        "gather [[1, 11], [2, 12]]",
        "scatter [2, 12]",
        "reduce_scatter [3, 33]",
        "alltoall [[1, 11], [2, 12]]",
        "alltoall_single [0, 1, 2]",
        "ring [0, 10]",
        "objects [0, 1, 2] [2] ['b']",
        "barrier None",
        "static [ 2 12] [ 3 33]",
    ]
