"""Schedules, clipping and the options of single parameters hold in every mode of training."""

import pytest
from fleet_scripts import assert_alike

SOURCE = """
    from oarlock.train import nn, optimizer, regularizer
    train.enable_static()
    train.seed(0)
    table = train.ParamAttr("t", nn.initializer.Normal(), 3.0, regularizer.L2Decay(0.1))
    rows = static.sparse_embedding(static.data("a", [-1, 2], "int64"), [9, 4], param_attr=table)
    weight = train.ParamAttr(learning_rate=0.5, regularizer=regularizer.L1Decay(0.02))
    output = static.fc(rows, 1, weight_attr=weight, bias_attr=train.ParamAttr(need_clip=False))
    test = static.default_main_program().clone(for_test=True)
    schedule = optimizer.lr.ExponentialDecay(0.2, 0.7)
    clip = nn.ClipGradByGlobalNorm(0.3)
    adagrad = optimizer.Adagrad(schedule, grad_clip=clip, initial_accumulator_value=0.1)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = MODE != "sync"
    strategy.a_sync_configs = {"k_steps": 3 if MODE == "geo" else -1}
    fleet.distributed_optimizer(adagrad, strategy).minimize((output - 1).square().mean())
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        raise SystemExit
    executor = static.Executor()
    executor.run(static.default_startup_program())
    fleet.init_worker()
    for step in range(6):
        executor.run(feed=share({"a": batch(step, 12)["a"]}))
        schedule.step()
    fleet.barrier_worker()
    name = f"{fleet.server_num()}-{fleet.worker_num()}-{fleet.worker_index()}"
    np.save(name, executor.run(test, {"a": batch(0)["a"]}, [output])[0])
    """


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("mode", "servers", "trainers"),
    [("sync", 2, 1), ("geo", 1, 1), ("sync", 0, 2), ("async", 1, 1)],
)
@pytest.mark.slow_after(3)
def test_a_job_equals_one_process(sandbox, job, run_alone, mode, servers, trainers):
    source = SOURCE.replace("MODE", repr(mode))
    job(source, servers, trainers).finish(0)
    run_alone(source)
    assert_alike(sandbox, "0-1-0", f"{servers}-{trainers}-0")
