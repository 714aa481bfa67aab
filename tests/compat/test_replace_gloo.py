"""With --replace-gloo, scripts that ask PyTorch for Gloo run on oarlock's backend."""

import importlib.util
import json
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from harness import NEVER
from namespaces import Hosts, need

TRAINING = Path(__file__).parent.parent / "ranks/gloo_training.py"

pytestmark = pytest.mark.timeout(240)

TORCH = """
import pytest, torch, torch.distributed as dist
from datetime import timedelta
def is_replaced(group=None):
    return type(group or dist.group.WORLD).__module__.startswith("oarlock")
"""
SUM = """
    dist.init_process_group("gloo")
    dist.all_reduce(x := torch.ones(1))
    print(is_replaced(), x.item())
"""


def needs_peers(test):
    missing = not importlib.util.find_spec("torch")
    return pytest.mark.peers(pytest.mark.skipif(missing, reason="run make test-all")(test))


def with_torch(source):
    return TORCH + textwrap.dedent(source)


def run(sandbox, source, *flags, preload="torch", **options):
    if preload and "wrapper" not in options:
        flags = f"--preload={preload}", *flags
    return sandbox.run(with_torch(source), "--replace-gloo", *flags, **options)


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("flags", "variable", "expected"),
    [(["--replace-gloo"], "0", "1"), ([], None, None), ([], "yes", "1"), ([], "no", "0")],
)
def test_the_ranks_are_told_of_the_option(sandbox, flags, variable, expected):
    source = "print(os.environ.get('OARLOCK_REPLACE_GLOO'))"
    job = sandbox.run(source, *flags, n=1, env={"OARLOCK_REPLACE_GLOO": variable})
    assert job.lines(0) == [str(expected)]


