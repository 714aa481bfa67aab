"""Jobs in each mode of training, compared with what a single process computes."""

import sys

import pytest
from fleet_scripts import assert_alike
from harness import ROOT


@pytest.mark.parametrize(
    ("optimizer", "servers", "trainers"),
    [("adamw", 2, 3), ("adamw", 0, 2), ("nesterov", 3, 2), ("sgd", 1, 2)],
)
@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(3)
def test_sync_and_collective_training_equal_one_process(
    sandbox, job, run_alone, optimizer, servers, trainers
):
    # Without servers the mean is not weighted, so the shares must be even.
    batch_size = 11
    if not servers:
        batch_size = 12
    source = f"""
        model = Model("sync", {optimizer!r}).start()
        for step in range(8):
            model.optimizer.set_lr(0.01 / (1 + step))
            model.executor.run(feed=share(batch(step, {batch_size})))
        model.store(str(fleet.worker_num()))
        """
    job(source, servers, trainers).finish(0)
    run_alone(source)
    assert_alike(sandbox, "1-0", *(f"{trainers}-{n}" for n in range(trainers)))


@pytest.mark.parametrize("mode", ["async", "geo"])
@pytest.mark.heavy
def test_a_lone_trainer_equals_one_process_in_any_mode(sandbox, job, run_alone, mode):
    source = f"""
        model = Model({mode!r}).start()
        model.train(range(8))
        fleet.barrier_worker()
        model.store(str(fleet.server_num()))
        """
    job(source, 2, 1).finish(0)
    run_alone(source)
    assert_alike(sandbox, "0-0", "2-0")


@pytest.mark.heavy
def test_samples_are_counted_where_the_loss_takes_its_mean(sandbox, job, run_alone):
    """A trainer has more ids than samples here, and its gradient is weighted by the samples."""
    source = """
        train.enable_static()
        train.seed(0)
        ids = static.data("ids", [-1], "int64")
        bags = static.data("bags", [-1, -1])
        output = static.fc(bags @ static.sparse_embedding(ids, [9, 2]), 1)
        test = static.default_main_program().clone(for_test=True)
        strategy = fleet.DistributedStrategy()
        strategy.a_sync = False
        loss = (output - 1).square().mean()
        fleet.distributed_optimizer(train.optimizer.SGD(0.5), strategy).minimize(loss)
        if fleet.is_server():
            fleet.init_server()
            fleet.run_server()
            sys.exit()
        def feed(lists):
            lengths = [len(each) for each in lists]
            membership = np.repeat(np.eye(len(lists), dtype="f"), lengths, 1)
            return {"ids": np.concatenate(lists), "bags": membership}
        lists = [[1], [2, 3, 4, 5], [6]]
        executor = static.Executor()
        executor.run(static.default_startup_program())
        fleet.init_worker()
        executor.run(feed=feed(lists[rank :: fleet.worker_num()]))
        np.save(f"{fleet.worker_num()}-{rank}", executor.run(test, feed(lists), [output])[0])
        """
    job(source, 2, 2).finish(0)
    run_alone(source)
    assert_alike(sandbox, "1-0", "2-0")


@pytest.mark.parametrize(("k_steps", "total"), [(0, 120), (7, 40)])
@pytest.mark.heavy
def test_no_update_is_lost_to_a_slow_server_or_a_missing_stop(sandbox, job, k_steps, total):
    """Every gradient is 1. Geo mode averages over the three trainers."""
    running = job(
        f"""
        train.enable_static()
        zero = train.nn.initializer.Constant(0)
        w = train.create_parameter([300_000], attr=zero)
        rows = static.sparse_embedding(static.data("x", [-1], "int64"), [1, 2], param_attr=zero)
        test = static.default_main_program().clone(for_test=True)
        strategy = fleet.DistributedStrategy()
        strategy.a_sync_configs = {{"k_steps": {k_steps}}}
        fleet.distributed_optimizer(train.optimizer.SGD(1), strategy).minimize([w.sum(), rows])
        if fleet.is_server():
            fleet.init_server()
            print("pid", os.getpid())
            fleet.run_server()
            sys.exit()
        executor = static.Executor()
        feed = {{"x": np.array([-5, 2**62])}}
        fleet.init_worker()  # The startup program may come second.
        executor.run(static.default_startup_program())
        executor.run(test, feed)
        print("ready")
        await_gate("a")
        for _ in range(20 * (1 + rank)):
            executor.run(feed=feed)
        if rank == 2:
            fleet.barrier_worker()
            print(*(np.unique(x.round(2)) for x in executor.run(test, feed, [w, rows])))
        """,
        1,
        3,
    ).expect("ready", 3)
    server = next(p for p in running.agent().children() if f"pid {p.pid}" in running.out)
    server.suspend()
    sandbox.open_gate("a")

    def all_wait_for_the_server(ranks):
        return all(rank["waiting_for"] == [1_000_000] for rank in ranks[:3])

    sandbox.status(running, all_wait_for_the_server)
    server.resume()
    assert running.finish(0).lines(2)[-1] == f"[-{total}.] [-{total}.]"


def test_sync_trainers_may_have_uneven_data(sandbox, job):
    done = job(
        """
        model = Model().start()
        model.train(range([5, 2, 0][rank]))
        print(fleet.util.all_reduce([rank]), fleet.util.get_file_shard(list("abcd")))
        model.store("after")
        if rank == 0:
            model.train(range(3))  # The others have left.
        """,
        2,
        3,
    ).finish(0)
    assert_alike(sandbox, "after-0", "after-1", "after-2")
    assert [done.lines(n) for n in (0, 2, "s1")] == [["[3] ['a', 'b']"], ["[3] ['d']"], ["served"]]


@pytest.mark.heavy
def test_a_trainer_with_no_data_still_gives_the_first_values(job):
    job("Model('async', launch_barrier=False).start().train(range(rank))", 1, 2).finish(0)


def test_eager_collective_training(sandbox):
    done = sandbox.run(
        """
        from oarlock import fleet, train
        fleet.init(is_collective=True)
        model = fleet.distributed_model(train.nn.Linear(1, 1, train.nn.initializer.Constant(rank)))
        sgd = fleet.distributed_optimizer(train.optimizer.SGD(1, model.parameters()))
        model(train.to_tensor([[1.0 + 2 * rank]])).sum().backward()
        sgd.step()
        fleet.barrier_worker()
        print(model.parameters()[0].item(), fleet.worker_index(), fleet.node_num())
        """,
        "--preload=oarlock.fleet",
    )
    assert [done.lines(0), done.lines(1)] == [["-2.0 0 1"], ["-2.0 1 1"]]


@pytest.mark.heavy
def test_the_click_example_trains_on_servers_as_it_does_alone(sandbox):
    example = ROOT / "examples" / "clicks.py", "--steps=30"
    alone = float(sandbox.popen([sys.executable, *example]).finish(0).out.split()[-1])
    assert alone > 0.6
    done = sandbox.launch("--server-num=1", "--trainer-num=2", "--preload=oarlock.fleet", *example)
    assert float(done.finish(0).out.split()[-1]) == pytest.approx(alone, abs=0.001)


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_the_click_example_learns_as_well_in_every_mode(sandbox):
    example = ROOT / "examples" / "clicks.py"
    alone = float(sandbox.popen([sys.executable, example]).finish(0).out.split()[-1])
    assert alone > 0.8
    for mode in "sync", "async", "geo":
        done = sandbox.launch("--server-num=2", "--trainer-num=2", example, "--mode", mode)
        done.finish(0)
        assert float(done.out.split()[-1]) == pytest.approx(alone, abs=0.01)
