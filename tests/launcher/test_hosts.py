"""Jobs of several agents, each of which the test starts by hand.

The agents share this machine here; test_cluster.py gives them separate hosts. The hub's rules are
checked in-process, in tests/rendezvous/test_hub_rules.py.
"""

import os
import re
import signal
import socket
import textwrap

import pytest
from harness import ENDLESS_GRACE, NEVER, OARLOCK, ROOT, set_constant

heavy = pytest.mark.heavy

SUM = """
    import numpy as np, oarlock
    group = oarlock.init()
    print("sum", group.all_reduce(np.array(rank + 1)), "of", group.size, "on", group.backend)
"""
SUM_AND_WAIT = SUM + '    await_gate("a")\n'

# With this setup, a waiting agent says five times a second what it is waiting for.
_CLIENT = "oarlock.launcher.cluster.hub_client"
TALKATIVE = set_constant(f"{_CLIENT}._FIRST_NOTICE", 0.2)
TALKATIVE += set_constant(f"{_CLIENT}._LATER_NOTICES", 0.2)

# With this setup, an agent opens gate "d" once it has told the hub that its ranks have ended.
REPORTS_ITS_END = """
    from oarlock.launcher.cluster.remote_peers import RemotePeers
    send_results = RemotePeers.send_results
    def send_results_and_open_gate(*args):
        send_results(*args)
        with open("gate-d", "w") as gate:
            gate.write(".")
    RemotePeers.send_results = send_results_and_open_gate
"""


class Cluster:
    """A Cluster starts the agents of one job. The job has two hosts unless flags say otherwise."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.port = sandbox.port()
        self.master = f"127.0.0.1:{self.port}"

    def node(self, node_rank, *flags, n=1, script="job.py", **options):
        """Start an agent with `n` ranks. If `node_rank` is None, the hub chooses it."""
        common = ["--nnodes", 2, "--master", self.master, "-n", n]
        if node_rank is not None:
            common += ["--node-rank", node_rank]
        return self.sandbox.launch(*common, *flags, script, **options)

    def both(self, *flags, **options):
        """Start nodes 0 and 1 with the same flags, and return both jobs."""
        return [self.node(node_rank, *flags, **options) for node_rank in (0, 1)]

    def hub(self):
        """Start a hub that belongs to no agent, and wait until it listens."""
        command = [*OARLOCK, "rendezvous", "--listen", self.master]
        return self.sandbox.popen(command).expect("listening")


@pytest.fixture
def cluster(sandbox):
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"
    return Cluster(sandbox)


def states(ranks):
    return [rank["state"] for rank in ranks]


def wait_until_node_1_has_finished(sandbox, first):
    """Wait until the hub knows that node 1, which has `REPORTS_ITS_END`, has finished."""
    sandbox.await_gate("d")
    # Node 1's status passes through the hub behind the messages that it has already sent.
    sandbox.status(first, lambda ranks: states(ranks) == ["running", "exited"])


@pytest.fixture
def proxy(sandbox):
    """Name a proxy in the usual variables, and check afterwards that nobody has used it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        sandbox.environ |= dict.fromkeys(["http_proxy", "HTTPS_PROXY", "all_proxy"], address)
        yield address
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@heavy
def test_uneven_hosts_meet_in_any_order_and_without_a_proxy(sandbox, cluster, proxy):
    names = "MASTER_ADDR", "OARLOCK_TOKEN", "http_proxy"
    sandbox.script(SUM + f"    print(*map(os.environ.get, {names}))")
    flags = "--nnodes=3", "--host=127.0.0.3", "--log-dir=logs"
    node_1 = cluster.node(1, *flags, n=2, setup=TALKATIVE)
    node_1.expect(f"waiting for the master at {cluster.master}")
    node_0 = cluster.node(0, "--nnodes=3", "--host=127.0.0.2", setup=TALKATIVE)
    node_0.expect("waiting for node 2 (2 of 3 hosts")
    node_2 = cluster.node(None, "--nnodes=3", n=3)
    for job, ranks in (node_0, [0]), (node_1, [1, 2]), (node_2, [3, 4, 5]):
        for rank in ranks:
            assert job.finish(0).lines(rank) == [
                "sum 21 of 6 on shm+tcp",
                f"127.0.0.2 None {proxy}",
            ]
    assert node_2.out.startswith(f"{os.uname().nodename} [")
    assert {path.name for path in sandbox.folder.glob("logs/w*")} == {"workerlog.1", "workerlog.2"}
    assert sandbox.outcome()["returncodes"] == [0] * 6


