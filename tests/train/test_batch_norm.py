"""Checks what becomes of running statistics: in programs, in files and on several ranks."""

import numpy as np
import pytest
from op_cases import assert_close

from oarlock import train
from oarlock.train import nn, static

# The batch of one row takes another path, which a program chooses only when it runs.
BATCHES = [np.random.default_rng(rows).normal(1, 2, (rows, 3)).astype("f") for rows in (5, 1, 4)]


def make_model():
    """Return a model that uses one batch norm twice."""
    train.seed(0)
    norm = nn.BatchNorm1D(3, momentum=0.5)
    return nn.Sequential(norm, nn.Linear(3, 3), nn.Tanh(), norm)


def test_a_program_trains_and_evaluates_as_eager_mode_does(tmp_path):
    model = make_model()
    sgd = train.optimizer.SGD(0.1, model.parameters())
    expected = []
    for batch in BATCHES:
        output = model(train.to_tensor(batch))
        output.exp().mean().backward()
        sgd.step()
        sgd.clear_grad()
        expected.append(output.numpy())
    expected += [model.eval()(train.to_tensor(BATCHES[0])).numpy()] * 3

    main, startup = static.Program(), static.Program()
    executor = static.Executor()
    with static.program_guard(main, startup), static.scope_guard(static.Scope()):
        output = make_model()(static.data("x", [-1, 3]))
        train.optimizer.SGD(0.1).minimize(output.exp().mean())
        executor.run(startup)
        got = [executor.run(main, {"x": batch}, output)[0] for batch in BATCHES]
        for _ in range(2):
            got += executor.run(main.clone(for_test=True), {"x": BATCHES[0]}, output)
        static.save_inference_model(tmp_path, "x", output)
    with static.scope_guard(static.Scope()):
        loaded, _, fetches = static.load_inference_model(tmp_path)
        got += executor.run(loaded, {"x": BATCHES[0]}, fetches)
    assert_close(got, expected, 1e-4)


def test_weight_decay_leaves_the_statistics_alone():
    norm = nn.BatchNorm1D(3, momentum=0)
    adam = train.optimizer.AdamW(0.1, parameters=norm.parameters(), weight_decay=0.5)
    norm(train.to_tensor(BATCHES[0])).backward()
    adam.step()
    statistics = [norm._mean.numpy(), norm._variance.numpy()]
    assert_close(statistics, [BATCHES[0].mean(0), BATCHES[0].var(0)], 1e-6)


@pytest.mark.heavy
def test_each_rank_has_its_own_statistics_and_a_checkpoint_has_the_firsts(sandbox):
    source = """
        from oarlock import train
        norm = train.nn.BatchNorm1D(1, momentum=0.5)
        norm._mean.set_value([2.0 + rank])
        model = train.DataParallel(norm, strict=True)
        checkpoint = train.Checkpoint("saved", model=model)
        model(train.to_tensor([[0.0], [8.0 + 4 * rank]])).backward()
        print(norm._mean.item())
        checkpoint.save()
        norm._mean.set_value([0.0])
        checkpoint.restore()
        print(norm._mean.item())
    """
    job = sandbox.run(source)
    assert (job.lines(0), job.lines(1)) == (["3.0", "3.0"], ["4.0", "3.0"])


def test_several_places_keep_the_first_ones_statistics():
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), static.scope_guard(static.Scope()):
        norm = nn.BatchNorm1D(3, momentum=0)
        norm(static.data("x", [-1, 3]))
        static.Executor().run(startup)
        parallel = static.CompiledProgram(main).with_data_parallel(places=["cpu", "cpu"])
        static.Executor().run(parallel, {"x": BATCHES[2]})
        assert_close([static.global_scope()[norm._mean.name]], [BATCHES[2][:2].mean(0)], 1e-6)


FLEET = """
    import numpy as np
    from oarlock import fleet, train
    from oarlock.train import static
    train.enable_static()
    fleet.init()
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = MODE != "sync"
    if MODE == "geo":
        strategy.a_sync_configs = {"k_steps": 2}
    norm = train.nn.BatchNorm1D(1, momentum=0.5)
    y = norm(static.data("x", [-1, 1]))
    fleet.distributed_optimizer(train.optimizer.SGD(0.1), strategy).minimize(y.exp().mean())
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        raise SystemExit

    def show():
        print(static.global_scope()[norm._mean.name], static.global_scope()[norm._variance.name])

    def take_steps():
        for _ in range(3):
            executor.run(feed={"x": np.array([[6], [10]], "float32") + 8 * fleet.worker_index()})

    executor = static.Executor()
    executor.run(static.default_startup_program())
    fleet.init_worker()
    show()
    take_steps()
    if fleet.is_first_worker():
        fleet.save_persistables(executor, "saved")
    fleet.barrier_worker()
    take_steps()
    fleet.load_inference_model("saved")
    show()
    fleet.stop_worker()
"""
PRELOAD = "--preload=oarlock.fleet"


@pytest.mark.heavy
@pytest.mark.parametrize(("mode", "servers"), [("async", 2), ("geo", 1), ("async", 0)])
def test_fleets_checkpoints_hold_the_statistics(sandbox, mode, servers):
    flags = [f"--server_num={servers}", PRELOAD] if servers else []
    job = sandbox.run(FLEET.replace("MODE", repr(mode)), *flags, n=1)
    assert "[7.] [3.625]" in job.out
    assert "warning" not in job.err


@pytest.mark.heavy
def test_servers_average_the_trainers_statistics_and_start_from_saved_ones(sandbox):
    source = FLEET.replace("MODE", "'sync'")
    assert sandbox.run(source, "--server_num=1", PRELOAD).out.count("[10.5] [3.625]") == 2
    source = source.replace("init_server()", "init_server('saved')")
    assert "[10.5] [3.625]" in sandbox.run(source, "--server_num=2", PRELOAD, n=1).out
