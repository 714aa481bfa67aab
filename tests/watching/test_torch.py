"""What oarlock says of stock PyTorch scripts on Gloo, and when it says nothing.

The rules are tested on made-up calls in test_rules.py. Set PYTHON_EXEC to try another PyTorch.
"""

import json
import os
import re
import signal
import textwrap

import pytest
from gpu_check import WATCHING
from harness import NEVER, PRELUDE, ROOT
from watching_scripts import LAG, bars, said

pytestmark = [pytest.mark.peers, pytest.mark.timeout(400)]

PRELOAD = [] if "PYTHON_EXEC" in os.environ else ["--preload=torch"]
# DDP imports the compiler, which takes as long as PyTorch itself.
PRELOAD_FOR_DDP = [f"{flag},torch._dynamo" for flag in PRELOAD]
PLACES = pytest.param("one host", marks=pytest.mark.slow), "two hosts"
START = """\
import time, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
torch.set_num_threads(1)
dist.init_process_group("gloo")
"""
FIRST_LINE = (PRELUDE + START).count("\n") + 1
TRAIN = """
    model = DDP(torch.nn.Linear(4, 4))
    def step(): model(torch.ones(2, 4)).sum().backward()
"""


@pytest.fixture(autouse=True)
def _needs_torch(sandbox):
    pytest.importorskip("torch")
    if "PYTHON_EXEC" in os.environ:
        sandbox.environ["PYTHON_EXEC"] = os.environ["PYTHON_EXEC"]


@pytest.fixture
def start(sandbox):
    """Return a function that starts a script on 3 ranks, after `init_process_group`."""

    def start_job(source, *flags, n=3, **options):
        if "wrapper" not in options:
            flags = *(PRELOAD_FOR_DDP if "DDP" in source else PRELOAD), *flags
        script = START + textwrap.dedent(source).lstrip("\n")
        return sandbox.start(script, "--log-dir=logs", *flags, n=n, **options)

    return start_job


@pytest.fixture
def two_hosts(sandbox):
    """Return the flags for two hosts."""
    sandbox.shell('exec sh -c "${@: -1}"', "ssh")
    return "--master=127.0.0.1", "--ssh=./ssh", "--hosts=a:2,b:1"


@pytest.mark.parametrize("place", PLACES)
def test_a_rank_that_hangs_with_the_gil_is_named_once(sandbox, start, two_hosts, place):
    source = """
        import ctypes
        def read_from_dead_nfs():
            ctypes.PyDLL(None).read(os.open("gate-a", os.O_RDWR), ctypes.create_string_buffer(1), 1)
        for number in range(3):
            if (rank, number) == (2, 2): read_from_dead_nfs()
            step()
    """
    flags = {"one host": ("-n3",), "two hosts": two_hosts}[place]
    script = sandbox.script(START + textwrap.dedent(TRAIN) + textwrap.dedent(source))
    job = sandbox.launch(*flags, *PRELOAD_FOR_DDP, "--warn-after=3", script)
    job.expect("in read_from_dead_nfs")
    ranks = sandbox.status(job, until=lambda ranks: ranks[0]["state"] == "waiting")["ranks"]
    assert re.fullmatch(r"all_reduce\(float32\[20\]\) at job.py:\d+", ranks[0]["collective"])
    assert (ranks[0]["waiting_for"], ranks[2]["collective"]) == ([2], None)
    sandbox.open_gate("a")
    (warning,) = [line for line in said(job.finish(0)) if "all_reduce(float32[20])" in line]
    assert re.search(
        r"warning: ranks? [01, ]+ ha(s|ve) waited .* for rank 2 in all_reduce", warning
    )


def test_the_timeout_blames_the_absent_rank_and_a_restart_cures_the_hang(sandbox, start):
    source = """
        def load_batch(): forever()
        pair = dist.new_group([1, 2])
        dist.barrier()
        if rank == 2 and os.environ["OARLOCK_ATTEMPT"] == "0": load_batch()
        if rank > 0: dist.all_reduce(torch.ones(1), group=pair)
        dist.barrier()
    """
    start(source, "--collective-timeout=8", "--max-restarts=1").finish(0)
    (failure,) = sandbox.outcome()["earlier_failures"]
    assert (failure["kind"], failure["rank"]) == ("collective-timeout", 2)
    assert failure["summary"] == "rank 2 kept the others waiting for 8 s (--collective-timeout)"
    assert "in load_batch" in failure["detail"]


