"""Jobs with parameter servers, held to what one process computes."""

import json
import re
import signal
import socket
import sys

import numpy as np
import pytest
from harness import ROOT

IMPORTS = """
import numpy as np
from fleet_model import Model, batch, share
from oarlock import fleet, train
from oarlock.train import static
"""


@pytest.fixture
def job(sandbox):
    """Starts a script on so many servers and trainers; with no servers, as a collective job."""
    sandbox.environ["PYTHONPATH"] = str(ROOT / "tests" / "ranks")

    def start(source, servers, trainers, *flags, name="job.py"):
        lines = "\n".join(line.removeprefix(" " * 8) for line in source.splitlines())
        script = sandbox.script(f"{IMPORTS}fleet.init(is_collective={not servers})\n{lines}", name)
        roles = ["--server_num", servers, "--trainer_num"] if servers else ["-n"]
        return sandbox.launch(*roles, trainers, *flags, script)

    return start


def assert_alike(sandbox, first, *others):
    expected = np.load(sandbox.folder / f"{first}.npy")
    assert expected.std() > 0.01
    for name in others:
        np.testing.assert_allclose(np.load(sandbox.folder / f"{name}.npy"), expected, atol=3e-5)


@pytest.mark.parametrize(
    ("optimizer", "servers", "trainers"),
    [("sgd", 1, 2), ("nesterov", 3, 2), ("adamw", 2, 3), ("adamw", 0, 2)],
)
def test_sync_and_collective_training_equal_one_process(sandbox, job, optimizer, servers, trainers):
    # Without servers the mean is not weighted, so the shares must be even.
    source = f"""
        model = Model("sync", {optimizer!r}).start()
        for step in range(8):
            model.optimizer.set_lr(0.01 / (1 + step))
            model.executor.run(feed=share(batch(step, {11 if servers else 12})))
        model.store(str(fleet.worker_num()))
        """
    job(source, servers, trainers).finish(0)
    job(source, 0, 1).finish(0)
    assert_alike(sandbox, "1-0", *(f"{trainers}-{n}" for n in range(trainers)))


@pytest.mark.parametrize("mode", ["async", "geo"])
def test_a_lone_trainer_equals_one_process_in_any_mode(sandbox, job, mode):
    source = f"""
        model = Model({mode!r}).start()
        model.train(range(8))
        fleet.barrier_worker()
        model.store(str(fleet.server_num()))
        """
    job(source, 2, 1).finish(0)
    job(source, 0, 1).finish(0)
    assert_alike(sandbox, "0-0", "2-0")


