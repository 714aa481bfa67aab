"""The timeline and the stragglers of oarlock's own groups, and of its backend for PyTorch."""

import textwrap

import pytest
from watching_scripts import LAG, bars, said

import oarlock

START = f"""{LAG}
import numpy as np, oarlock
group = oarlock.init()
"""
TRACE = "--trace=trace.json"


def script(source):
    return START + textwrap.dedent(source)


def calls(folder, rank):
    return [bar["args"]["call"] for bar in bars(folder, rank)]


@pytest.mark.parametrize("place", ["one host", pytest.param("two hosts", marks=pytest.mark.heavy)])
def test_the_timeline_has_each_collective_once(sandbox, place):
    source = """
        group.all_reduce(np.ones(3, np.float32))
        tasks = [group.broadcast(np.ones((2, size)), wait=False) for size in (1, 2)]
        group.all_gather_object("x" * rank)
        pair = group.split(rank // 2)
        pair.all_gather(np.ones(pair.size, np.int8))
        for _ in range(3000): group.barrier()
    """
    sandbox.shell('exec sh -c "${@: -1}"', "ssh")
    flags = {
        "one host": ["-n3"],
        "two hosts": ["--master=127.0.0.1", "--ssh=./ssh", "--hosts=a:2,b:1"],
    }
    job = sandbox.launch(*flags[place], TRACE, sandbox.script(script(source))).finish(0)
    assert said(job) == []
    for rank, size in enumerate([2, 2, 1]):
        assert calls(sandbox.folder, rank) == [
            "all_reduce(float32[3])",
            "broadcast(float64[2, 1])",
            "broadcast(float64[2, 2])",
            "all_gather_object()",
            "split()",
            f"all_gather(int8[{size}])",
            *["barrier()"] * 3000,
        ]


def test_without_a_timeline_the_shortcut_stays_and_nothing_is_watched(sandbox):
    source = """
        print("all_reduce" in vars(group), group._state.is_traced, group._state._logs)
    """
    assert sandbox.run(script(source)).lines(0) == ["True False {}"]


@pytest.mark.heavy
def test_a_long_call_has_one_warning_and_its_real_end(sandbox):
    source = """
        class Slow:
            def __reduce__(self): return await_gate, ("b",)
        if rank == 1: await_gate("a")
        group.broadcast_object(Slow(), 1)
    """
    job = sandbox.start(script(source), TRACE, "--warn-after=1").expect("for rank 1")
    sandbox.status(job, until=lambda ranks: (ranks[0]["wait_share"] or 0) > 0.5)
    sandbox.open_gate("a")
    sandbox.status(job, until=lambda ranks: ranks[1]["state"] == "exited")
    sandbox.open_gate("b")
    assert len([line for line in said(job.finish(0)) if "for rank 1" in line]) == 1
    (first,), (second,) = bars(sandbox.folder, 0), bars(sandbox.folder, 1)
    assert first["ts"] < second["ts"] < second["ts"] + second["dur"] < first["ts"] + first["dur"]


@pytest.mark.heavy
def test_a_call_that_never_ends_is_in_the_timeline(sandbox):
    source = """
        if rank == 1: forever()
        group.barrier()
    """
    sandbox.run(script(source), TRACE, "--collective-timeout=1", code=124)
    assert (calls(sandbox.folder, 0), calls(sandbox.folder, 1)) == (["barrier()"], [])


@pytest.mark.heavy
def test_mismatches_and_new_generations_get_no_word_from_the_watcher(sandbox):
    source = """
        from oarlock.kernels import generations
        for wrong in np.ones(1 + rank), [np.ones(1), "no array"][rank]:
            try: group.all_reduce(wrong)
            except (oarlock.CollectiveMismatch, TypeError): print("caught")
        group.barrier()
        if rank == 1:
            try: group.all_reduce(np.ones(7))
            except oarlock.PeerLost: pass
        generations.drop_groups("has regrouped")
        generations.form_groups()
        group.all_reduce(np.ones(2))
    """
    job = sandbox.run(script(source), TRACE)
    assert (job.lines(0), job.lines(1), said(job)) == (["caught"] * 2, ["caught"] * 2, [])
    ends = [bars(sandbox.folder, rank)[-1]["args"] for rank in (0, 1)]
    assert ends == [{"call": "all_reduce(float64[2])", "number": 1, "attempt": 0}] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_a_timeline_also_finds_a_straggler(sandbox, is_pipeline):
    source = f"""
        for _ in range(16):
            if {is_pipeline}: group.recv(np.ones(1), 0) if rank else group.send(np.ones(1), 1)
            if rank == 1: lag()
            group.all_reduce(np.ones(1))
    """
    sandbox.run(script(source), TRACE, "--log-dir=logs")
    assert sandbox.outcome()["stragglers"] == ([] if is_pipeline else [1])


@pytest.mark.heavy
@pytest.mark.parametrize(
    "preload", [pytest.param([], marks=pytest.mark.slow), ["oarlock.kernels.world"]]
)
def test_spawn_writes_a_timeline_with_data_parallels_calls(tmp_path, preload):
    def work():
        from oarlock import train

        model = train.DataParallel(train.nn.Linear(4, 4))
        for _ in range(3):
            model(train.randn([2, 4])).sum().backward()

    oarlock.spawn(work, nprocs=2, trace=tmp_path / "trace.json", preload=preload)
    for rank in 0, 1:
        reductions = [call for call in calls(tmp_path, rank) if call.startswith("all_reduce(float")]
        assert len(reductions) == 3


TORCH = """
    import torch, torch.distributed as dist
    dist.init_process_group(os.environ["BACKEND"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(16):
        if rank == 1: lag()
        model(torch.ones(2, 4)).sum().backward()
    dist.all_to_all_single(torch.ones(2), torch.ones(2), group=dist.new_group())
    try: dist.all_reduce(torch.ones(1 + rank))
    except Exception: print("caught")
"""


@pytest.mark.peers
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("backend", "flags"), [("oarlock", []), ("gloo", ["--replace-gloo", TRACE])]
)
def test_the_backend_for_pytorch_logs_each_call_once(sandbox, backend, flags):
    pytest.importorskip("torch")
    source = LAG + textwrap.dedent(TORCH)
    job = sandbox.run(source, "--preload=torch._dynamo", *flags, env={"BACKEND": backend})
    (line,) = said(job)
    assert line.startswith("oarlock: rank 1 was a straggler")
    assert job.lines(0) == ["caught"]
    if TRACE in flags:
        seen = calls(sandbox.folder, 0)
        assert seen.count("all_reduce(float32[20])") == 16
        assert seen[-3:-1] == ["all_reduce(float32[20])", "all_to_all(float32[2])"]
