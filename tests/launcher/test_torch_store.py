"""PyTorch's store as the agent serves it, with the real PyTorch in every rank."""

import importlib.util
import textwrap

import psutil
import pytest
from harness import ROOT, set_constant

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="run make test-all"),
    pytest.mark.timeout(240),
]

IMPORTS = """
import socket, psutil, torch, torch.distributed as dist
from datetime import timedelta
address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

def total(group=None):
    number = torch.tensor(rank + 1)
    dist.all_reduce(number, group=group)
    return number.item()

def hosts_the_store():
    return any(each.laddr.port == port and each.status == "LISTEN"
               for each in psutil.Process().net_connections())

def outlive_rank_0():
    pids = [os.getpid()]
    dist.broadcast_object_list(pids, 0)
    first = os.pidfd_open(pids[0])
    dist.barrier()
    if rank == 0:
        sys.exit()
    select.select([first], [], [])
"""

PAIR_AFTER_RANK_0 = """
    dist.init_process_group("gloo")
    dist.TCPStore(address, port).set(f"from {rank}", "hello")
    outlive_rank_0()
    print(total(dist.new_group([1, 2], use_local_synchronization=True)))
    print(dist.TCPStore(address, port).get("from 0"))
"""
PRELOAD = "--preload=torch"  # The ranks of a host then share one import.
AS_A_PAIR = ["5", "b'hello'"]


def with_torch(source):
    return IMPORTS + textwrap.dedent(source)


@pytest.fixture(autouse=True)
def on_loopback(sandbox):
    sandbox.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OARLOCK_TOKEN": "a secret of the test"}
    sandbox.patience = 120


def two_hosts(sandbox, port, source, *more_flags, n=(1, 1)):
    script = sandbox.script(source)
    flags = "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}", *more_flags
    return [sandbox.launch(*flags, f"--node_rank={node}", "-n", n[node], script) for node in (0, 1)]


def test_every_operation_does_what_pytorchs_server_does(sandbox):
    job = sandbox.oarlock("launch", "-n", 1, ROOT / "tests/ranks/torch_store_operations.py")
    assert "the same as PyTorch's server" in job.out


@pytest.mark.parametrize(
    ("flags", "wrapper"),
    [(["--preload=torch"], None), ([], None), ([], "$PY job.py; exit $?")],
    ids=["preload", "plain", "wrapper"],
)
@pytest.mark.slow_after(1)
def test_the_store_outlives_rank_0(sandbox, flags, wrapper):
    job = sandbox.run(with_torch(PAIR_AFTER_RANK_0), *flags, n=3, wrapper=wrapper)
    assert job.lines(1) == job.lines(2) == AS_A_PAIR
    assert "oarlock: warning" not in job.err


def test_the_store_outlives_all_ranks_of_the_first_host(sandbox):
    first, second = two_hosts(
        sandbox, sandbox.port(), with_torch(PAIR_AFTER_RANK_0), PRELOAD, n=(1, 2)
    )
    assert second.finish(0).lines(1) == second.lines(2) == AS_A_PAIR
    first.finish(0)


@pytest.mark.slow
def test_the_store_outlives_rank_0_under_a_remote_launcher(sandbox):
    sandbox.shell('exec sh -c "${@: -1}"', "ssh")
    flags = "--master=127.0.0.1", "--ssh=./ssh", "--hosts=a:1,b:2"
    job = sandbox.oarlock("launch", *flags, sandbox.script(with_torch(PAIR_AFTER_RANK_0)))
    assert job.lines(1) == job.lines(2) == AS_A_PAIR


@pytest.mark.slow
def test_the_store_outlives_rank_0_under_spawn(sandbox):
    source = f"""
        import oarlock
        def work():
            names = dict(os=os, select=select, sys=sys, rank=int(os.environ["RANK"]))
            try:
                exec({with_torch(PAIR_AFTER_RANK_0)!r}, names)
            except SystemExit:
                pass
        oarlock.spawn(work, nprocs=3)
    """
    job = sandbox.python(source).finish(0)
    assert job.lines(1) == job.lines(2) == AS_A_PAIR


