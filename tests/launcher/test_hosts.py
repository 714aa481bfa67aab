"""Jobs of several agents. They share this host here; test_cluster.py has separate ones."""

import os
import re
import signal
import socket
import sys

import psutil
import pytest
from harness import OARLOCK, ROOT

SUM = """
    import numpy as np, oarlock
    group = oarlock.init()
    print("sum", group.all_reduce(np.array(rank + 1)), "of", group.size, "on", group.backend)
"""
HOLD = SUM + '    await_gate("a")\n'


@pytest.fixture
def node(sandbox):
    """Starts an agent of a job of two, unless the flags say otherwise."""
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"

    def start(number, *flags, n=1, script="job.py", **options):
        place = [] if number is None else ["--node-rank", number]
        usual = "--nnodes", 2, "--master", start.master, "-n", n
        return sandbox.launch(*usual, *place, *flags, script, **options)

    start.port = sandbox.port()
    start.master = f"127.0.0.1:{start.port}"
    return start


def test_uneven_hosts_meet_in_any_order(sandbox, node):
    sandbox.script(SUM + '    print(os.environ["MASTER_ADDR"], os.environ.get("OARLOCK_TOKEN"))')
    late = node(1, "--host=127.0.0.3", "--nnodes=3", "--log-dir=logs", n=2)
    late.expect(f"waiting for the master at {node.master}")
    first = node(0, "--nnodes=3", "--host=127.0.0.2").expect("waiting for node 2 (2 of 3 hosts")
    last = node(None, "--nnodes=3", n=3)
    for job, ranks in (first, [0]), (late, [1, 2]), (last, [3, 4, 5]):
        for rank in ranks:
            assert job.finish(0).lines(rank) == ["sum 21 of 6 on shm+tcp", "127.0.0.2 None"]
    assert last.out.startswith(f"{os.uname().nodename} [")
    assert {path.name for path in sandbox.folder.glob("logs/w*")} == {"workerlog.1", "workerlog.2"}
    assert sandbox.outcome()["returncodes"] == [0] * 6


@pytest.mark.parametrize(
    "line",
    [
        "--nnodes 2 --node_rank {node} --master_addr localhost --master_port {port}",
        "--nnodes 2 --rdzv_backend c10d --rdzv_endpoint [::1]:{port} --rdzv_id j --rdzv_conf timeout=60",
        "--ips 127.0.0.1,127.0.0.2 --host 127.0.0.{address} --master_port {port}",
        "PADDLE_NNODES=2 PADDLE_MASTER=127.0.0.1:{port} PADDLE_JOB_ID=j",
        "KUBERNETES_SERVICE_HOST=x WORLD_SIZE=2 RANK={node} MASTER_ADDR=localhost MASTER_PORT={port}",
    ],
)
def test_other_launchers_ways_to_join(sandbox, node, line):
    script, jobs = sandbox.script(SUM), []
    for number in 1, 0:
        words = line.format(node=number, address=number + 1, port=node.port).split()
        env = dict(word.split("=") for word in words) if line[0] != "-" else {}
        jobs.append(sandbox.launch(*([] if env else words), script, env=env))
    assert all("sum 3 of 2 on tcp" in job.finish(0).out for job in jobs)


def test_proxies_are_neither_used_nor_removed(sandbox, node):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        sandbox.environ |= dict.fromkeys(["http_proxy", "HTTPS_PROXY", "all_proxy"], address)
        sandbox.script(SUM + '    print(os.environ["http_proxy"])')
        assert all(address in job.finish(0).out for job in [node(0), node(1)])
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_strangers_are_refused_and_the_job_carries_on(sandbox, node):
    sandbox.script(SUM), sandbox.script("", "other.py")
    first = node(0).expect("waiting for node 1")
    future = sandbox.script(
        "from oarlock.rendezvous import protocol; protocol.VERSION += 1\n"
        "from oarlock.__main__ import main; main()",
        "future.py",
    )
    home = {"OARLOCK_TOKEN": None, "HOME": str(sandbox.folder), "XDG_CONFIG_HOME": None}
    refused = {
        "set the same OARLOCK_TOKEN": node(1, env={"OARLOCK_TOKEN": "a guess"}),
        "the token differs": node(1, env=home),
        "--nnodes is 3 here, and 2 in the job": node(1, "--nnodes=3"),
        "--job-id is other here, and not given": node(1, "--job-id=other"),
        "is other.py here, and job.py": node(1, script="other.py"),
        "is node 0 already": node(0),
        "has only lo (127.0.0.1)": node(1, "--interface=ib7"),
        "speaks version 2 of oarlock's protocol and the other 3": sandbox.popen(
            [sys.executable, future, "launch", "--nnodes=2", "--master", node.master, "job.py"]
        ),
    }
    for reason, job in refused.items():
        assert reason in job.finish(2).err
    with socket.create_connection(("127.0.0.1", node.port)) as noise:
        noise.sendall(bytes(range(256)) * 10)
    node(1).finish(0)
    assert "refused a connection that lacks the job's token" in first.finish(0).err


