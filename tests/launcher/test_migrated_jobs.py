"""Runs jobs as they were written for other launchers. tests/env/test_migration.py has the rules."""

import importlib.util
import signal
import sys
import venv

import pytest
from harness import NEVER, set_constant

heavy = pytest.mark.heavy
INNER = "$PY -m oarlock launch job.py"
# Each inner job lives until both have started, so that the outer agent can look at both.
MEET = """
    open_gate(sys.argv[1])
    await_gate("a")
    await_gate("b")
"""


def needs(module):
    missing = not importlib.util.find_spec(module)
    skip = pytest.mark.skipif(missing, reason="run make test-all")
    return lambda test: pytest.mark.peers(pytest.mark.timeout(240)(skip(test)))


@pytest.fixture
def node(sandbox):
    """Return a function that starts one of two launchers that meet by c10d."""
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"
    common = "--nnodes=2", "--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{sandbox.port()}"
    return lambda *flags, **options: sandbox.launch(*common, *flags, "job.py", **options)


@pytest.mark.parametrize("node_rank", [0, 1])
@heavy
def test_with_c10d_all_nodes_may_have_one_node_rank(sandbox, node, node_rank):
    sandbox.script('print("rank", rank, "of", os.environ["WORLD_SIZE"])')
    jobs = [node("--node_rank", node_rank) for _ in range(2)]
    output = "".join(job.finish(0).out for job in jobs)
    assert "rank 0 of 2" in output
    assert "rank 1 of 2" in output


@heavy
def test_is_host_chooses_the_master(sandbox, node):
    sandbox.script("print(rank)")
    talkative = set_constant("oarlock.launcher.cluster.hub_client._FIRST_NOTICE", 0.2)
    guest = node("--rdzv_conf=is_host=0", setup=talkative).expect("waiting for the master")
    host = node("--rdzv_conf=is_host=1")
    assert host.finish(0).lines(0) == ["0"]
    assert guest.finish(0).lines(1) == ["1"]


@heavy
def test_last_call_timeout_ends_the_wait_for_more_hosts(sandbox, node):
    sandbox.script('print(os.environ["WORLD_SIZE"])')
    patient = set_constant("oarlock.rendezvous.hub.state.WAIT_FOR_MORE", NEVER)
    job = node("--nnodes=1:2", "--rdzv_conf=last_call_timeout=0.1", setup=patient)
    assert job.finish(0).lines(0) == ["1"]


@heavy
def test_a_master_on_loopback_says_that_others_cannot_reach_it(sandbox, node):
    sandbox.script("")
    node().expect("no other machine can reach 127.0.0.1").signal(signal.SIGTERM).finish(143)


def test_a_note_is_shown_once(sandbox):
    job = sandbox.run("", "--monitor_interval=5", "--numa_binding=node")
    (line,) = job.err.splitlines()
    assert line.startswith("oarlock: note: --numa-binding node")


@heavy
def test_a_launcher_inside_a_wrapper_gets_one_warning(sandbox):
    job = sandbox.run(MEET, wrapper=f"gates=(a b); {INNER} ${{gates[$RANK]}}; true")
    assert job.err.count("each rank runs oarlock launch") == 1


@heavy
def test_a_launcher_on_one_rank_gets_no_warning(sandbox):
    wrapper = f"if [ $RANK = 0 ]; then {INNER} a; else $PY job.py b; fi"
    assert sandbox.run(MEET, wrapper=wrapper).err == ""


def test_a_failed_import_names_the_python_and_the_active_one(sandbox):
    venv.create(sandbox.folder / "active", symlinks=True)
    active = {"VIRTUAL_ENV": str(sandbox.folder / "active")}
    report = sandbox.run("import absent", n=1, code=1, env=active).report
    assert f"It ran on {sys.executable}." in report
    assert f"PYTHON_EXEC={sandbox.folder}/active/bin/python" in report


@heavy
def test_a_wrappers_python_is_named_too(sandbox):
    venv.create(sandbox.folder / "other", symlinks=True)
    job = sandbox.run("import absent", n=1, code=1, wrapper="other/bin/python job.py; exit $?")
    assert f"It ran on {sandbox.folder}/other/bin/python." in job.report
    assert "PYTHON_EXEC" not in job.report


@heavy
def test_other_errors_do_not_name_the_python(sandbox):
    assert "It ran on" not in sandbox.run("1 / 0", n=1, code=1).report


@needs("accelerate")
@pytest.mark.parametrize(("flags", "size"), [([], 1), (["--cpu"], 2)])
@pytest.mark.slow_after(1)
def test_accelerate_gets_a_warning_exactly_if_it_makes_copies(sandbox, flags, size):
    sandbox.script("import accelerate; print(accelerate.Accelerator().num_processes)")
    sandbox.environ["HF_HOME"] = str(sandbox.folder)
    sandbox.patience = 200
    job = sandbox.launch("-n", 2, "-m", "accelerate.commands.launch", *flags, "job.py").finish(0)
    assert job.lines(1) == [str(size)]
    assert ("unconnected copies" in job.err) == (size == 1)


PADDLES_SUM = """
    import numpy as np, paddle
    from paddle.distributed import fleet
    paddle.enable_static()
    fleet.init()
    if fleet.is_worker():
        total = fleet.util.all_reduce(np.array([rank + 1]), "sum")
        print("result", total, fleet.util.all_gather(rank))
"""


@needs("paddle")
@pytest.mark.slow
def test_real_paddles_trainers_communicate(sandbox):
    sandbox.patience = 200
    job = sandbox.run(PADDLES_SUM, "--server_num=1")
    assert "result [3] [0, 1]" in job.lines(0)
    assert "result [3] [0, 1]" in job.lines(1)


@needs("paddle")
def test_real_paddles_trainers_find_a_server_on_another_host(sandbox, node):
    sandbox.patience = 200
    sandbox.script(PADDLES_SUM)
    trainers = node("--node_rank=0", "--trainer_num=2", "--server_num=0")
    server = node("--node_rank=1", "--trainer_num=0", "--server_num=1", "--host=127.0.0.2")
    assert "result [3] [0, 1]" in trainers.finish(0).lines(1)
    server.finish(0)