@pytest.mark.slow
def test_a_rank_that_evaluates_after_each_epoch_gets_one_note(sandbox, start):
    source = """
        for epoch in range(4):
            dist.all_reduce(torch.ones(epoch + 1))
            if rank == 0: time.sleep(3)  # This stands for work, and orders nothing.
            dist.barrier()
    """
    job = start(source, "--warn-after=1", n=2).finish(0)
    (note,) = [line for line in said(job) if "barrier()" in line]
    assert f"for rank 0 in barrier() at job.py:{FIRST_LINE + 3}" in note
    assert sandbox.outcome()["stragglers"] == []


def test_ranks_that_make_calls_are_not_idle_however_little_cpu_they_use(start):
    source = """
        def wait_for_the_disk(): time.sleep(0.2)
        for _ in range(100):
            dist.barrier()
            wait_for_the_disk()
    """
    assert "in wait_for_the_disk" not in start(source, "--warn-after=10", n=2).finish(0).err


def test_silent_mismatches_are_named_with_their_lines_and_stop_nothing(start):
    source = """
        for _ in range(2100): dist.broadcast(torch.ones(1), 0)  # The recorder keeps 2,000.
        if rank == 1: dist.all_reduce(torch.ones(4, dtype=torch.int32))
        else: dist.all_reduce(torch.ones(4))
        dist.broadcast(torch.ones(8 if rank == 2 else 4, dtype=torch.float64), 0)
        dist.destroy_process_group()
    """
    job = start(source).finish(0)
    assert job.err.splitlines() == [
        "oarlock: warning: rank 1 made a different collective call than the others",
        f"  rank 1: all_reduce(int32[4]) at job.py:{FIRST_LINE + 1}",
        f"  ranks 0, 2: all_reduce(float32[4]) at job.py:{FIRST_LINE + 2}",
        "oarlock: warning: rank 2 made a different collective call than the others",
        f"  rank 2: broadcast(float64[8]) at job.py:{FIRST_LINE + 3}",
        f"  ranks 0, 1: broadcast(float64[4]) at job.py:{FIRST_LINE + 3}",
    ]


@pytest.mark.parametrize("place", [*PLACES, "two ranks", "a wrapper"])
def test_the_rank_that_skips_a_call_is_blamed_for_gloos_abort(sandbox, start, two_hosts, place):
    source = """
        for number in range(5):
            if (rank, number) != (1, 3):
                dist.all_reduce(torch.ones(10))
            dist.all_reduce(torch.ones(1000))
    """
    if place == "two hosts":
        script = sandbox.script(START + textwrap.dedent(source).lstrip("\n"))
        job = sandbox.launch(*two_hosts, *PRELOAD, "--log-dir=logs", script)
    else:
        options = {
            "two ranks": {"n": 2},
            "a wrapper": {"n": 2, "wrapper": "${PYTHON_EXEC:-$PY} job.py; exit $?"},
        }
        job = start(source, **options.get(place, {}))
    assert job.finish().code != 0
    failure = sandbox.outcome()["failure"]
    assert (failure["kind"], failure["rank"]) == ("mismatch", 1), job.err
    assert f"rank 1: all_reduce(float32[1000]) at job.py:{FIRST_LINE + 3}" in job.report
    assert f": all_reduce(float32[10]) at job.py:{FIRST_LINE + 2}" in job.report
    assert "_oarlock_" not in job.report


def test_a_rank_that_has_survived_a_loss_is_still_read_before_gloo_aborts_it(sandbox):
    source = """
        import oarlock, torch, torch.distributed as dist
        def train(state):
            dist.init_process_group("gloo")
            dist.barrier()
            if os.environ["OARLOCK_ATTEMPT"] == "0" and rank == 1: os._exit(3)
            dist.all_reduce(torch.ones(1000 if rank == 1 else 10))
        oarlock.recover(train, step=0)
    """
    job = sandbox.start(source, *PRELOAD, "--max-restarts=1", "--log-dir=logs", n=3).finish()
    failure = sandbox.outcome()["failure"]
    assert (failure["kind"], failure["rank"]) == ("mismatch", 1), job.err