def test_a_waiting_agent_can_be_interrupted_or_time_out(sandbox, node):
    sandbox.script("")
    node(0).expect("waiting for node 1").signal(signal.SIGINT).finish(130)
    assert "(--join-timeout) for node 1" in node(0, "--join-timeout=0.3").finish(124).err


@pytest.mark.parametrize("culprit", [0, 3])
def test_every_agent_reports_the_root_cause(sandbox, node, culprit):
    sandbox.script(
        SUM
        + f"""
    if rank == {culprit}:
        __import__("atexit").register(await_gate, "b")  # its victims exit first
        await_gate("a")
        sys.exit(7)
    group.barrier()
    """
    )
    jobs = [node(number, n=2) for number in (0, 1)]
    sandbox.status(jobs[0], until=lambda ranks: sum(bool(r["waiting_for"]) for r in ranks) == 3)
    sandbox.open_gate("a")
    for job in jobs:
        assert f"rank {culprit} called exit(7)" in job.finish(7).report
        assert re.search(r"victims +ranks (0-2|1-3), waiting in barrier", job.report)


def test_a_late_failure_reaches_a_host_that_has_finished(sandbox, node):
    sandbox.script("if rank: await_gate('a'); sys.exit(3)")
    jobs = node(0), node(1)
    sandbox.status(jobs[0], lambda ranks: [r["state"] for r in ranks] == ["exited", "running"])
    sandbox.open_gate("a")
    assert all("rank 1 called exit(3)" in job.finish(3).report for job in jobs)


@pytest.mark.parametrize(("budget", "code"), [(2, 0), (1, 1)])
def test_hosts_share_one_restart_budget(sandbox, node, budget, code):
    sandbox.script(
        """
        import oarlock
        store, attempt = oarlock.Store(), int(os.environ["OARLOCK_ATTEMPT"])
        assert store.add(f"fresh {rank}") == 1
        store.barrier()
        assert (attempt, rank) not in [(0, 1), (1, 0)]
        store.barrier()
        print("done in", attempt)
        """
    )
    for job in [node(n, "--max-restarts", budget, "--preload=zmq") for n in (0, 1)]:
        assert f"restart 1 of {budget}" in job.finish(code).err
        assert "rank 0 raised" in job.report if code else "done in 2" in job.out


def test_ps_and_stacks_see_the_whole_job_from_any_host(sandbox, node):
    sandbox.script(SUM + "    await_gate('a') if rank == 2 else None\n    group.barrier()")
    jobs = node(0, n=2), node(1)
    entry = sandbox.status(jobs[0], lambda rs: [r["waiting_for"] for r in rs] == [[2], [2], []])
    assert all(rank["memory_bytes"] > 1 << 20 for rank in entry["ranks"])
    for job in jobs:
        text = sandbox.oarlock("stacks", job.pid).out
        assert re.match(r"rank 2:.*await_gate.*ranks 0, 1:.*barrier", text, re.DOTALL)
    sandbox.open_gate("a")
    assert [job.finish().code for job in jobs] == [0, 0]


def test_a_stall_is_the_whole_jobs(sandbox, node):
    sandbox.script(
        "for _ in range(12 * rank): print('busy'); select.select([], [], [], 0.25)\nforever()"
    )
    quiet, busy = (node(number, "--stall-timeout=2") for number in (0, 1))
    assert busy.finish(124).out.count("busy") == 12
    assert "ranks 0, 1:" in quiet.finish(124).report