@pytest.mark.parametrize(
    "line",
    [
        "--nnodes 2 --node_rank {node} --master_addr localhost --master_port {port}",
        "--nnodes 2 --rdzv_backend c10d --rdzv_endpoint [::1]:{port} --rdzv_id j --rdzv_conf timeout=36000",
        "--ips 127.0.0.1,127.0.0.2 --host 127.0.0.{address} --master_port {port}",
        "PADDLE_NNODES=2 PADDLE_MASTER=127.0.0.1:{port} PADDLE_JOB_ID=j",
        "KUBERNETES_SERVICE_HOST=x WORLD_SIZE=2 RANK={node} MASTER_ADDR=localhost MASTER_PORT={port}",
    ],
    ids=["torchrun", "torchrun-c10d", "paddle-ips", "paddle-variables", "kubeflow"],
)
@pytest.mark.heavy_after(1)
def test_other_launchers_ways_to_join(sandbox, cluster, line):
    script = sandbox.script(SUM)
    jobs = []
    for node_rank in 1, 0:
        words = line.format(node=node_rank, address=node_rank + 1, port=cluster.port).split()
        if line.startswith("--"):
            jobs.append(sandbox.launch(*words, script))
        else:
            jobs.append(sandbox.launch(script, env=dict(word.split("=") for word in words)))
    for job in jobs:
        assert "sum 3 of 2 on tcp" in job.finish(0).out


def test_agents_without_the_token_or_for_another_job_are_refused(sandbox, cluster):
    sandbox.script("")
    first = cluster.node(0, setup=TALKATIVE).expect("waiting for node 1")
    wrong_token = cluster.node(1, env={"OARLOCK_TOKEN": "a guess"})
    assert "set the same OARLOCK_TOKEN" in wrong_token.finish(2).err
    assert "--nnodes is 3 here, and 2 in the job" in cluster.node(1, "--nnodes=3").finish(2).err
    with socket.create_connection(("127.0.0.1", cluster.port)) as noise:
        noise.sendall(bytes(range(256)) * 10)
    cluster.node(1).finish(0)
    assert "refused a connection that lacks the job's token" in first.finish(0).err


@heavy
def test_each_other_refusal_gives_its_reason_and_the_job_carries_on(sandbox, cluster):
    sandbox.script(SUM)
    sandbox.script("", "other.py")
    first = cluster.node(0, setup=TALKATIVE).expect("waiting for node 1")
    own_token_file = {"OARLOCK_TOKEN": None, "HOME": str(sandbox.folder), "XDG_CONFIG_HOME": None}
    newer = "from oarlock.rendezvous import protocol; protocol.VERSION += 1"
    refused = {
        "the token differs": cluster.node(1, env=own_token_file),
        "--job-id is other here, and not given": cluster.node(1, "--job-id=other"),
        "is other.py here, and job.py": cluster.node(1, script="other.py"),
        "is node 0 already": cluster.node(0),
        "has only lo (127.0.0.1)": cluster.node(1, "--interface=ib7"),
        "speaks version 3 of oarlock's protocol and the other 4": cluster.node(None, setup=newer),
    }
    for reason, job in refused.items():
        assert reason in job.finish(2).err
    cluster.node(1).finish(0)
    first.finish(0)


@heavy
def test_a_waiting_agent_says_so_and_can_be_interrupted(sandbox, cluster):
    sandbox.script("")
    cluster.node(0).expect("waiting for node 1").signal(signal.SIGINT).finish(130)


def test_a_waiting_agent_times_out(sandbox, cluster):
    sandbox.script("")
    job = cluster.node(1, "--join-timeout=0.1").finish(124)
    assert f"(--join-timeout) for the master at {cluster.master}" in job.err


@heavy
def test_agents_that_wait_share_the_masters_cause(sandbox, cluster):
    # The master's clock jumps past its --join-timeout once the test has created a file. Waits that
    # begin after the jump, such as that for the other agent to hear of it, take their usual time.
    jumping_clock = f"""
        import os
        from oarlock.launcher.base.clock import Clock
        since, jumped_at = Clock.since, []
        def since_with_jump(clock, start):
            if not jumped_at and os.path.exists("jump"):
                jumped_at.append(clock.now())
            if jumped_at and start < jumped_at[0]:
                return since(clock, start) + {NEVER}
            return since(clock, start)
        Clock.since = since_with_jump
    """
    sandbox.script("")
    master = cluster.node(0, "--nnodes=3", setup=TALKATIVE + textwrap.dedent(jumping_clock))
    other = cluster.node(1, "--nnodes=3")
    master.expect("waiting for node 2 (2 of 3 hosts")
    (sandbox.folder / "jump").touch()
    for job in master, other:
        assert "waited 10 min (--join-timeout)" in job.finish(124).err