def test_different_operations_are_named_at_once_and_not_again(sandbox, start):
    source = """
        if rank == 0: dist.barrier()
        else: dist.all_reduce(torch.ones(3))
    """
    job = start(source, f"--warn-after={NEVER}").expect("ranks 1, 2: all_reduce(float32[3])")
    assert f"rank 0: barrier() at job.py:{FIRST_LINE}" in job.err
    job.signal(signal.SIGTERM).finish()
    assert job.err.count("different collective") == 1


def test_finding_the_lines_of_a_mismatch_changes_nothing_in_the_script(sandbox, start):
    source = """
        import gc
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))
        await_gate("a")
        assert "torch._inductor" not in sys.modules and gc.isenabled()
    """
    job = start(source, n=2).expect("different collective calls")
    sandbox.open_gate("a")
    job.finish(0)


def test_each_script_of_a_wrapper_is_watched_by_itself(sandbox, start):
    source = """
        for _ in range(int(sys.argv[1])): dist.all_reduce(torch.ones(1))
        if sys.argv[1] == "0":
            if rank == 1: await_gate("a")
            dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))
        dist.destroy_process_group()
    """
    wrapper = "for calls in 50 0; do ${PYTHON_EXEC:-$PY} job.py $calls; done"
    job = start(source, "--warn-after=2", n=2, wrapper=wrapper)
    job.expect(f"for rank 1 in all_reduce(float32[4]) at job.py:{FIRST_LINE + 3}")
    sandbox.open_gate("a")
    assert f"rank 1: all_reduce(int32[4]) at job.py:{FIRST_LINE + 3}" in job.finish(0).err


def test_a_scripts_own_error_is_not_put_down_to_an_old_mismatch(sandbox, start):
    source = """
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))
        if rank == 2: raise KeyError("mine")
        forever()
    """
    job = start(source).finish(1)
    assert "rank 1 made a different collective call" in job.err
    assert sandbox.outcome()["failure"]["summary"] == "rank 2 raised KeyError: 'mine'"


def test_calls_that_may_rightly_differ_are_no_mismatch(start):
    source = """
        x = torch.ones(6)
        dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None)
        dist.scatter(x, [x.clone() for _ in range(3)] if rank == 0 else None)
        dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
        dist.all_gather_object([None] * 3, "x" * 100 * rank)
        dist.broadcast_object_list(["x" * 100 * rank], 1)
        dist.all_reduce(x.view(2, 3) if rank else x)
        dist.all_reduce(torch.eye(4)[: rank + 1].sum(0).to_sparse())
        for group, size in (dist.new_group([0, 1]), 3), (dist.new_group([1, 2]), 5):
            if group != dist.GroupMember.NON_GROUP_MEMBER: dist.all_reduce(torch.ones(size), group=group)
        if rank == 0: dist.send(x, 1)
        if rank == 1: dist.recv(x, 0)
        dist.monitored_barrier()
        model = DDP(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
        with model.join():
            for _ in range(2 + 3 * rank): model(torch.rand(2, 4)).sum().backward()
        del model
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
        dist.all_reduce(torch.ones(7, dtype=torch.int64))
    """
    assert said(start(source).finish(0)) == []


