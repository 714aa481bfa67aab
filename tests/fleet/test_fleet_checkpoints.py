"""Saving and loading the tables of running jobs, and what a failure meanwhile leaves behind."""

import signal

import pytest
from fleet_scripts import assert_alike


@pytest.mark.parametrize(
    ("saving_servers", "loading_servers", "trainers"), [(2, 3, 2), (3, 0, 1), (0, 2, 2)]
)
@pytest.mark.heavy_after(1)
def test_training_goes_on_from_a_checkpoint_on_other_servers(
    sandbox, job, saving_servers, loading_servers, trainers
):
    job(
        """
        model = Model().start()
        model.train(range(4))
        fleet.save_persistables(model.executor, "tables")
        model.train(range(4, 8))
        model.store("unbroken")
        fleet.load_model("tables", 0)
        model.train(range(4, 8))
        model.store("reloaded")
        """,
        saving_servers,
        1,
    ).finish(0)
    source = "model = Model(seed=2).start('tables')\nmodel.train(range(4, 8))\nmodel.store('moved')"
    job(source, loading_servers, trainers).finish(0)
    assert_alike(sandbox, "unbroken-0", "reloaded-0", "moved-0")


@pytest.mark.heavy
def test_a_save_that_is_cut_short_leaves_the_last_one(sandbox, job):
    job(
        """
        renames = []
        def die_in_the_second_save(event, args):
            if event == "os.rename":
                renames.append(args)
                if len(renames) == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
        if fleet.is_server() and fleet.server_index() == 1:
            sys.addaudithook(die_in_the_second_save)
        model = Model().start()
        model.store("first")
        fleet.save("tables")
        model.train(range(3))
        fleet.save("tables")
        """,
        2,
        1,
    ).finish(137)
    job("Model(seed=2).start('tables').store('loaded')\nfleet.save('tables')", 1, 1).finish(0)
    assert_alike(sandbox, "first-0", "loaded-0")
    assert len(list(sandbox.folder.glob("tables/tables-*"))) == 1


def test_a_bad_checkpoint_is_refused_and_changes_nothing(sandbox, job):
    done = job(
        """
        import glob, json, oarlock
        model = Model().start()
        for name in "torn", "short", "later", "garbled":
            fleet.save(name)
        os.truncate(glob.glob("torn/*/1-0.*")[0], 300)
        os.unlink(glob.glob("short/*/1-0.*")[0])
        json.dump({"format": 2}, open("later/tables.json", "w"))
        open("garbled/tables.json", "w").write("[")
        model.train(range(3))
        before = model.predict()
        for name in "torn", "short", "later", "garbled", "absent":
            try:
                fleet.load_model(name)
            except oarlock.Error as error:
                print(error)
            fleet.barrier_worker()
            assert (model.predict() == before).all()
        """,
        2,
        1,
    ).finish(0)
    reasons = "is damaged", "disagree about 1-0", "upgrade oarlock", "is damaged", "no tables.json"
    for line, reason in zip(done.lines(0), reasons, strict=True):
        assert reason in line


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGUSR1, 0)]
)
@pytest.mark.heavy
@pytest.mark.slow_after(1)
def test_trainers_can_still_save_after_a_signal(sandbox, job, number, code):
    source = f"""
        model = Model("async").start()
        asked = []
        signal.signal({number:d}, lambda *_: asked.append(1))
        print("training")
        while not asked:
            model.train([0])
        fleet.save("tables")
        """
    running = job(source, 2, 2).expect("training", 2).signal(number)
    assert running.finish(code).lines("s0") == ["served"]
    assert (sandbox.folder / "tables" / "tables.json").exists()


@pytest.mark.heavy
def test_a_load_outweighs_what_trainers_have_not_sent_or_have_set(sandbox, job):
    done = job(
        """
        model = Model("geo").start()
        if rank == 0:
            fleet.save("tables")
            model.store("saved")
        fleet.barrier_worker()
        model.train(range(2))
        if rank == 0:
            fleet.load_model("tables")
            open_gate("a")
        await_gate("a")
        fleet.barrier_worker()
        model.executor.run(static.default_startup_program())
        model.store("loaded")
        """,
        2,
        2,
    ).finish(0)
    assert_alike(sandbox, "saved-0", "loaded-0", "loaded-1")
    assert done.err.count("was set after init_worker") == 2


@pytest.mark.heavy
@pytest.mark.parametrize("rounds", [40, pytest.param(150, marks=pytest.mark.slow)])
def test_a_load_never_mixes_two_saves(sandbox, job, rounds):
    """Every save has one value in all elements, and two servers each load half of them."""
    model = """
        train.enable_static()
        w = train.create_parameter([20_000], attr=train.nn.initializer.Constant(0))
        test = static.default_main_program().clone(for_test=True)
        fleet.distributed_optimizer(train.optimizer.SGD(1)).minimize(w.sum())
        if fleet.is_server():
            fleet.init_server()
            fleet.run_server()
            sys.exit()
        executor = static.Executor()
        executor.run(static.default_startup_program())
        fleet.init_worker()
        """
    saving = """
        while not os.path.exists("enough"):
            executor.run()
            fleet.save("t")
            print("saved")
        """
    saver = job(model + saving, 1, 1, name="saver.py").expect("saved")
    loading = f"""
        for _ in range({rounds}):
            fleet.load_model("t")
            assert np.ptp(executor.run(test, None, [w])) == 0
        """
    job(model + loading, 2, 1).finish(0)
    (sandbox.folder / "enough").touch()
    saver.finish(0)