@pytest.mark.parametrize("culprit", [3, pytest.param(0, marks=pytest.mark.slow)])
def test_every_agent_reports_the_root_cause(sandbox, cluster, culprit):
    # The culprit exits after its first victim has. No rank is stopped before it fails by itself.
    source = f"""
    import atexit
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if rank == {culprit}:
        atexit.register(await_gate, "b")
        await_gate("a")
        sys.exit(7)
    atexit.register(open_gate, "b")
    print("ready")
    group.barrier()
    """
    sandbox.script(SUM + source)
    jobs = cluster.both(ENDLESS_GRACE, n=2)
    for node_rank, job in enumerate(jobs):
        victims = {2 * node_rank, 2 * node_rank + 1} - {culprit}
        job.expect("ready", len(victims))
    sandbox.open_gate("a")
    for job in jobs:
        assert f"rank {culprit} called exit(7)" in job.finish(7).report
        assert re.search(r"victims +ranks (0-2|1-3), waiting in barrier", job.report)


@heavy
def test_a_late_failure_reaches_a_host_that_has_finished(sandbox, cluster):
    sandbox.script("if rank == 1: await_gate('a'); sys.exit(3)")
    jobs = cluster.both()
    sandbox.status(jobs[0], lambda ranks: states(ranks) == ["exited", "running"])
    sandbox.open_gate("a")
    for job in jobs:
        assert "rank 1 called exit(3)" in job.finish(3).report


# Rank 1 fails in attempt 0, and rank 0 in attempt 1. Each attempt checks that its store is new.
FAILS_ON_EACH_HOST = """
    import oarlock
    store = oarlock.Store()
    attempt = int(os.environ["OARLOCK_ATTEMPT"])
    assert store.add(f"fresh {rank}") == 1
    store.barrier()
    assert (attempt, rank) not in [(0, 1), (1, 0)]
    store.barrier()
    print("done in", attempt)
"""


def test_hosts_restart_together(sandbox, cluster):
    sandbox.script(FAILS_ON_EACH_HOST)
    for job in cluster.both("--max-restarts=2", "--preload=zmq"):
        assert "restart 1 of 2" in job.finish(0).err
        assert "done in 2" in job.out


@heavy
def test_hosts_share_one_restart_budget(sandbox, cluster):
    sandbox.script(FAILS_ON_EACH_HOST)
    for job in cluster.both("--max-restarts=1", "--preload=zmq"):
        assert "restart 1 of 1" in job.finish(1).err
        assert "rank 0 raised" in job.report


@heavy
def test_ps_and_stacks_see_the_whole_job_from_any_host(sandbox, cluster):
    sandbox.script(SUM + "    if rank == 2: open_gate('b'); await_gate('a')\n    group.barrier()")
    jobs = cluster.node(0, n=2), cluster.node(1)

    def others_wait_for_rank_2(ranks):
        waiting_for = [rank["waiting_for"] for rank in ranks]
        in_barrier = ["barrier" in str(rank["collective"]) for rank in ranks]
        return waiting_for == [[2], [2], []] and in_barrier == [True, True, False]

    sandbox.await_gate("b")
    entry = sandbox.status(jobs[0], others_wait_for_rank_2)
    assert all(rank["memory_bytes"] > 1 << 20 for rank in entry["ranks"])
    for job in jobs:
        text = sandbox.oarlock("stacks", job.pid).out
        assert re.match(r"rank 2:.*await_gate.*ranks 0, 1:.*barrier", text, re.DOTALL)
    sandbox.open_gate("a")
    for job in jobs:
        job.finish(0)


def test_a_stall_ends_the_job_on_every_host(sandbox, cluster):
    script = sandbox.shell("exec sleep 600")
    for job in cluster.both("--stall-timeout=0.2", script=script):
        assert "no rank wrote anything for 0.20 s" in job.finish(124).report