@pytest.mark.parametrize(("k_steps", "total"), [(0, 120), (7, 40)])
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
        executor, feed = static.Executor(), {{"x": np.array([-5, 2**62])}}
        fleet.init_worker()  # the startup program may come second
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
    sandbox.status(running, lambda ranks: all(r["waiting_for"] == [1_000_000] for r in ranks[:3]))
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
            model.train(range(3))  # the others have left
        """,
        2,
        3,
    ).finish(0)
    assert_alike(sandbox, "after-0", "after-1", "after-2")
    assert [done.lines(n) for n in (0, 2, "s1")] == [["[3] ['a', 'b']"], ["[3] ['d']"], ["served"]]


def test_servers_end_even_if_no_trainer_ever_connects(job):
    done = job("model = Model()\nfleet.is_server() and model.start()", 2, 2).finish(0)
    assert done.lines("s0") == done.lines("s1") == ["served"]


def test_a_wait_names_the_slow_trainer(sandbox, job):
    running = job("model = Model().start()\nrank and await_gate('a')\nmodel.train([0])", 2, 2)
    entry = sandbox.status(running, lambda ranks: ranks[0]["waiting_for"] == [1])
    assert entry["ranks"][0]["collective"] == "the step"
    assert "server 0" in sandbox.oarlock("stacks", running.pid).out.replace("servers", "server")
    sandbox.open_gate("a")
    running.finish(0)


def test_a_dead_server_is_named(sandbox, job):
    running = job(
        """
        print("pid", os.getpid())
        model = Model("async").start()
        print("training")
        model.train(range(10**9))
        """,
        2,
        2,
        "--log-dir=logs",
    ).expect("training", 2)
    pid = int(running.lines("s1")[0].split()[1])
    next(p for p in running.agent().children() if p.pid == pid).kill()
    assert "server 1 was killed by SIGKILL" in running.finish(137).report
    assert "serverlog.1" in running.report
    assert sandbox.outcome()["failure"]["victims"] == [0, 1]


def test_a_server_that_never_serves_is_named(job):
    report = job("fleet.is_worker() and Model().start()", 1, 1).finish(1).report
    assert "server 0 exited with code 0 while others still needed it" in report


def test_different_models_are_refused_with_the_difference(job):
    report = job("Model(hidden=8 + fleet.is_server()).start()", 1, 1).finish(1).report
    assert re.search(
        r"it has \S+ float32\[16, 9\], AdamW.*, where the trainer has .*\[16, 8\]", report
    )


def test_preloaded_ranks_get_their_own_roles(job):
    source = "print(os.environ.get('RANK'), fleet.is_server())\nModel().start().train([0])"
    done = job(source, 1, 2, "--preload=numpy").finish(0)
    assert (done.lines("s0")[0], done.lines(1), done.err) == ("None True", ["1 False"], "")


def test_spawn_starts_servers_too(sandbox):
    sandbox.environ["PYTHONPATH"] = str(ROOT / "tests" / "ranks")
    script = sandbox.script(
        f"{IMPORTS}import oarlock\n"
        "def work(): fleet.init(); Model().start().train([0]); return fleet.worker_index()\n"
        "print(oarlock.spawn(work, nprocs=2, server_num=1).results)"
    )
    assert sandbox.popen([sys.executable, script]).finish(0).out.endswith("[0, 1]\n")


@pytest.mark.parametrize(("saving", "loading"), [(2, 3), (3, 0), (0, 2)])
def test_training_goes_on_from_a_checkpoint_on_other_servers(sandbox, job, saving, loading):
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
        saving,
        1,
    ).finish(0)
    source = "model = Model(seed=2).start('tables')\nmodel.train(range(4, 8))\nmodel.store('moved')"
    job(source, loading, 2 if loading else 1).finish(0)
    assert_alike(sandbox, "unbroken-0", "reloaded-0", "moved-0")


def test_a_save_that_is_cut_short_leaves_the_last_one(sandbox, job):
    job(
        """
        if fleet.is_server() and fleet.server_index():
            def die_on_the_second(event, args, seen=[]):
                if event == "os.rename" and (seen.append(1) or len(seen) == 2):
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.addaudithook(die_on_the_second)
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


def test_bad_requests_are_refused_and_the_server_carries_on(job):
    done = job(
        """
        import oarlock, zmq
        from oarlock.fleet.api import current
        from oarlock.fleet.client import Message
        model = Model("async").start()
        before, client = model.predict(), current().worker().client
        ids, rows = np.arange(3), np.ones((3, 4), "float32")
        for operation, arguments, frames in [
            ("explode", [], []),
            ("pull", [], []),
            ("pull", [["ids"]], [ids]),
            ("pull", ["ids"], [b"odd"]),
            ("pull", ["ids"], [ids[::-1].copy()]),
            ("pull", ["ids"], [np.arange(2**24 + 1)]),
            ("pull", ["x" * (5 << 20)], [ids]),
            ("push", [1, {"ids": 0.1}], [ids, rows[:2]]),
            ("push", [1, {"ids": float("nan")}], [ids, rows]),
            ("push", [1, {"ids": 0.1, "linear_1.b_0": 0.1}], [ids, rows, rows]),
            ("push", [1, {"frozen": 0.1}], [np.ones(16, "float32")]),
            ("push", [1, 7], []),
            ("start", [[-1, 0]], []),
            ("hello", [5, 0, None], []),
            ("save", [3], []),
        ]:
            try:
                client.ask("it", operation, {0: Message(arguments, frames)})
                print("accepted", operation, arguments)
            except oarlock.Error as error:
                assert str(error).startswith("server 0 refused it: ")
        stranger = zmq.Context().socket(zmq.DEALER)
        stranger.connect(os.environ["OARLOCK_RENDEZVOUS"].replace("rendezvous", "server-0"))
        for frames in [b""], [b"\\xc1"], [b"\\x93\\x01\\x01\\xa3bye", b""]:
            stranger.send_multipart(frames)
            assert b"refused" in stranger.recv()
        fleet.barrier_worker()
        assert (model.predict() == before).all()
        model.train([0])
        """,
        1,
        1,
    ).finish(0)
    assert done.lines(0) == []