def test_separate_worlds_are_not_compared(sandbox):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", f"file://{os.getcwd()}/{rank // 2}", rank=rank % 2, world_size=2)
        dist.all_reduce(torch.ones(1 + rank // 2))
    """
    assert sandbox.run(source, *PRELOAD, n=4).err == ""


def test_a_straggler_shows_in_ps_at_the_end_and_in_the_report(sandbox, start):
    source = """
        stop = torch.zeros(1)
        for number in range(10**6):
            if rank == 1: lag()
            print("step", number)
            stop += number > 15 and os.path.exists("enough")
            dist.all_reduce(stop)
            if stop: break
    """
    job = start(LAG + textwrap.dedent(source))

    def shows_the_straggler(ranks):
        shares = [rank["wait_share"] or 0 for rank in ranks]
        return len(shares) == 3 and min(shares[0], shares[2]) > 0.5 > shares[1]

    job.expect("step 10")
    assert sandbox.status(job, until=shows_the_straggler)["ranks"][0]["last_line_age"] >= 0
    (sandbox.folder / "enough").touch()
    (line,) = said(job.finish(0))
    assert re.fullmatch(r"oarlock: rank 1 was a straggler: the others waited .* \(\d+%\)", line)
    assert sandbox.outcome()["stragglers"] == [1]
    assert json.loads(sandbox.oarlock("report", "--json").out)["stragglers"] == [1]
    page = sandbox.oarlock("report", "--html", "-").out
    assert "Time spent waiting for other ranks" in page
    assert "Rank 1 waited for others" in page


def test_a_rank_that_is_late_between_messages_is_no_straggler(start):
    source = """
        for _ in range(16):
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
            if rank == 1: lag()
            dist.barrier()
    """
    assert said(start(LAG + textwrap.dedent(source), n=2).finish(0)) == []


@pytest.mark.parametrize("place", PLACES)
def test_the_timeline_has_every_call_of_every_rank(sandbox, two_hosts, place):
    source = """
        for _ in range(2200):  # The recorder keeps 2,000.
            time.sleep(0.001)
            dist.broadcast(torch.ones(1), 0)
        if rank < 2:
            arrived = dist.barrier(async_op=True)
            open_gate("ab"[rank])
            arrived.wait()
        else:
            await_gate("a"), await_gate("b")
            time.sleep(0.5)  # The hosts' clocks are aligned only to within a round trip.
            dist.barrier()
    """
    flags = {"one host": ("-n3",), "two hosts": two_hosts}[place]
    script = sandbox.script(START + textwrap.dedent(source))
    sandbox.launch(*flags, *PRELOAD, "--trace=new/trace.json", script).finish(0)
    by_rank = [bars(sandbox.folder / "new", rank) for rank in range(3)]
    for own in by_rank:
        calls = [bar["args"]["call"] for bar in own]
        assert calls == ["broadcast(float32[1])"] * 2200 + ["barrier()"]
    first, _, late = [own[-1] for own in by_rank]
    assert first["dur"] > late["dur"]
    assert first["ts"] + first["dur"] == pytest.approx(late["ts"], abs=5)


BREAK_RECORDER = """
        if rank < 2: del torch._C._distributed_c10d._dump_fr_trace_json
        else: torch._C._distributed_c10d._dump_fr_trace = lambda *_: b"other"
"""


@pytest.mark.parametrize(
    ("setup", "env", "n"),
    [
        pytest.param(BREAK_RECORDER, {}, 4, id="broken"),
        pytest.param("", {"TORCH_FR_BUFFER_SIZE": "0"}, 2, id="off", marks=pytest.mark.slow),
        pytest.param("", {"OARLOCK_NO_WATCH": "1"}, 2, id="no-watch"),
    ],
)
def test_without_the_recorder_the_job_is_unharmed(sandbox, setup, env, n):
    source = f"""
        import torch, torch.distributed as dist
        {setup}
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank % 2 else torch.float32))
        print("done")
    """
    job = sandbox.run(source, *PRELOAD, env=env, n=n)
    assert (job.lines(1)[-1], job.err) == ("done", "")  # Some versions of Gloo print a line first.


def test_forked_children_and_an_abort_of_the_scripts_own_are_as_ever(sandbox, start):
    source = """
        import atexit, threading
        dist.barrier()
        assert threading.enumerate() == [threading.main_thread()]
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2))) == 4
        if os.fork() == 0:
            atexit._run_exitfuncs()
            os._exit(0)  # In a usual exit, Gloo would wait for threads that the child lacks.
        os.wait()
        dist.barrier()
        if rank == 1: os.abort()
        forever()
    """
    start(source, n=2).finish(134)
    assert sandbox.outcome()["failure"]["summary"].startswith("rank 1 was killed by SIGABRT")


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["late", "mismatch", "straggler"])
def test_the_scenarios_of_gpu_check_hold_on_gloo(sandbox, scenario):
    program = ROOT / "tests" / "ranks" / "torch_watching.py"
    job = sandbox.launch("-n2", *PRELOAD, "--warn-after=3", program, "gloo", scenario)
    assert WATCHING[scenario] in job.finish(0).err