def test_a_signal_to_one_agent_lets_all_ranks_save(sandbox, node):
    sandbox.script(
        """
        import numpy as np, oarlock
        group, asked = oarlock.init(), np.zeros(1)
        signal.signal(signal.SIGTERM, lambda *_: asked.fill(1))
        print("ready")
        while group.all_reduce(asked.copy(), "min") == 0: pass
        print("saved")
        """
    )
    jobs = [node(number, "--max-restarts=3") for number in (0, 1)]
    jobs[0].expect("ready"), jobs[1].expect("ready").signal(signal.SIGTERM)
    assert all(job.finish(143).out.count("saved") == 1 for job in jobs)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("how", ["launcher", "agent"])
def test_a_dead_host_ends_the_job(sandbox, node, victim, how):
    sandbox.script(HOLD)
    jobs = [job.expect("sum") for job in [node(0), node(1)]]
    (jobs[victim].agent() if how == "agent" else jobs[victim].process).kill()
    assert re.search("has died|has lost its launcher", jobs[1 - victim].finish(1).report)
    jobs[victim].finish()


@pytest.mark.heavy
def test_a_frozen_host_is_noticed_by_its_silence(sandbox, node):
    sandbox.script(HOLD)
    first, second = (job.expect("sum") for job in [node(0), node(1)])
    second.agent().suspend()
    assert "has died, or cannot be reached" in first.finish(1).report
    second.agent().resume()
    assert "this host is cut off" in second.finish(1).report


@pytest.mark.heavy
def test_an_elastic_job_outlives_any_host_and_takes_in_newcomers(sandbox, node):
    sandbox.script(HOLD)
    hub = sandbox.popen([*OARLOCK, "rendezvous", "--listen", node.master]).expect("listening")
    first, second, third = (node(number, "--nnodes=1:3") for number in range(3))
    third.expect("of 3")
    spare = node(None, "--nnodes=1:3").expect("waiting for a place")
    first.agent().kill()
    spare.expect("[2] sum 6 of 3")
    second.expect("[0] sum 6 of 3").signal(signal.SIGTERM).finish(143)
    third.expect("[0] sum 3 of 2")
    newcomer = node(None, "--nnodes=1:3", n=2).expect("[3] sum 10 of 4")
    sandbox.open_gate("a")
    assert [job.finish().code for job in (first, third, spare, newcomer)] == [137, 0, 0, 0]
    for news in "going on with the other hosts", "is leaving", "1 host is joining":
        assert news in third.err
    assert [job.finish().code for job in [node(0), node(1)]] == [0, 0]  # it serves the next job
    hub.signal(signal.SIGTERM).finish(143)


@pytest.mark.parametrize("form", ["counts", "lists", "pods"])
def test_servers_and_trainers_on_different_hosts(sandbox, node, form):
    sandbox.environ["PYTHONPATH"] = str(ROOT / "tests" / "ranks")
    script = sandbox.script(
        "from fleet_model import *\nfleet.init()\nModel().start().train(range(3))\n"
        "print(fleet.worker_num(), fleet.server_num())"
    )
    meet, roles = ["--nnodes=2", "--master", node.master], ["SERVER", "TRAINER"]
    if form == "counts":
        jobs = [
            sandbox.launch(*meet, f"--server_num={1 - n}", f"--trainer_num={2 * n}", script)
            for n in (0, 1)
        ]
    elif form == "pods":
        jobs = [
            sandbox.launch(*meet, script, env={f"PADDLE_{roles[n]}_NUM": str(n + 1)})
            for n in (0, 1)
        ]
    else:
        lists = (
            "--servers=127.0.0.2",
            "--trainers=127.0.0.1,127.0.0.1",
            f"--master-port={node.port}",
        )
        jobs = [sandbox.launch(*lists, f"--host=127.0.0.{n}", script) for n in (2, 1)]
    assert jobs[0].finish(0).lines("s0") == ["served"]
    assert jobs[1].finish(0).lines(1) == ["2 1"]


@pytest.mark.heavy
def test_the_next_job_is_not_taken_for_the_one_that_is_ending(sandbox, node):
    sandbox.script("print('ran')\nrank or await_gate('a')")
    hub = sandbox.popen([*OARLOCK, "rendezvous", "--listen", node.master]).expect("listening")
    first, slow = node(0), node(1)
    sandbox.status(first, lambda ranks: [r["state"] for r in ranks] == ["running", "exited"])
    sandbox.status(first)  # by now it has said so
    slow.agent().suspend()
    sandbox.open_gate("a")
    first.finish(0)
    later = node(0), node(1)
    assert all("ran" in job.finish(0).out for job in later)
    slow.agent().resume()
    slow.finish(), hub.signal(signal.SIGTERM).finish()


