"""python -m oarlock.compat."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

COMPAT = "-m", "oarlock.compat"


def alone(sandbox, source, code=0, **options):
    return sandbox.popen([sys.executable, *COMPAT, sandbox.script(source)], **options).finish(code)


@pytest.mark.peers
@pytest.mark.timeout(240)
@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="run make test-all")
def test_one_script_gives_paddles_weights_with_each_optimizer(sandbox):
    script = Path(__file__).parent.parent / "ranks" / "paddle_script.py"
    sandbox.oarlock("launch", "-n", 2, script, "theirs")
    sandbox.oarlock("launch", "-n", 2, *COMPAT, script, "ours")
    ours, theirs = (np.load(sandbox.folder / f"{name}.npz") for name in ("ours", "theirs"))
    assert list(ours) == list(theirs)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, err_msg=name)


def test_spawned_ranks_get_oarlock_too_and_nothing_else_does(sandbox):
    source = """
        import subprocess, paddle, paddle.nn as nn, paddle.distributed as dist
        def work():
            import paddle as again
            dist.init_parallel_env()
            return again.__version__[:7], dist.get_backend(), dist.ParallelEnv().dev_id, type(nn.Linear(1, 1).weight).__name__
        paddle.enable_static()
        print(dist.spawn(work, nprocs=2, backend="gloo").return_queues[1].get())
        subprocess.run([sys.executable, "-c", "import sys; assert 'shadow' not in str(sys.path)"], check=True)
    """
    assert alone(sandbox, source).out == "('oarlock', 'GLOO', 0, 'Variable')\n"


@pytest.mark.parametrize(
    "line", ["import paddle.vision", "from paddle.nn import Conv2D", "import paddle; paddle.fft"]
)
def test_a_name_that_is_not_provided_says_so(sandbox, line):
    assert "oarlock does not provide paddle." in alone(sandbox, line, code=1).err


def test_other_accelerators_are_planned_but_have_no_kernels(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        from paddle.distributed.spawn import _get_subprocess_env_list, _get_default_nprocs
        paddle.set_device("mlu")
        print(_get_default_nprocs(), _get_subprocess_env_list(3, {})[2]["FLAGS_selected_mlus"])
        dist.spawn(dist.init_parallel_env, backend="cncl")
    """
    job = alone(sandbox, source, code=1, env={"MLU_VISIBLE_DEVICES": "4,5,6"})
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
        (executor := fluid.Executor(fluid.CPUPlace())).run(startup)
        (strategy := fluid.ExecutionStrategy()).num_threads = 7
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
    lines = alone(sandbox, source).out.splitlines()
    assert lines == ["(2,)", "sum count add_grad matmul_grad 2", "False", "True"]


def test_paddles_collectives(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        dist.init_parallel_env()
        pair = dist.new_group([2, 1])
        def mine(): return paddle.to_tensor([rank, 10 + rank])
        def show(value): print([each.tolist() for each in value] if isinstance(value, list) else value.tolist())
        task = dist.all_reduce(x := mine(), dist.ReduceOp.MAX, pair, sync_op=False)
        assert (task is None) == (rank == 0) and (rank == 0 or task.wait())
        show(x)
        dist.broadcast(x := mine(), 2, pair); show(x)
        dist.reduce(x := mine(), 1); show(x)
        dist.all_gather(parts := [], mine(), pair); show(parts)
        dist.gather(mine(), parts := [], 1, pair); show(parts)
        dist.scatter(x := mine(), [mine() * n for n in range(3)], 2); show(x)
        dist.reduce_scatter(x := mine(), [mine() * n for n in range(3)]); show(x)
        dist.alltoall(parts := [], [mine(), -mine()], pair); show(parts)
        dist.alltoall_single(x := paddle.zeros([3 * rank], "int64"), paddle.full([3], rank, "int64"), [0, 1, 2], [rank] * 3); show(x)
        ring = [dist.P2POp(dist.isend, mine(), (rank + 1) % 3), dist.P2POp(dist.irecv, x := mine(), (rank - 1) % 3)]
        assert all(task.wait() for task in dist.batch_isend_irecv(ring)); show(x)
        dist.all_gather_object(found := [], rank); dist.broadcast_object_list(told := [rank], 2)
        dist.scatter_object_list(dealt := [], list("abc")); print(found, told, dealt, dist.barrier())
        with paddle.pir_utils.IrGuard():
            dist.all_gather(parts := [], x := mine()); dist.all_reduce(x)
            print(*paddle.static.Executor().run(fetch_list=[parts[2], x]))
    """
    job = sandbox.oarlock("launch", "-n", 3, *COMPAT, sandbox.script(source))
    assert job.lines(1) == [
        "[2, 12]",
        "[2, 12]",
        "[3, 33]",
        "[[1, 11], [2, 12]]",
        "[[1, 11], [2, 12]]",
        "[2, 12]",
        "[3, 33]",
        "[[1, 11], [2, 12]]",
        "[0, 1, 2]",
        "[0, 10]",
        "[0, 1, 2] [2] ['b'] None",
        "[ 2 12] [ 3 33]",
    ]
