"""What `oarlock env` prints, and how ParallelEnv reads the same variables back."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

import oarlock
from oarlock.env.spec import make_spec
from oarlock.views.env import show

# A shell or rich would change this text, or run part of it, if it were not quoted properly.
HOSTILE = "a b 'c' \"d\" $(touch hacked) `touch hacked` [bold]x[/bold] \\ ; é\nsecond"


def test_it_starts_nothing_and_matches_what_ranks_get(sandbox):
    flags = "-n", "2", "--job-id", "same", "--log-dir", "logs"
    sandbox.script("open('started', 'w')")
    answer = json.loads(sandbox.oarlock("env", "--json", *flags, "job.py").out)
    assert not {"started", "logs"} & set(os.listdir(sandbox.folder))
    host = os.uname().nodename
    assert [(rank["rank"], rank["host"]) for rank in answer["ranks"]] == [(0, host), (1, host)]

    job = sandbox.run("import json; print(json.dumps(dict(os.environ)))", *flags)
    real = json.loads(job.lines(1)[0])
    differing = {name for name, value in answer["ranks"][1]["env"].items() if real[name] != value}
    # Free ports differ from one launch to the next, and so do the checksums that cover them.
    assert differing <= {
        "MASTER_PORT",
        "PADDLE_MASTER",
        "PADDLE_CURRENT_ENDPOINT",
        "PADDLE_TRAINER_ENDPOINTS",
        "JAX_COORDINATOR_ADDRESS",
        "JAX_COORDINATOR_BIND_ADDRESS",
        "OARLOCK_PLANNED",
    }


def test_the_table_shows_shared_values_once_and_no_markup(sandbox):
    text = sandbox.call("env", "-n", "4", "--env", "NOTE=[bold]x[/bold] :smile:").out
    assert text.count("MASTER_ADDR") == text.count("PADDLE_TRAINER_ID") == 1
    assert "[bold]x[/bold] :smile:" in text


def test_explain_says_where_values_come_from(sandbox):
    environ = {"CUDA_VISIBLE_DEVICES": "0,2,-1,1", "PET_MAX_RESTARTS": "2", "OMP_NUM_THREADS": "3"}
    lines = sandbox.call("env", "--explain", "--assume-gpus", "4", env=environ).out.splitlines()
    rows = {line.split()[0]: line for line in lines if line}
    assert "'0,2,-1,1': 2 GPUs, as the list ends at '-1'" in rows["CUDA_VISIBLE_DEVICES"]
    assert "PET_MAX_RESTARTS=2" in rows["TORCHELASTIC_MAX_RESTARTS"]
    assert "your own value" in rows["OMP_NUM_THREADS"]


@pytest.mark.parametrize("extra", [[], ["--explain"]])
def test_export_survives_a_shell(sandbox, extra):
    stale = {"FLAGS_selected_gpus": "3"}
    flags = "-n", "2", "--rank", "1", "--export", "--env", f"NOTE={HOSTILE}", *extra
    lines = sandbox.call("env", *flags, env=stale).out
    show = 'printf "%s|%s|%s" "$RANK" "$NOTE" "${FLAGS_selected_gpus-unset}"'
    shell = sandbox.popen(["sh", "-c", lines + show], env=stale).finish(0)
    assert shell.out == f"1|{HOSTILE}|unset"
    assert not (sandbox.folder / "hacked").exists()


@pytest.mark.heavy
def test_ranks_that_are_started_by_hand_from_exports_find_each_other(sandbox):
    sandbox.script("import numpy, oarlock; print(oarlock.init().all_reduce(numpy.ones(1)))")
    flags = "-n", 2, "--start-port", 6070, "--job-id", sandbox.sockets.name
    jobs = []
    for rank in range(2):
        exports = sandbox.call("env", *flags, "--export", "--rank", rank).out
        jobs.append(sandbox.popen(["sh", "-c", f"{exports}{sys.executable} job.py"]))
    assert [job.finish(0).out for job in jobs] == ["[2.]\n"] * 2


def test_export_needs_one_rank(sandbox):
    assert "--rank N" in sandbox.call("env", "-n", "2", "--export", code=2).err
    assert "ranks 0 to 1" in sandbox.call("env", "-n", "2", "--rank", "2", code=2).err


def test_parallel_env_reads_the_variables_back(sandbox):
    source = """
        import oarlock
        env = oarlock.ParallelEnv()
        print(env.rank, env.world_size, env.local_rank, env.device_type, env.device_id, env.attempt)
        print(env.current_endpoint == env.trainer_endpoints[env.rank], env.nranks, env.dev_id)
    """
    job = sandbox.run(source, env={"XPU_VISIBLE_DEVICES": "5,6"})
    assert job.lines(1) == ["1 2 1 xpu 1 0", "True 2 1"]


def test_parallel_env_outside_a_job(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    place = oarlock.ParallelEnv()
    assert (place.rank, place.world_size, place.device_type, place.device_id) == (0, 1, "cpu", 0)
    os.environ["RANK"] = "first"
    with pytest.raises(ValueError, match="RANK='first' is not a whole number"):
        oarlock.ParallelEnv()


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [({}, (3, 5, 1, 3, 1)), ({"RANK": "1", "WORLD_SIZE": "2"}, (1, 2, 1, 2, 0))],
)
def test_sruns_numbers_count_unless_it_started_another_launcher(monkeypatch, launcher, expected):
    srun = {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_TASKS_PER_NODE": "2,3",
        "SLURM_NODEID": "1",
        "SLURM_PROCID": "3",
        "SLURM_LOCALID": "1",
    }
    monkeypatch.setattr(os, "environ", srun | launcher)
    place = oarlock.ParallelEnv()
    found = (place.rank, place.world_size, place.local_rank, place.local_size, place.node_rank)
    assert found == expected


def test_json_is_one_document_that_is_written_a_rank_at_a_time(monkeypatch):
    pieces = []
    monkeypatch.setattr(sys, "stdout", SimpleNamespace(write=pieces.append))
    flags = {"device": "cpu", "nprocs": "2", "nnodes": "10", "master": "localhost"}
    show(make_spec(flags.items(), None, {}), None, explain=True, as_json=True, export=False)
    text = "".join(pieces)
    assert text == json.dumps(json.loads(text), indent=2) + "\n"
    assert len(json.loads(text)["ranks"]) == 20
    assert max(map(len, pieces)) < len(text) / 15