def test_those_who_wait_share_the_masters_cause(sandbox, node):
    sandbox.script("")
    patient = node(1, "--nnodes=3").expect("waiting for the master")
    for job in node(0, "--nnodes=3", "--join-timeout=3"), patient:
        assert "(--join-timeout) for node 2" in job.finish(124).err


@pytest.mark.heavy
def test_a_port_that_another_program_has_is_refused(sandbox, node):
    sandbox.script("")
    with socket.create_server(("127.0.0.1", node.port)):
        assert "Address already in use" in node(0).finish(2).err


def test_a_host_that_has_finished_may_go(sandbox, node):
    sandbox.script("rank or await_gate('a')")
    first, second = node(0), node(1)
    sandbox.status(first, lambda ranks: [r["state"] for r in ranks] == ["running", "exited"])
    sandbox.status(first)  # by now it has said so
    second.agent().kill()
    second.finish()
    sandbox.status(first, lambda ranks: len(ranks) == 1)
    sandbox.open_gate("a")
    first.finish(0)


@pytest.mark.heavy
def test_an_elastic_job_survives_a_shutdown_and_a_bad_newcomer(sandbox, node):
    sandbox.script(HOLD)
    flags = "--nnodes=1:2", "--job-id=j"
    first, second = (job.expect("of 2") for job in [node(0, *flags), node(1, *flags)])
    second.agent().suspend()  # so that it sees its rank die before it sees its own signal
    for process in *second.agent().children(), second.agent():
        process.terminate()
    second.agent().resume()
    second.finish(143), first.expect("of 1")
    (sandbox.folder / "bad").write_text("#!/absent\n")
    (sandbox.folder / "bad").chmod(0o755)
    assert "cannot run" in node(1, *flags, script="./bad").finish(126).err
    first.expect("has left (cannot run").expect("of 1", 2)
    sandbox.open_gate("a")
    first.finish(0)


