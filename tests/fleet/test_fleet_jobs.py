"""How `oarlock launch` starts, watches and ends jobs with parameter servers."""

import json
import re
import sys

import pytest
from fleet_scripts import IMPORTS, RANKS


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
    plan = json.loads(sandbox.oarlock("env", "--json", "--run_mode=ps").out)
    assert plan["ranks"][1]["rank"] == 10**6


@pytest.mark.heavy
def test_spawn_starts_servers_too(sandbox):
    sandbox.environ["PYTHONPATH"] = str(RANKS)
    script = sandbox.script(
        f"{IMPORTS}import oarlock\n"
        "def work(): fleet.init(); Model().start().train([0]); return fleet.worker_index()\n"
        "print(oarlock.spawn(work, nprocs=2, server_num=1).results)"
    )
    assert sandbox.popen([sys.executable, script]).finish(0).out.endswith("[0, 1]\n")


def test_a_preloaded_job_has_its_roles_and_listens_only_on_loopback(sandbox, job):
    source = """
        print(os.environ.get("RANK"), fleet.is_server())
        Model().start().train([0])
        print("up")
        await_gate("a")
        """
    running = job(source, 2, 2).expect("up", 2)
    sockets = [c for p in sandbox.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert [each.laddr.ip for each in sockets] == ["127.0.0.1"] * 2
    sandbox.open_gate("a")
    done = running.finish(0)
    assert (done.lines("s0")[0], done.lines(1), done.err) == ("None True", ["1 False", "up"], "")


def test_servers_end_even_if_no_trainer_ever_connects(job):
    done = job("model = Model()\nif fleet.is_server(): model.start()", 2, 2).finish(0)
    assert done.lines("s0") == done.lines("s1") == ["served"]


def test_a_wait_names_the_slow_trainer(sandbox, job):
    source = """
        model = Model().start()
        print("started")
        if rank == 1:
            await_gate("a")
        model.train([0])
        """
    running = job(source, 2, 2).expect("started", 2)
    entry = sandbox.status(running, lambda ranks: ranks[0]["waiting_for"] == [1])
    assert entry["ranks"][0]["collective"] == "the step"
    assert "server 0" in sandbox.oarlock("stacks", running.pid).out.replace("servers", "server")
    sandbox.open_gate("a")
    running.finish(0)


@pytest.mark.heavy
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
        preload=False,
    ).expect("training", 2)
    pid = int(running.lines("s1")[0].split()[1])
    next(p for p in running.agent().children() if p.pid == pid).kill()
    assert "server 1 was killed by SIGKILL" in running.finish(137).report
    assert "serverlog.1" in running.report
    assert sandbox.outcome()["failure"]["victims"] == [0, 1]


@pytest.mark.heavy
def test_a_server_that_never_serves_is_named(job):
    report = job("if fleet.is_worker(): Model().start()", 1, 1).finish(1).report
    assert "server 0 exited with code 0 while others still needed it" in report


def test_different_models_are_refused_with_the_difference(job):
    report = job("Model(hidden=8 + fleet.is_server()).start()", 1, 1).finish(1).report
    assert re.search(
        r"it has \S+ float32\[16, 9\], AdamW.*, where the trainer has .*\[16, 8\]", report
    )


@pytest.mark.heavy
def test_bad_requests_are_refused_and_the_server_carries_on(job):
    source = """
        import oarlock, zmq
        from oarlock.fleet import messages
        from oarlock.fleet.api import current
        from oarlock.fleet.client import Message
        from oarlock.rendezvous import protocol
        model = Model("async").start()
        before = model.predict()
        client = current().worker().client
        ids = np.arange(3)
        rows = np.ones((3, 4), "float32")
        for operation, frames in [
            (["Explode"], []),
            (["Pull"], []),
            (messages.Pull(["ids"]), [ids]),
            (messages.Pull("ids"), [b"odd"]),
            (messages.Pull("ids"), [ids[::-1].copy()]),
            (messages.Pull("ids"), [np.arange(2**24 + 1)]),
            (messages.Pull("x" * (5 << 20)), [ids]),
            (messages.Pull("x" * protocol.MAX_MESSAGE), [ids]),
            (messages.Push(1, {"ids": 0.1}), [ids, rows[:2]]),
            (messages.Push(1, {"ids": float("nan")}), [ids, rows]),
            (messages.Push(1, {"ids": 0.1, "linear_1.b_0": 0.1}), [ids, rows, rows]),
            (messages.Push(1, {"frozen": 0.1}), [np.ones(16, "float32")]),
            (messages.Push(1, 7), []),
            (messages.SetFirstValues([-1, 0]), []),
            (messages.Hello(5, 0, None), []),
            (messages.Save(3), []),
        ]:
            try:
                client.ask("it", {0: Message(operation, frames)})
                print("accepted", operation)
            except oarlock.Error as error:
                assert str(error).startswith("server 0 refused it: ")

        # This connection has not said which trainer it is.
        unknown = zmq.Context().socket(zmq.DEALER)
        unknown.connect(os.environ["OARLOCK_RENDEZVOUS"].replace("rendezvous", "server-0"))
        leave = protocol.encode(messages.Request(1, messages.Leave()))
        for frames in [b""], [b"\\xc1"], [b"\\x93\\x01\\x01\\xa3bye", b""], [leave]:
            unknown.send_multipart(frames)
            reply = protocol.decode(unknown.recv(), messages.Reply)
            assert isinstance(reply.answer, messages.Refused)

        fleet.barrier_worker()
        assert (model.predict() == before).all()
        model.train([0])
        """
    assert job(source, 1, 1).finish(0).lines(0) == []


@pytest.mark.heavy
def test_a_trainer_that_the_server_has_given_up_keeps_its_exit_code(sandbox, job):
    source = """
        import atexit, signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if fleet.is_server():
            atexit.register(open_gate, "a")
        Model().start().train([0])
        atexit.register(await_gate, "a")  # This runs before the hook that leaves the servers.
        sys.exit(3)
        """
    failed = job(source, 1, 1, "--grace=60").finish(3)
    assert "rank 0 called exit(3)" in failed.report
    assert "Traceback" not in failed.err