def test_groups_are_made_again_and_again_at_any_pace(sandbox):
    source = """
        import random, time
        chance = random.Random(rank)
        models = []
        for turn in range(8):
            dist.init_process_group("gloo")
            store = dist.distributed_c10d._get_default_store()
            assert store.add(f"turns of {rank}", 1) == 1
            assert total() == 6
            pair = dist.new_group([0, 2])
            assert rank == 1 or total(pair) == 4
            if turn > 4:  # A model keeps the old group's store alive.
                models.append(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))
            time.sleep(chance.choice([0, 0.2]))
            del store, pair
            dist.destroy_process_group()
        dist.init_process_group("gloo")
        outlive_rank_0()
        dist.destroy_process_group()
        dist.init_process_group("gloo", rank=rank - 1, world_size=2)
        print(total())
    """
    job = sandbox.run(with_torch(source), f"{PRELOAD},torch._dynamo", n=3)  # DDP imports that.
    assert job.lines(1) == job.lines(2) == ["5"]


def test_a_new_group_sees_no_old_addresses_while_another_master_keeps_the_store(sandbox):
    """RPC leaves such a master behind."""
    source = """
        own = dist.TCPStore(address, port, is_master=rank == 0, multi_tenant=True)
        own.set(f"own {rank}", "kept")
        for _ in range(2):
            dist.init_process_group("gloo")
            print(dist.distributed_c10d._get_default_store().add(f"groups of {rank}", 1), total())
            dist.destroy_process_group()
        print(dist.TCPStore(address, port).get(f"own {1 - rank}"))
    """
    assert sandbox.run(with_torch(source), PRELOAD).lines(1) == ["1 3", "1 3", "b'kept'"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("ranks", [1, 2])
def test_neither_a_restart_nor_a_wrappers_next_script_sees_old_keys(sandbox, ranks):
    source = f"""
        dist.init_process_group("gloo")
        print(dist.distributed_c10d._get_default_store().add(f"runs of {{rank}}", 1), total())
        dist.barrier()
        if rank == {ranks - 1} and os.environ["OARLOCK_ATTEMPT"] == "0":
            sys.exit(3)
    """
    wrapper = "$PY job.py && $PY job.py"
    job = sandbox.run(with_torch(source), "--max-restarts=1", wrapper=wrapper, n=ranks)
    assert job.lines(ranks - 1) == [f"1 {sum(range(ranks + 1))}"] * 3


def test_clients_need_no_master_and_nothing_listens_beyond_loopback(sandbox):
    source = """
        store = dist.TCPStore(address, port, is_master=False)
        store.set(str(rank), "early")
        dist.init_process_group("gloo")
        print("sum", total(), store.get(str(1 - rank)), port)
        await_gate("a")
    """
    job = sandbox.start(with_torch(source), PRELOAD).expect("sum 3 b'early'", 2)
    listening = [
        each for each in job.agent().net_connections() if each.status == psutil.CONN_LISTEN
    ]
    assert "127.0.0.1" in {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}
    sandbox.open_gate("a")
    job.finish(0)


def test_a_script_may_use_the_port_before_and_after_its_groups(sandbox):
    source = """
        for _ in range(20):
            socket.create_server(("", port)).close()
            dist.init_process_group("gloo")
            assert not hosts_the_store()
            dist.destroy_process_group()
        with socket.create_server(("", port)):
            try:
                dist.init_process_group("gloo")
            except dist.DistNetworkError as error:
                print("EADDRINUSE" in str(error))
    """
    assert sandbox.run(with_torch(source), n=1).lines(0) == ["True"]


@pytest.mark.parametrize(
    "line",
    [
        "import paddle; server = paddle.base.core.TCPStore(address, port, True, 1, 60)",
        "import jax; jax.distributed.initialize(f'{address}:{port}', 1, 0)",
    ],
    ids=["paddle", "jax"],
)
@pytest.mark.slow_after(1)
def test_another_framework_may_have_the_port_after_pytorch(sandbox, line):
    source = f"""
        dist.init_process_group("gloo")
        dist.destroy_process_group()
        {line}
        print(hosts_the_store())
    """
    assert sandbox.run(with_torch(source), n=1).lines(0) == ["True"]


def test_a_script_may_choose_its_own_address_and_port(sandbox):
    own = sandbox.port()
    source = f"""
        names = "localhost", "127.0.0.5"
        for address, port in (names[rank], port), (names[1 - rank], port), ("localhost", {own}):
            os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
            dist.init_process_group("gloo")
            print(total(), hosts_the_store())
            dist.destroy_process_group()
    """
    assert sandbox.run(with_torch(source), PRELOAD).lines(0) == ["3 False", "3 False", "3 True"]


def test_a_scripts_own_stores_behave_as_without_the_agent(sandbox):
    source = """
        import subprocess
        def error_of(*arguments, **options):
            try:
                dist.TCPStore(*arguments, **options)
            except Exception as error:
                return f"{type(error).__name__}: {error}"

        assert error_of(address, port, is_master=True, colour=1).startswith("TypeError")
        assert error_of(address, "port").startswith("TypeError")
        alone = error_of(address, port, 2, True, timedelta(seconds=2))
        assert alone.startswith("DistStoreError: Timed out after"), alone

        store = dist.TCPStore(address, port, 1, True)
        store.set("key", "value")
        assert "EADDRINUSE" in error_of(address, port, 1, True)
        child = f"import torch; print(torch.distributed.TCPStore('localhost', {port}).get('key'))"
        subprocess.run([sys.executable, "-c", child], check=True)
        del store
        assert not dist.TCPStore(address, port, 1, True).check(["key"])

        child = f"import torch; torch.distributed.TCPStore('localhost', {port}, 2, True)"
        server = subprocess.Popen([sys.executable, "-c", child + ".wait(['end'])"])
        dist.TCPStore(address, port, 2).set("end", "")
        assert server.wait() == 0
    """
    assert sandbox.run(with_torch(source), n=1).lines(0) == ["b'value'"]


@pytest.mark.parametrize(
    "change",
    ["module.__version__ = '2.1.0'", "sys.modules['torch._C._distributed_c10d'].TCPStore.new = 1"],
    ids=["older", "newer"],
)
@pytest.mark.slow_after(1)
def test_rank_0_hosts_the_store_of_a_version_with_another_protocol(sandbox, change):
    source = f"""
        class Changer:
            def find_spec(self, name, *_):
                if name == "torch.distributed.distributed_c10d":
                    module = sys.modules["torch.version"]
                    {change}
        sys.meta_path.insert(0, Changer())
    """
    source = textwrap.dedent(source) + IMPORTS
    source += "dist.init_process_group('gloo'); print(hosts_the_store())"
    assert sandbox.run(source, n=1).lines(0) == ["True"]


def test_a_long_wait_for_a_key_of_rank_0_is_named(sandbox):
    source = """
        store = dist.TCPStore(address, port, 2, rank == 0)
        if rank == 1:
            store.get("never set")
    """
    setup = set_constant("oarlock.launcher.agent.torch_store.hosting._LONG_WAIT", 0.2)
    job = sandbox.start(with_torch(source), PRELOAD, setup=setup)
    job.expect("for the key 'never set' in PyTorch's store").signal(15).finish(143)
    assert "warning: rank 0 has exited" in job.err


def test_a_script_may_name_the_port_where_the_hosts_meet(sandbox):
    port = sandbox.port()
    source = f"""
        dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        print(total())
        dist.destroy_process_group()
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="{port}")
        dist.init_process_group("gloo")
        print(total())
    """
    for rank, job in enumerate(two_hosts(sandbox, port, with_torch(source))):
        assert job.finish(0).lines(rank) == ["3", "3"]


def test_the_report_says_who_holds_the_port_where_the_hosts_meet(sandbox):
    port = sandbox.port()
    source = f"import socket; forever() if rank else socket.create_server(('', {port}))"
    for job in two_hosts(sandbox, port, source):
        assert f"oarlock itself holds port {port}" in job.finish(1).report
        assert "MASTER_PORT" in job.report
