"""Jobs on slow links, through short outages, and with hosts that are cut from each other."""

import sys

import networks
import pytest
from harness import NEVER, ROOT, set_constant
from namespaces import ADDRESSES

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

WITHOUT_KERNEL = ROOT / "tests" / "ranks" / "without_kernel.py"
START = "import numpy as np, oarlock, time\ngroup = oarlock.init()\n"
CUT = "the link between node2 and node3 is cut"


@pytest.fixture
def network(sandbox):
    with networks.opened(sandbox) as network:
        yield network


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        pytest.param("group.gather(x[::2], 0)", ["-n2"], id="shm+tcp"),
        pytest.param("group.gather(x, 0)", ["-n1", WITHOUT_KERNEL, "0,1"], id="portable"),
        pytest.param("group.send(x, 0) if rank else group.recv(x, None)", ["-n1"], id="message"),
    ],
)
def test_a_rank_may_exit_long_before_its_bytes_arrive(sandbox, network, ending, words):
    network.slow_down("node1", "1mbit")
    # With this buffer, the sender is done at once.
    network.run("node2", "echo 4096 2000000 4000000 > /proc/sys/net/ipv4/tcp_wmem")
    # A send whose bytes have not left would otherwise keep its rank from exiting.
    script = sandbox.script(f"{START}x = np.ones(40_000); group.barrier()\n{ending}\nos._exit(0)")
    for job in network.launch_on(2, *words, script):
        job.finish(0)


def test_a_rank_that_exits_too_early_is_blamed_although_its_child_lives_on(sandbox, network):
    source = "group.barrier()\nif rank == 0: group.barrier()\nelif not os.fork(): forever()"
    never = set_constant("oarlock.kernels.peers.streams._LONGEST_SILENCE", NEVER)
    for job in network.launch_on(2, "-n1", sandbox.script(never + START + source)):
        assert "rank 1 exited with code 0 while others still needed it" in job.finish(1).report


def test_a_sender_stays_until_a_late_receiver_has_room(sandbox, network):
    network.run("node2", "echo 4096 4000000 4000000 > /proc/sys/net/ipv4/tcp_wmem")
    source = """
x = np.ones(100_000)
if rank == 0:
    await_gate("a")
    group.recv(x, 1)
else:
    group.send(x, 0)
"""
    jobs = network.launch_on(2, "-n1", "--warn-after=0.5", sandbox.script(START + source))
    jobs[0].expect("for rank 0 in send(dst=0)")
    sandbox.open_gate("a")
    for job in jobs:
        job.finish(0)


def test_a_value_that_takes_longer_than_a_heartbeat_may(sandbox, network):
    """The value is still on its way when the job ends, so the master's decision is behind it."""
    network.slow_down("node2", "1mbit")
    source = """
        import oarlock, psutil, threading, time
        store = oarlock.Store()
        if rank == 0:
            store.set("large", bytes(1_000_000))
        else:
            threading.Thread(target=store.get, args=["large"]).start()
            while psutil.net_io_counters(pernic=True)["eth0"].bytes_recv < 100_000:
                time.sleep(0.05)
            os._exit(0)
    """
    for job in network.launch_on(2, "-n1", sandbox.script(source)):
        job.finish(0)


@pytest.mark.parametrize(
    ("call", "how"),
    [
        pytest.param("while True: group.all_reduce(x); time.sleep(0.05)", "lost", id="connected"),
        pytest.param("rank == 1 and group.send(x, 2); forever()", "unreachable", id="connecting"),
    ],
)
def test_a_cut_between_two_workers_is_named(sandbox, network, call, how):
    source = f"x = np.zeros(50_000); group.all_reduce(x); print('up'); await_gate('a')\n{call}"
    jobs = network.launch_on(3, "-n1", "--log-dir=logs", sandbox.script(START + source))
    for job in jobs:
        job.expect("up")
    network.cut("node2", "node3", how)
    sandbox.open_gate("a")
    assert all(CUT in job.finish(1).report for job in jobs)
    failure = sandbox.outcome()["failure"]
    assert (failure["kind"], failure["rank"]) == ("link-cut", None)