def test_a_one_host_job_listens_only_on_loopback(sandbox, job):
    running = job("Model().start()\nprint('up')\nawait_gate('a')", 2, 1).expect("up")
    sockets = [c for p in sandbox.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert [each.laddr.ip for each in sockets] == ["127.0.0.1"] * 2
    sandbox.open_gate("a")
    running.finish(0)


class TestByHand:
    """With no launcher: CURVE over TCP, and the connections as the only news."""

    @pytest.fixture
    def start(self, sandbox):
        sandbox.environ |= {
            "PYTHONPATH": str(ROOT / "tests" / "ranks"),
            "HOME": str(sandbox.folder),
        }
        sandbox.environ |= {"XDG_CONFIG_HOME": None, "PYTHONUNBUFFERED": "1"}
        with socket.socket() as holder:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            place = f"127.0.0.1:{holder.getsockname()[1]}"

            def start(role, id, source="", barrier=True, **env):
                seat = f"role=fleet.Role.{role}, current_id={id}, server_endpoints=[{place!r}]"
                script = sandbox.script(
                    f"{IMPORTS}fleet.init(fleet.UserDefinedRoleMaker({seat}, worker_num=2))\n"
                    f"model = Model(launch_barrier={barrier})\nprint('built')\n"
                    f"model.start()\nprint('started')\n{source}",
                    f"{role}{id}{len(env)}.py",
                )
                return sandbox.popen([sys.executable, script], env=env).expect("built")

            yield start

    def test_any_order_will_do(self, sandbox, start):
        source = "model.train(range(3))\nmodel.store('x')"
        eager = start("WORKER", 1, source, barrier=0).expect("started")
        waiting = start("WORKER", 0, source)
        server = start("SERVER", 0)
        assert [each.finish(0).err for each in (eager, waiting, server)] == [""] * 3
        assert_alike(sandbox, "x-0", "x-1")
        assert (sandbox.folder / ".config/oarlock/token").stat().st_mode & 0o777 == 0o600

    def test_a_wrong_token_and_a_second_id_are_refused(self, sandbox, start):
        server, first = start("SERVER", 0), start("WORKER", 0, "model.train([0])").expect("started")
        stranger = start("WORKER", 1, OARLOCK_TOKEN="another").finish(1)
        assert "does not accept this job's token" in stranger.err
        assert "trainer 0 has connected before" in start("WORKER", 0, A="", B="").finish(1).err
        for each in start("WORKER", 1, "model.train([0])"), first, server:
            each.finish(0)

    def test_deaths_are_noticed(self, start):
        server = start("SERVER", 0)
        doomed = start("WORKER", 0, "forever()").expect("started")
        survivor = start("WORKER", 1, "model.train([0])\nprint('alone')\nmodel.train(range(10**9))")
        doomed.signal(signal.SIGKILL).finish()
        survivor.expect("alone")
        server.expect("trainer 0 has died").signal(signal.SIGKILL).finish()
        assert re.search("PeerLost: .* server 0 at 127.0.0.1:.* has died", survivor.finish(1).err)


def test_env_shows_both_roles(sandbox):
    servers, trainers = "127.0.0.1:7001,127.0.0.2:7001", "127.0.0.1:7002,127.0.0.1"
    _, trainer, _, server = sandbox.planned("--servers", servers, "--trainers", trainers)
    names = "TRAINING_ROLE", "POD_IP", "PADDLE_TRAINERS_NUM", "PADDLE_PSERVERS_IP_PORT_LIST"
    assert [server[name] for name in names] == ["PSERVER", "127.0.0.2", "2", servers]
    assert [trainer[name] for name in names] == ["TRAINER", "127.0.0.1", "2", servers]
    assert (server["PADDLE_PORT"], server.get("PADDLE_TRAINER_ID")) == ("7001", None)
    assert (trainer["PADDLE_TRAINER_ID"], trainer["WORLD_SIZE"]) == ("1", "2")
    table = sandbox.oarlock("env", "--server_num", 2, "--trainer_num", 3).out
    assert "3 ranks and 2 servers" in table
    assert "PSERVER, PSERVER" in table.partition("Servers 0, 1")[2]
    assert (
        json.loads(sandbox.oarlock("env", "--json", "--run_mode=ps").out)["ranks"][1]["rank"]
        == 10**6
    )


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
        """
    )
    assert [done.lines(0), done.lines(1)] == [["-2.0 0 1"], ["-2.0 1 1"]]


@pytest.mark.heavy
@pytest.mark.timeout(240)
def test_the_click_example_learns_as_well_in_every_mode(sandbox):
    example = ROOT / "examples" / "clicks.py"
    alone = float(sandbox.popen([sys.executable, example]).finish(0).out.split()[-1])
    assert alone > 0.8
    for mode in "sync", "async", "geo":
        done = sandbox.launch("--server-num=2", "--trainer-num=2", example, "--mode", mode).finish(
            0
        )
        assert float(done.out.split()[-1]) == pytest.approx(alone, abs=0.01)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_trainers_can_still_save_after_a_signal(sandbox, job, number):
    source = f"""
        model, asked = Model("async").start(), []
        signal.signal({number:d}, lambda *_: asked.append(1))
        print("training")
        while not asked: model.train([0])
        fleet.save("tables")
        """
    running = job(source, 2, 2).expect("training", 2).signal(number)
    assert running.finish(0 if number == signal.SIGUSR1 else 128 + number).lines("s0") == ["served"]
    assert (sandbox.folder / "tables" / "tables.json").exists()


def test_samples_are_counted_where_the_loss_takes_its_mean(sandbox, job):
    source = """
        train.enable_static(); train.seed(0)
        ids, bags = static.data("ids", [-1], "int64"), static.data("bags", [-1, -1])
        output = static.fc(bags @ static.sparse_embedding(ids, [9, 2]), 1)
        test = static.default_main_program().clone(for_test=True)
        (strategy := fleet.DistributedStrategy()).a_sync = False
        fleet.distributed_optimizer(train.optimizer.SGD(0.5), strategy).minimize((output - 1).square().mean())
        if fleet.is_server():
            fleet.init_server(); fleet.run_server(); sys.exit()
        def feed(lists):
            return {"ids": np.concatenate(lists), "bags": np.repeat(np.eye(len(lists), dtype="f"), list(map(len, lists)), 1)}
        lists, executor = [[1], [2, 3, 4, 5], [6]], static.Executor()
        executor.run(static.default_startup_program())
        fleet.init_worker()
        executor.run(feed=feed(lists[rank :: fleet.worker_num()]))
        np.save(f"{fleet.worker_num()}-{rank}", executor.run(test, feed(lists), [output])[0])
        """
    job(source, 2, 2).finish(0), job(source, 0, 1).finish(0)
    assert_alike(sandbox, "1-0", "2-0")


def test_a_load_outweighs_what_trainers_have_not_sent_or_have_set(sandbox, job):
    done = job(
        """
        model = Model("geo").start()
        rank or (fleet.save("tables"), model.store("saved"))
        fleet.barrier_worker()
        model.train(range(2))
        fleet.load_model("tables") if rank == 0 else await_gate("a")
        open_gate("a")
        fleet.barrier_worker()
        model.executor.run(static.default_startup_program())
        model.store("loaded")
        """,
        2,
        2,
    ).finish(0)
    assert_alike(sandbox, "saved-0", "loaded-0", "loaded-1")
    assert done.err.count("was set after init_worker") == 2


def test_a_load_never_mixes_two_saves(sandbox, job):
    model = """
        train.enable_static()
        w = train.create_parameter([20_000], attr=train.nn.initializer.Constant(0))
        test = static.default_main_program().clone(for_test=True)
        fleet.distributed_optimizer(train.optimizer.SGD(1)).minimize(w.sum())
        if fleet.is_server():
            fleet.init_server(); fleet.run_server(); sys.exit()
        executor = static.Executor()
        executor.run(static.default_startup_program())
        fleet.init_worker()
        """
    saving = "while not os.path.exists('enough'): executor.run(); fleet.save('t'); print('saved')"
    saver = job(model + saving, 1, 1, name="saver.py").expect("saved")
    loading = "for _ in range(150): fleet.load_model('t'); assert np.ptp(executor.run(test, {}, [w])) == 0"
    job(model + loading, 2, 1).finish(0)
    (sandbox.folder / "enough").touch()
    saver.finish(0)


def test_a_trainer_with_no_data_still_gives_the_first_values(job):
    job("Model('async', launch_barrier=False).start().train(range(rank))", 1, 2).finish(0)