@needs_peers
@pytest.mark.parametrize(
    ("framework", "preload"),
    [
        ("transformers", "transformers.trainer"),  # This builds on the next two.
        pytest.param("accelerate", "torch._dynamo", marks=pytest.mark.slow),
        pytest.param("ddp", "torch._dynamo", marks=pytest.mark.slow),
        pytest.param("lightning", "torch._dynamo", marks=pytest.mark.slow),
    ],
)
@pytest.mark.timeout(600)
def test_training_gives_exactly_gloos_results(sandbox, framework, preload):
    def train(*flags):
        flags = "-n2", f"--preload={preload}", f"--warn-after={NEVER}", *flags
        job = sandbox.oarlock("launch", *flags, TRAINING, framework)
        assert "oarlock: warning" not in job.err
        return [job.lines(rank)[-2:] for rank in (0, 1)]

    on_gloo = train("--trace=trace.json")
    # That run was watched, and so its silence shows that a healthy job gets no warning.
    trace = json.loads((sandbox.folder / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in trace if event["name"] == "all_reduce"} == {0, 1}
    for stock, replaced in zip(on_gloo, train("--replace-gloo"), strict=True):
        assert stock[0].startswith("result 2 gloo")
        assert replaced[0] == stock[0]
        assert (stock[1], replaced[1]) == ("made by torch", "made by oarlock")


@needs_peers
def test_what_builds_on_a_backend_works_under_either_name(sandbox):
    program = TRAINING.with_name("torch_features.py")
    preload = "--preload=torch._dynamo,torch.distributed.fsdp"
    job = sandbox.oarlock("launch", "-n", 2, "--replace-gloo", preload, program)
    assert job.lines(1)[-2:] == ["all works on ProcessGroup", "all works on GlooReplacement"]
    assert "oarlock: warning" not in job.err


@needs_peers
def test_every_way_of_asking_for_gloo_is_served(sandbox):
    source = """
        from torch.distributed.device_mesh import init_device_mesh
        def check(group, size):
            assert is_replaced(group)
            dist.all_reduce(x := torch.ones(1), group=group)
            assert x == size
        def start(backend, **options):
            meeting = f"file://{os.path.abspath(str(backend))}"
            dist.init_process_group(backend, meeting, rank=rank, world_size=3, **options)

        mesh = init_device_mesh("cpu", (3, 1))
        check(mesh.get_group(0), 3)
        check(mesh.get_group(1), 1)
        assert dist.get_backend_config() == "cpu:gloo"
        dist.destroy_process_group()

        for backend in "gloo", "cpu:gloo", "cpu:gloo,cuda:nccl":
            start(backend, device_id=torch.device("cpu"))
            assert dist.get_backend() == backend
            check(None, 3)
            check(dist.new_group(), 3)
            pair = dist.new_group([0, 2], backend="gloo", pg_options=dist.ProcessGroupGloo._Options())
            if rank != 1:
                check(pair, 2)
                assert dist.get_backend(pair) == pair.name() == "gloo"
                dist.monitored_barrier(pair)
            dist.destroy_process_group()

        # PyTorch's fake backend takes NCCL's part here, and fake tensors are on its GPU.
        import torch.testing._internal.distributed.fake_pg
        gpu = torch.device("cuda")
        for backend in "cpu:gloo,cuda:fake", "cuda:fake,cpu:oarlock", "oarlock":
            start(backend)
            for group in dist.group.WORLD, dist.new_group():
                check(group, 3)
                dist.barrier(group)
                with torch._subclasses.FakeTensorMode():
                    if backend == "oarlock":
                        with pytest.raises(RuntimeError, match="'cuda:nccl,cpu:oarlock'"):
                            dist.all_reduce(torch.empty(1, device=gpu), group=group)
                    else:
                        assert gpu in group._device_types and not is_replaced(group._get_backend(gpu))
                        dist.all_reduce(x := torch.empty(1, device=gpu), group=group)
                        # PyTorch batches messages only on a group of its own class.
                        send = dist.P2POp(dist.isend, x, (rank + 1) % 3, group)
                        assert type(send.group) is dist.ProcessGroup
                        assert len(dist.batch_isend_irecv([send])) == 1
                        assert dist.P2POp(dist.isend, torch.empty(1), 0, group).group is group
            dist.destroy_process_group()

        # This is how a job on NCCL gets a group for its CPU tensors.
        dist.init_process_group("fake", store=dist.FileStore("store"), rank=rank, world_size=3)
        assert not is_replaced()
        check(dist.new_group(backend="gloo"), 3)
        pair = dist.new_group([1, 2], backend="gloo")
        if rank:
            check(pair, 2)
    """
    run(sandbox, source, n=3, preload="torch._dynamo")


@needs_peers
def test_a_group_with_gpus_can_be_split(sandbox):
    """Gloo takes NCCL's part, since it can be split too. The call is that of `dist.split_group`."""
    source = """
        dist.init_process_group("cuda:gloo,cpu:oarlock")
        world = dist.group.WORLD
        gpu = torch.device("cuda")
        ranks = [[0, 2], [1], [0, 2]][rank]
        options = world._get_backend(gpu).options
        part = world.split_group(ranks, opts=options, group_name=f"part {ranks}", group_desc="part")
        dist.all_reduce(x := torch.tensor([rank]), group=part)
        print(is_replaced(part), part.group_name, x.item(), part._get_backend(gpu).size())
    """
    job = sandbox.run(with_torch(source), "--preload", "torch", n=3)
    assert job.lines(1) == ["True part [1] 1 1"]
    assert job.lines(2) == ["True part [0, 2] 2 2"]


@needs_peers
def test_a_script_that_does_not_use_the_backend_sees_no_change(sandbox):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.Backend.OARLOCK == "oarlock"
        assert dist.group.WORLD.name() == "gloo"
        dist.monitored_barrier(dist.new_group(backend="gloo"), wait_all_ranks=True)
        dist.destroy_process_group()
    """
    assert not sandbox.python(source, env={"GLOO_SOCKET_IFNAME": "lo"}).finish(0).err


@needs_peers
def test_what_gloo_allows_works_or_names_the_flag(sandbox):
    source = """
        import pickle
        dist.init_process_group("gloo")
        dist.broadcast(x := [torch.tensor(7.0), torch.zeros(1)][rank], 0)
        assert x == 7
        x.resize_(1000)
        dist.all_reduce((x := torch.ones(2, 4))[:, ::2])
        assert x.tolist() == [[2, 1, 2, 1]] * 2
        small = torch.full([2], 3.0 + rank).to(torch.float8_e4m3fn)
        [dist.send, dist.recv][rank](small, 1 - rank)
        assert small.tolist() == [3, 3]

        for call in (
            lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR),
            lambda: dist.all_reduce(torch.ones(1).int(), dist.ReduceOp.AVG, async_op=True).wait(),
            lambda: dist.broadcast(x.to_sparse(), 0),
            lambda: dist.all_reduce(small),
        ):
            with pytest.raises(RuntimeError, match="drop --replace-gloo"):
                call()

        with pytest.raises(RuntimeError, match="different calls") as caught:
            dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][rank]))
        assert "replace-gloo" not in str(caught.value)
        with pytest.raises(RuntimeError, match="(?s)op=BAND.*op=BOR"):
            dist.all_reduce(torch.ones(1).int(), [dist.ReduceOp.BAND, dist.ReduceOp.BOR][rank])
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    """
    run(sandbox, source)


@needs_peers
@pytest.mark.parametrize("name", ["gloo", pytest.param("oarlock", marks=pytest.mark.slow)])
def test_groups_and_monitored_barriers_have_their_own_timeouts(sandbox, name):
    source = """
        from torch.distributed.distributed_c10d import _set_pg_timeout
        dist.init_process_group(os.environ["NAME"], timeout=timedelta(hours=10))
        _set_pg_timeout(timedelta(hours=9))
        assert dist.group.WORLD.options._timeout == timedelta(hours=9)
        hasty = dist.new_group(timeout=timedelta(seconds=0.1))
        patient = dist.new_group(timeout=timedelta(days=10000))
        assert patient._get_backend(torch.device("cpu")).options._timeout.days == 10000
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
                dist.barrier(hasty)
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
                dist.monitored_barrier(patient, timedelta(seconds=0.1))
        dist.barrier()
    """
    run(sandbox, source, env={"NAME": name})


@needs_peers
def test_the_rank_that_went_astray_is_blamed(sandbox):
    source = """
        dist.init_process_group("gloo")
        dist.broadcast(torch.ones(4 + (rank == 1)), 0)
    """
    report = run(sandbox, source, n=3, code=1).report
    assert "rank 1 made a different collective call" in report
    assert "rank 1: broadcast(float32[5], src=0) at job.py:" in report


@needs_peers
@pytest.mark.parametrize("preload", ["torch", pytest.param("", marks=pytest.mark.slow)])
def test_gloo_is_replaced_in_each_attempt(sandbox, preload):
    source = f"""{SUM}
    dist.barrier()
    sys.exit(rank == 1 and os.environ["OARLOCK_ATTEMPT"] == "0")
    """
    assert run(sandbox, source, "--max-restarts=1", preload=preload).lines(1) == ["True 2.0"] * 2


@needs_peers
def test_gloo_is_replaced_behind_a_wrapper(sandbox):
    assert run(sandbox, SUM, n=1, wrapper="$PY job.py; exit $?").lines(0) == ["True 1.0"]


@needs_peers
def test_spawn_replaces_gloo(sandbox):
    source = """
        import oarlock
        def work():
            import torch.distributed as dist
            dist.init_process_group("gloo")
            return type(dist.group.WORLD).__name__
        if __name__ == "__main__":
            print(oarlock.spawn(work, nprocs=2, replace_gloo=True, preload=["torch"]).results)
    """
    assert sandbox.python(source).finish(0).out == f"{['GlooReplacement'] * 2}\n"


@needs_peers
@pytest.mark.heavy
def test_gloo_is_replaced_on_several_hosts(sandbox):
    source = f"""{SUM}
    hasty = dist.new_group(timeout=timedelta(seconds=0.5))
    print(hasty.group.backend)
    if rank != 1:
        with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
            dist.all_reduce(torch.ones(100_000), group=hasty)
    dist.barrier()
    """
    need("ip", "unshare", "nsenter")
    hosts = Hosts(sandbox)
    try:
        hosts.open()
        words = "--nnodes=2", "--master=node1", "--replace-gloo", sandbox.script(with_torch(source))
        first = hosts.launch("node1", "-n", 2, "--preload=torch", "--node-rank=0", *words)
        second = hosts.launch("node2", "-n", 1, "--preload=torch", "--node-rank=1", *words)
        assert first.finish(0).lines(0) == second.finish(0).lines(2) == ["True 3.0", "shm+tcp"]
    finally:
        hosts.close()


@needs_peers
def test_a_python_without_oarlock_does_not_fall_back_on_gloo(sandbox):
    home = sandbox.folder / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "oarlock" not in each.name:
            (packages / each.name).symlink_to(each)
    report = run(sandbox, SUM, n=1, wrapper="bare/bin/python job.py", code=1).report
    assert f"--replace-gloo needs oarlock in the rank's Python, {home}/bin/python" in report


@needs_peers
@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'", "", "needs PyTorch's plug-ins"),
        ("", "torch.__version__ = type(torch.__version__)('2.6.0')", "needs PyTorch 2."),
    ],
)
def test_an_unfit_pytorch_does_not_fall_back_on_gloo(sandbox, before, after, message):
    source = f"{before}\nimport torch\n{after}\ntorch.distributed.init_process_group('gloo')"
    report = sandbox.run(source, "--replace-gloo", n=1, code=1).report
    assert f"--replace-gloo {message}" in report
