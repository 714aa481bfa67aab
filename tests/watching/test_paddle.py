"""What oarlock says of stock Paddle scripts on Gloo, and when it says nothing."""

import re
import signal
import textwrap
from importlib.util import find_spec

import pytest
from harness import NEVER, PRELUDE
from watching_scripts import LAG, bars, said

pytestmark = [
    pytest.mark.peers,
    pytest.mark.timeout(400),
    pytest.mark.skipif(not find_spec("paddle"), reason="Paddle is not installed"),
]

START = """\
import time, paddle, paddle.distributed as dist
dist.init_parallel_env()
def make(**options): return paddle.DataParallel(paddle.nn.Linear(4, 4), **options)
def step(model): model(paddle.ones([2, 4])).sum().backward()
"""
FIRST_LINE = (PRELUDE + START).count("\n") + 1


@pytest.fixture
def start(sandbox):
    """Return a function that starts a script on 3 ranks, after `init_parallel_env`."""

    def start_job(source, *flags, n=3, preload=True):
        if preload:
            flags = "--preload=paddle", *flags
        script = START + textwrap.dedent(source).lstrip("\n")
        return sandbox.start(script, "--log-dir=logs", *flags, n=n)

    return start_job


@pytest.mark.parametrize("preload", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rank_that_is_absent_from_a_backward_pass_is_named(sandbox, start, preload):
    source = """
        def load_batch(): await_gate("a")
        model = make()
        for number in range(3):
            if (rank, number) == (1, 2): load_batch()
            step(model)
    """
    job = start(source, "--warn-after=3", n=2, preload=preload).expect("in load_batch")
    call = f"all_reduce(float32[20]) at job.py:{FIRST_LINE - 1}"
    ranks = sandbox.status(job, until=lambda ranks: ranks[0]["state"] == "waiting")["ranks"]
    assert (ranks[0]["collective"], ranks[0]["waiting_for"]) == (call, [1])
    sandbox.open_gate("a")
    (warning,) = [line for line in said(job.finish(0)) if "all_reduce" in line]
    assert re.search(rf"rank 0 has waited .* for rank 1 in {re.escape(call)}", warning)


def test_the_timeout_follows_a_wait_through_a_subgroup(sandbox, start):
    source = """
        def load_batch(): forever()
        pair = dist.new_group([1, 2])
        if rank == 2: load_batch()
        if rank > 0: dist.all_reduce(paddle.ones([1]), group=pair)
        dist.barrier()
    """
    start(source, "--collective-timeout=6").finish(124)
    failure = sandbox.outcome()["failure"]
    assert (failure["kind"], failure["rank"]) == ("collective-timeout", 2)
    assert "in load_batch" in failure["detail"]


def test_a_silent_mismatch_is_named_with_its_lines(start):
    source = """
        if rank == 1: dist.all_reduce(paddle.ones([4], "int32"))
        else: dist.all_reduce(paddle.ones([4]))
    """
    assert (
        "oarlock: warning: rank 1 made a different collective call than the others\n"
        f"  rank 1: all_reduce(int32[4]) at job.py:{FIRST_LINE}\n"
        f"  ranks 0, 2: all_reduce(float32[4]) at job.py:{FIRST_LINE + 1}\n"
    ) in start(source).finish(0).err


def test_the_rank_that_skips_a_call_is_blamed_for_gloos_abort(sandbox, start):
    source = """
        for number in range(5):
            if (rank, number) != (1, 3):
                dist.all_reduce(paddle.ones([10]))
            dist.all_reduce(paddle.ones([1000]))
    """
    job = start(source).finish()
    failure = sandbox.outcome()["failure"]
    assert (failure["kind"], failure["rank"]) == ("mismatch", 1), job.err
    assert f"rank 1: all_reduce(float32[1000]) at job.py:{FIRST_LINE + 3}" in job.report


def test_a_rank_that_skips_a_step_is_named_and_stacks_have_no_frame_of_ours(sandbox, start):
    source = """
        model = make()
        if rank == 2: dist.barrier()
        else: step(model)
    """
    job = start(source, f"--warn-after={NEVER}").expect("ranks 0, 1: all_reduce(float32[20])")
    assert f"rank 2: barrier() at job.py:{FIRST_LINE + 1}" in job.err
    stacks = sandbox.oarlock("stacks", job.pid).out
    assert "in barrier" in stacks
    assert "_oarlock" not in stacks
    job.signal(signal.SIGTERM).finish()


def test_a_traceback_has_no_frame_of_ours(start):
    source = """
        if rank == 0: dist.get_group().process_group.all_reduce(paddle.ones([1]), "no op", True)
        forever()
    """
    job = start(source, n=2).finish(1)
    assert "rank 0 raised TypeError: all_reduce(): incompatible" in job.report
    assert "_oarlock" not in job.err


def test_calls_that_may_rightly_differ_are_no_mismatch(start):
    source = """
        x = paddle.ones([6])
        dist.all_gather([], x)
        dist.gather(x, [] if rank == 0 else None)
        dist.scatter(x, [x.clone() for _ in range(3)] if rank == 0 else None)
        dist.reduce(x, 1)
        dist.all_reduce(x, sync_op=False).wait()
        dist.all_gather_object([], "x" * 100 * rank)
        dist.broadcast_object_list(["x" * 100 * rank], 1)
        dist.scatter_object_list([], ["a", "b" * 99, "c"] if rank == 0 else None)
        for ranks, size in ([0, 1], 3), ([1, 2], 5):
            group = dist.new_group(ranks)
            model = make(group=group if rank in ranks else None)
            if rank in ranks:
                dist.all_reduce(paddle.ones([size]), group=group)
                step(model)
            dist.barrier()
        if rank == 0: dist.send(x, 1)
        if rank == 1: dist.recv(x, 0)
    """
    assert said(start(source).finish(0)) == []


def test_only_a_backward_pass_that_reduces_is_a_call(sandbox, start):
    source = """
        class Branches(paddle.nn.Layer):
            def __init__(self):
                super().__init__()
                self.each = paddle.nn.LayerList(paddle.nn.Linear(4, 4) for _ in range(9))
            def forward(self, x): return self.each[1 + 2 * rank](x)
        branches = paddle.DataParallel(Branches(), find_unused_parameters=True)
        model, local = make(), paddle.nn.Linear(4, 4)
        for _ in range(3):
            with model.no_sync():
                for _ in range(rank + 1): step(model)
            step(model)
            if rank == 0:
                x = paddle.to_tensor([1.0, 2, 3, 4], stop_gradient=False)
                paddle.grad(model(x).sum(), x)
                step(local)
            step(model)
            step(branches)
        print(model._layers.bias.grad.tolist())
    """
    job = start(source, "--trace=trace.json").finish(0)
    assert said(job) == []
    assert job.lines(0)[-1] == job.lines(2)[-1]
    expected = ["all_reduce(float32[20])", "all_reduce(float32[20])", "all_reduce(float32[180])"]
    for rank in range(3):
        own = bars(sandbox.folder, rank)
        calls = [bar["args"]["call"] for bar in own if bar["name"] == "all_reduce"]
        assert calls == expected * 3


def test_a_rank_with_a_slow_backward_pass_is_a_straggler(sandbox, start):
    source = """
        model = make()
        for _ in range(16):
            output = model(paddle.ones([2, 4]))
            if rank == 1: output.register_hook(lambda _: lag())
            output.sum().backward()
    """
    (line,) = said(start(LAG + textwrap.dedent(source), n=2).finish(0))
    assert line.startswith("oarlock: rank 1 was a straggler")
    assert sandbox.outcome()["stragglers"] == [1]


REMOVE_A_NAME = """
        if rank == 0: del paddle.base.core.EagerReducer.prepare_for_backward
        else: del paddle.base.core.eager._add_backward_final_hook
"""


@pytest.mark.parametrize(
    ("setup", "flags"), [(REMOVE_A_NAME, []), ("", ["--no-watch"])], ids=["a name", "no-watch"]
)
def test_without_a_name_or_with_no_watch_paddle_is_left_alone(sandbox, setup, flags):
    source = f"""
        import paddle, paddle.distributed as dist
        {setup}
        dist.init_parallel_env()
        dist.all_reduce(paddle.ones([4], "int32" if rank else "float32"))
        print(hasattr(paddle.base.core.ProcessGroup.all_reduce, "__wrapped__"))
    """
    job = sandbox.run(source, "--preload=paddle", *flags)
    assert (job.lines(0)[-1], job.lines(1)[-1], said(job)) == ("False", "False", [])