@heavy
def test_a_signal_to_one_agent_lets_all_ranks_save(sandbox, cluster):
    source = """
        import numpy as np, oarlock, time
        group = oarlock.init()
        was_signalled = np.zeros(1)
        signal.signal(signal.SIGTERM, lambda *_: was_signalled.fill(1))
        print("ready")
        while group.all_reduce(was_signalled.copy(), "min") == 0:
            time.sleep(0.01)
        print("saved")
    """
    sandbox.script(source)
    first, second = cluster.both(ENDLESS_GRACE, "--max-restarts=3")
    first.expect("ready")
    second.expect("ready").signal(signal.SIGTERM)
    for job in first, second:
        assert job.finish(143).out.count("saved") == 1


@pytest.mark.parametrize(
    ("process", "victim"),
    [("agent", 0), ("keeper", 1), ("agent", 1), ("keeper", 0)],
)
@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(2)
def test_a_dead_host_ends_the_job(sandbox, cluster, process, victim):
    sandbox.script(SUM_AND_WAIT)
    jobs = [job.expect("sum") for job in cluster.both()]
    if process == "agent":
        jobs[victim].agent().kill()
    else:
        jobs[victim].process.kill()
    survivor = jobs[1 - victim]
    assert re.search("has died|has lost its launcher", survivor.finish(1).report)
    jobs[victim].finish()


@heavy
def test_a_frozen_host_is_noticed_by_its_silence(sandbox, cluster):
    sandbox.script(SUM_AND_WAIT)
    first, second = [job.expect("sum") for job in cluster.both()]
    second.agent().suspend()
    assert "has died, or cannot be reached" in first.finish(1).report
    second.agent().resume()
    assert "this host is cut off" in second.finish(1).report


@heavy
def test_an_elastic_job_outlives_any_host_and_takes_in_newcomers(sandbox, cluster):
    sandbox.script(SUM_AND_WAIT)
    hub = cluster.hub()
    first, second, third = [cluster.node(node_rank, "--nnodes=1:3") for node_rank in range(3)]
    third.expect("of 3")
    spare = cluster.node(None, "--nnodes=1:3", setup=TALKATIVE).expect("waiting for a place")

    # The spare replaces a host that dies.
    first.agent().kill()
    spare.expect("[2] sum 6 of 3")
    # The job shrinks when a host leaves, and grows when another comes.
    second.expect("[0] sum 6 of 3").signal(signal.SIGTERM).finish(143)
    third.expect("[0] sum 3 of 2")
    newcomer = cluster.node(None, "--nnodes=1:3", n=2).expect("[3] sum 10 of 4")
    sandbox.open_gate("a")
    assert [job.finish().code for job in (first, third, spare, newcomer)] == [137, 0, 0, 0]
    for notice in "going on with the other hosts", "is leaving", "1 host is joining":
        assert notice in third.err

    # The hub then serves another job.
    for job in cluster.both():
        job.finish(0)
    hub.signal(signal.SIGTERM).finish(143)


@pytest.mark.parametrize("form", ["counts", "lists", "pods"])
@pytest.mark.slow_after(2)
@heavy
def test_servers_and_trainers_on_different_hosts(sandbox, cluster, form):
    source = """
        from fleet_model import *
        fleet.init()
        Model().start().train(range(3))
        print(fleet.worker_num(), fleet.server_num())
    """
    script = sandbox.script(source)
    sandbox.environ["PYTHONPATH"] = str(ROOT / "tests" / "ranks")
    meet = "--nnodes=2", f"--master={cluster.master}"
    if form == "counts":
        servers = sandbox.launch(*meet, "--server_num=1", "--trainer_num=0", script)
        trainers = sandbox.launch(*meet, "--server_num=0", "--trainer_num=2", script)
    elif form == "pods":
        servers = sandbox.launch(*meet, script, env={"PADDLE_SERVER_NUM": "1"})
        trainers = sandbox.launch(*meet, script, env={"PADDLE_TRAINER_NUM": "2"})
    else:
        lists = ["--servers=127.0.0.2", "--trainers=127.0.0.1,127.0.0.1"]
        lists.append(f"--master-port={cluster.port}")
        servers = sandbox.launch(*lists, "--host=127.0.0.2", script)
        trainers = sandbox.launch(*lists, "--host=127.0.0.1", script)
    assert servers.finish(0).lines("s0") == ["served"]
    assert trainers.finish(0).lines(1) == ["2 1"]