class TestFromOneTerminal:
    """The ssh here only hands its last word to a shell, in an empty environment."""

    @pytest.fixture
    def flags(self, sandbox):
        source = """
            if [ "${@: -2:1}" = absent ]; then echo "ssh: no route to absent" >&2; exit 255; fi
            cd /; exec env -i TMPDIR="$TMPDIR" CUDA_VISIBLE_DEVICES= LC_ALL=C sh -c "${@: -1}"
        """
        return "--master=127.0.0.1", f"--ssh=./{sandbox.shell(source, 'ssh')} -p 1"

    def test_everything_arrives_byte_for_byte(self, sandbox, flags):
        odd = ["a b", "", "$HOME", '{"k": "\'"}', "é\n*", os.fsdecode(b"\xff"), "--hosts"]
        folder = sandbox.folder / "it's a $folder"
        folder.mkdir()
        script = sandbox.folder / sandbox.script(
            "print([*map(os.fsencode, sys.argv[1:]), os.getcwdb(), os.environb[b'A'], os.environb[b'B']])"
        )
        ssh, value = flags[1].replace("./", f"{sandbox.folder}/"), "(x) `y`\udcfe"
        sandbox.folder, home = folder, sandbox.folder
        job = sandbox.launch(
            flags[0], ssh, "--hosts=a:2,b", f"--env=A={value}", script, *odd, env={"B": "\\"}
        )
        sandbox.folder = home
        expected = repr([*map(os.fsencode, [*odd, folder, value, "\\"])])
        tags = ["a [0]", "a [1]", "b [2]"]
        assert sorted(job.finish(0).out.splitlines()) == [f"{tag} {expected}" for tag in tags]
        assert not job.err

    def test_one_report_comes_last(self, sandbox, flags):
        source = SUM + "    assert rank != 3, 'broken'\n    group.barrier()"
        job = sandbox.run(source, *flags, "--hosts=a,b", "--log-dir=logs", code=1)
        assert job.err.count("── oarlock") == 1
        assert re.search(
            r"AssertionError: broken\n +process +pid \d+ on b\n.*workerlog.3", job.report
        )
        assert sandbox.outcome()["failure"]["victims"] == [0, 1, 2]

    def test_a_host_that_cannot_start_is_named(self, sandbox, flags):
        job = sandbox.run(SUM, *flags, "--hosts=a,absent", code=126)
        assert "cannot start on absent: ssh: no route to absent" in job.err
        job = sandbox.run(SUM, *flags, "--hosts=a", "--device=gpu", code=2)
        assert (
            "cannot run ./nothing"
            in sandbox.run(SUM, flags[0], "--hosts=a", "--ssh=./nothing", code=126).err
        )
        assert "cannot start on a: --device gpu: no GPU is visible" in job.err

    def test_agents_leave_before_their_engines_are_signalled(self, sandbox, flags):
        """srun answers SIGTERM by killing the keeper and the agent at once."""
        source = """
            if [ "${@: -2:1}" = late ]; then read -n1 <> gate-a; exit 255; fi
            trap "touch signalled" TERM; sh -c "${@: -1}"; touch left
        """
        starter = f"--ssh=./{sandbox.shell(source, 'engine')}"
        job = sandbox.start(SUM, flags[0], starter, "--hosts=a,late").expect(
            "waiting for late (1 of 2"
        )
        sandbox.open_gate("a")
        job.finish(126)
        assert (sandbox.folder / "left").exists()
        assert not (sandbox.folder / "signalled").exists()

    def test_signals_reach_every_rank(self, sandbox, flags):
        source = """
            signal.signal(signal.SIGUSR1, lambda *_: print("poked"))
            try:
                print("ready"); forever()
            finally:
                print("cleaning up"); forever()
        """
        job = sandbox.start(source, *flags, "--hosts=a,localhost", "--grace=60").expect("ready", 4)
        token = [p.cmdline() + list(p.environ()) for p in sandbox.processes()]
        assert not any(
            "TOKEN" in word or re.search("[0-9a-f]{64}", word) for p in token for word in p
        )
        job.signal(signal.SIGUSR1).expect("poked", 4).signal(signal.SIGINT).expect("cleaning up", 4)
        job.signal(signal.SIGINT).finish(130)

    def test_ctrl_backslash_shows_all_stacks(self, sandbox, flags):
        job = sandbox.start("print('ready'); forever()", *flags, "--hosts=a,b").expect("ready", 4)
        assert "SIGQUIT:\nranks 0-3:" in job.signal(signal.SIGQUIT).finish(131).err

    def test_a_lost_host_is_started_again(self, sandbox, flags):
        job = sandbox.start(HOLD, *flags, "--hosts=a,b", "--max-restarts=1", n=1).expect("sum", 2)
        psutil.Process(sandbox.status(job)["ranks"][1]["pid"]).parent().kill()
        job.expect("b has died").expect("sum", 4)
        sandbox.open_gate("a")
        job.finish(0)

    def test_spawn(self, sandbox, flags):
        source = """
            import oarlock
            class Result(bytes): pass
            def work(size):
                if not size and oarlock.init().rank == 2: raise KeyError("far away")
                return Result([oarlock.ParallelEnv().rank]) * size
            where = dict(hosts=["a", "b:2"], master="127.0.0.1", ssh="./ssh")
            results = oarlock.spawn(work, (3 << 20,), **where).results
            print(results == [bytes([n]) * (3 << 20) for n in range(3)])
            try:
                oarlock.spawn(work, (0,), **where)
            except oarlock.RankFailed as error:
                print(error.rank, repr(error.__cause__))
        """
        job = sandbox.popen([sys.executable, sandbox.script(source)]).finish(0)
        assert job.out == "True\n2 KeyError('far away')\n"


def test_the_verdict_leaves_a_busy_host_before_its_agent_exits(sandbox, node):
    """On one core, ZeroMQ's thread in each agent gets to run only when the agent waits."""
    sandbox.script("""
        for thread in os.listdir(f"/proc/{os.getppid()}/task"):
            if "ZMQ" in open(f"/proc/{os.getppid()}/task/{thread}/comm").read():
                os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))
    """)
    hub = sandbox.popen([*OARLOCK, "rendezvous", "--listen", node.master]).expect("listening")
    core = [min(os.sched_getaffinity(0))]
    for job in [node(n, preexec_fn=lambda: os.sched_setaffinity(0, core)) for n in (0, 1)]:
        job.finish(0)
    hub.signal(signal.SIGTERM).finish()