def test_a_job_rides_out_a_cut_that_is_mended_in_time(sandbox, network):
    source = """
x = np.zeros(50_000); group.all_reduce(x); print("up"); await_gate("a")
group.send(x, 2) if rank == 1 else rank == 2 and group.recv(x, 1)
"""
    flags = "-n1", f"--collective-timeout={NEVER}"
    jobs = [
        job.expect("up") for job in network.launch_on(3, *flags, sandbox.script(START + source))
    ]
    network.cut("node2", "node3")
    sandbox.open_gate("a")
    jobs[0].expect(f"warning: {CUT}")
    network.mend("node2", "node3")
    for job in jobs:
        job.finish(0)


def test_ranks_without_an_agent_name_a_cut_and_ride_it_out_with_a_timeout(sandbox, network):
    """Rank 1 has bytes that get no answer, while rank 2 only waits."""
    source = f"""
def meet():
    group.send(x, 3 - rank); group.recv(x, 3 - rank)
def fail(call):
    try:
        call()
    except oarlock.Error as error:
        print(type(error).__name__, str(error).rpartition(": ")[2], flush=True)
def await_acknowledgements():
    # Rank 2 would otherwise send its last bytes again, and rank 1 would still hear from it.
    from oarlock.linux import tcp
    while any(each.info.is_sending for each in tcp.connections()):
        time.sleep(0.01)
x = np.zeros(1)
pair = rank and group.subgroup([1, 2])
if rank:
    meet(); pair.barrier(); await_acknowledgements()
    print("up", flush=True); await_gate("a")
    if rank == 1: fail(pair.barrier)
    fail(lambda: group.recv(x, 3 - rank))
    oarlock.init(timeout=2)
    fail(lambda: group.recv(x, 3 - rank))
    oarlock.init(timeout={NEVER})
    print("patient", flush=True)
    await_gate("d")  # Rank 2's bytes still get through, and would end rank 1's earlier waits.
    meet()
    open_gate("b" if rank == 1 else "c")
await_gate("b"); await_gate("c")
"""
    setup = set_constant("oarlock.kernels.peers.streams._CUT_AFTER", 1)
    setup += set_constant("oarlock.linux.tcp._ASK_EVERY", 2)
    script = sandbox.script(setup + START + source)
    env = {"WORLD_SIZE": "3", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OARLOCK_TOKEN": "t" * 40}
    env |= {"MASTER_ADDR": ADDRESSES["node1"], "MASTER_PORT": "7000"}
    master, *workers = (
        network.popen(f"node{rank + 1}", sys.executable, script, env=env | {"RANK": str(rank)})
        for rank in range(3)
    )
    for job in workers:
        job.expect("up")
    network.cut("node2", "node3")
    sandbox.open_gate("a")
    for job in workers:
        job.expect("patient")
    sandbox.open_gate("d")
    network.mend("node2", "node3")
    for job, other in zip(workers, (2, 1), strict=True):
        cut = f"rank {other} cannot be reached, as the link between its host and this one is cut"
        lost = [f"PeerLost {cut}"] * other
        assert job.finish(0).out.splitlines()[1:-1] == [*lost, f"CollectiveTimeout {cut}"]
    master.finish(0)


def test_a_server_to_which_there_is_no_route_is_not_awaited(sandbox, network):
    network.cut("node2", "node3", "unreachable")
    sandbox.environ["PYTHONPATH"] = str(ROOT / "tests" / "ranks")
    source = """
        from fleet_model import Model
        from oarlock import fleet
        fleet.init()
        Model("sync").start()
        forever()
    """
    script = sandbox.script(source)
    trainers = f"--trainers={ADDRESSES['node1']},{ADDRESSES['node2']}"
    jobs = network.launch_on(3, f"--servers={ADDRESSES['node3']}:7001", trainers, script)
    assert all(CUT in job.finish(1).report for job in jobs)


@pytest.mark.peers
def test_a_cut_between_ranks_that_use_gloo_is_named(sandbox, network):
    pytest.importorskip("torch")
    source = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        print("up")
        while True:
            dist.all_reduce(torch.zeros(5000))
            time.sleep(0.05)
    """
    jobs = [job.expect("up") for job in network.launch_on(3, "-n1", sandbox.script(source))]
    network.cut("node2", "node3")
    assert all(CUT in job.finish(1).report for job in jobs)
