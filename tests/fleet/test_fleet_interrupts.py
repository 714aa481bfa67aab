"""A trainer can be interrupted at any line, and can then save or go on."""

import pytest

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize("rounds", [12, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
@pytest.mark.heavy
def test_every_call_survives_handlers_that_raise_or_save(job, mode, rounds):
    source = f"""
        import oarlock
        from alarms import Alarm
        model = Model({mode!r}, hidden=8).start()
        alarm = Alarm({rounds})
        def step():
            model.train([0])
        def save():
            fleet.save_persistables(model.executor, "tables")
        def load():
            fleet.load_model("tables")
        def save_in_handler():
            try:
                save()
            except oarlock.Error as error:  # The servers were very slow with a save or a load.
                assert "cannot run in a signal handler" in str(error) and call in (save, load)
        def is_step_accepted():
            try:
                step()
            except oarlock.Error as error:
                assert "an interrupted step is still open" in str(error)
                return False
            return True
        if fleet.worker_index() == 1:
            while not os.path.exists("done"):
                step()
            sys.exit()
        calls = step, step, step, save, load
        for call in calls:  # This does the imports.
            call()
        for _ in range({rounds}):
            call = alarm.random.choice(calls)
            alarm.repeat(call, 4000)
            save()
            while not is_step_accepted():
                pass
            alarm.repeat(call, 4000, save_in_handler)
        open("done", "w").close()
        load()
        print(alarm.count, np.isfinite(model.predict()).all())
    """
    assert f"{2 * rounds} True" in job(source, 2, 2).finish(0).out


@pytest.mark.heavy
def test_an_interrupt_in_geo_mode_sends_no_change_twice(job):
    source = """
        from alarms import Alarm
        train.enable_static()
        weight = train.create_parameter([1], default_initializer=train.nn.initializer.Constant(0))
        loss = weight.sum()
        strategy = fleet.DistributedStrategy()
        strategy.a_sync = True
        strategy.a_sync_configs = {"k_steps": 2}
        fleet.distributed_optimizer(train.optimizer.SGD(1), strategy).minimize(loss)
        if fleet.is_server():
            fleet.init_server()
            sys.exit(fleet.run_server())
        executor = static.Executor()
        executor.run(static.default_startup_program())
        alarm = Alarm(1)
        alarm.repeat(fleet.init_worker, 1000)
        fleet.init_worker()
        def value():
            return float(static.global_scope()[weight.name][0])
        for _ in range(60):
            executor.run()
            alarm.repeat(lambda: (executor.run(), fleet.barrier_worker()), 2000)
            executor.run()
            own = value()
            fleet.barrier_worker()
            assert value() == own
        alarm.repeat(fleet.stop_worker, 200)
        fleet.stop_worker()
        print("moved", value() <= -120)
    """
    assert "moved True" in job(source, 1, 1).finish(0).out