@heavy
def test_the_next_job_is_not_taken_for_the_one_that_is_ending(sandbox, cluster):
    sandbox.script("print('ran')\nif rank == 0: await_gate('a')")
    hub = cluster.hub()
    first = cluster.node(0)
    slow = cluster.node(1, setup=REPORTS_ITS_END)
    wait_until_node_1_has_finished(sandbox, first)
    slow.agent().suspend()
    sandbox.open_gate("a")
    first.finish(0)
    for job in cluster.both():
        assert "ran" in job.finish(0).out
    slow.agent().resume()
    slow.finish()
    hub.signal(signal.SIGTERM).finish()


@heavy
def test_a_port_that_another_program_has_is_refused(sandbox, cluster):
    sandbox.script("")
    with socket.create_server(("127.0.0.1", cluster.port)):
        assert "Address already in use" in cluster.node(0).finish(2).err


@heavy
def test_a_host_that_has_finished_may_go(sandbox, cluster):
    sandbox.script("if rank == 0: await_gate('a')")
    first = cluster.node(0)
    second = cluster.node(1, setup=REPORTS_ITS_END)
    wait_until_node_1_has_finished(sandbox, first)
    second.agent().kill()
    second.finish()
    sandbox.status(first, lambda ranks: len(ranks) == 1)
    sandbox.open_gate("a")
    first.finish(0)


@heavy
def test_an_elastic_job_survives_a_shutdown_and_a_bad_newcomer(sandbox, cluster):
    sandbox.script(SUM_AND_WAIT)
    flags = "--nnodes=1:2", "--job-id=j"
    first, second = [job.expect("of 2") for job in cluster.both(*flags)]
    # A host that shuts down signals every process. The agent is held still meanwhile, so that it
    # sees its rank die before it sees its own signal.
    agent = second.agent()
    agent.suspend()
    for process in *agent.children(), agent:
        process.terminate()
    agent.resume()
    second.finish(143)
    first.expect("of 1")

    (sandbox.folder / "bad").write_text("#!/absent\n")
    (sandbox.folder / "bad").chmod(0o755)
    assert "cannot run" in cluster.node(1, *flags, script="./bad").finish(126).err
    first.expect("has left (cannot run").expect("of 1", 2)
    sandbox.open_gate("a")
    first.finish(0)


@heavy
def test_the_stop_command_ends_an_elastic_job_from_any_of_its_hosts(sandbox, cluster):
    sandbox.script(SUM_AND_WAIT)
    first, second = [job.expect("of 2") for job in cluster.both("--nnodes=1:2", "--job-id=j")]
    sandbox.oarlock("stop", second.pid)
    second.finish(143)
    assert "of 1" not in first.finish(143).out


@heavy
def test_the_final_decision_leaves_a_busy_host_before_its_agent_exits(sandbox, cluster):
    """Both agents share one core, and ZeroMQ's thread in each runs only when its agent waits."""
    source = """
        tasks = f"/proc/{os.getppid()}/task"
        for thread in os.listdir(tasks):
            if "ZMQ" in open(f"{tasks}/{thread}/comm").read():
                os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))
    """
    sandbox.script(source)
    hub = cluster.hub()
    core = min(os.sched_getaffinity(0))
    for job in cluster.both(preexec_fn=lambda: os.sched_setaffinity(0, [core])):
        job.finish(0)
    hub.signal(signal.SIGTERM).finish()


@pytest.mark.heavy
def test_real_ranks_at_the_pace_of_a_thousand_hosts(sandbox, cluster):
    """The hub and the agents collect messages for as long as they do in a very large job."""
    sandbox.script("""
        import numpy as np, oarlock
        from oarlock.kernels.peers.directory import PeerDirectory
        group = oarlock.init("tcp")
        look_up = PeerDirectory._look_up
        def print_and_look_up(self, table, ranks, expected):
            print("looks up", sorted(ranks))
            return look_up(self, table, ranks, expected)
        PeerDirectory._look_up = print_and_look_up
        print("sum", group.all_reduce(np.array(rank + 1)))
        oarlock.Store().barrier()
        if rank != 3:
            try:
                group.all_reduce(np.array(0))
            except oarlock.PeerLost as error:
                print(str(error).partition(": ")[2])
    """)
    slow = set_constant("oarlock.rendezvous.hub.round._PAUSE_PER_HOST", 0.25)
    first, second = [job.finish(0) for job in cluster.both(n=2, setup=slow)]
    for lines, dialled in (first.lines(0), [1, 2, 3]), (second.lines(2), [3]):
        assert lines[:2] == [f"looks up {dialled}", "sum 10"]
        assert "3" in lines[2]  # A rank that comes late also names those that have left since.
