"""What oarlock makes of SLURM's variables, of scontrol's output and of its starters' errors."""

import pytest
import yaml

from oarlock.env import devices, gres, slurm
from oarlock.env.spec import make_spec
from oarlock.errors import SettingError
from oarlock.launcher.cluster import kubernetes, starters

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "1(x2)"}
BATCH = JOB | {"SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1", "SLURM_TASKS_PER_NODE": "1"}
STEP = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n1", "SLURM_STEP_TASKS_PER_NODE": "1"}
STEP |= {"SLURMD_NODENAME": "n1"}
FOUR_GPUS = {"SLURM_GPUS_ON_NODE": "4"}


@pytest.mark.parametrize(
    ("resources", "request_", "count", "options"),
    [
        ("", "", 0, ""),
        ("shard:2(0/4,2/4)", "gres/shard:2", 0, ""),
        ("gpu:2(IDX:0-1),shard:8(4/4,4/4)", "gres/shard:1", 0, ""),
        ("gpu:1g.10gb:2(IDX:3-4)", "cpu=4,gres/gpu:1g.10gb=1", 2, "--gpus=2"),
        ("gpu:2(IDX:0,2)", "gres:gpu:2", 2, "--gpus=2"),
        ("gpu:2080:3(IDX:0-2),shard:12(4/4,4/4,4/4)", "gres/gpu=1", 3, "--gpus=3"),
        ("gpu:1(IDX:0),ssd:fast(CNT:50)", "gres/gpu:1,gres/ssd:50", 1, "--gpus=1 --gres=ssd:50"),
        ("gpu:a:1(IDX:0),gpu:b:2(IDX:1-2)", "gres/gpu:3", 3, "--gpus=3"),
        ("gpu:a:1(IDX:0),gpu:b:1(IDX:1)", "gres/gpu:a,gres/gpu:b", 2, "--gpus=a:1,b:1"),
    ],
)
def test_a_step_asks_for_all_that_its_node_has(resources, request_, count, options):
    text = (
        "JobId=70 ArrayJobId=7\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:9(IDX:0-8)\n\n"
        f"JobId=7 ArrayJobId=7\n     Nodes=n[1-2] CPU_IDs=0-1,4 Mem=1 GRES={resources}\n"
        f"   TresPerNode={request_}\n"
    )
    expected = slurm.Gpus(count, tuple(options.split()))
    assert gres.parse(text, "7") == {"n1": expected, "n2": expected}


@pytest.mark.parametrize(
    ("variable", "tasks", "is_warned"),
    [
        ("SLURM_CPUS_PER_TASK", "4(x2)", False),
        ("SLURM_GPUS_PER_NODE", "4(x2)", False),
        ("SLURM_GPUS_PER_TASK", "1(x2)", False),
        ("SLURM_GPUS_PER_TASK", "1,4", True),
        ("SLURM_GPUS", "1", False),
        ("SLURM_GPUS", "1(x2)", True),
        ("SLURM_NTASKS_PER_GPU", "4(x2)", True),
    ],
)
def test_without_scontrol_a_job_runs_and_is_warned_if_it_may_lack_gpus(variable, tasks, is_warned):
    spec = make_spec([], None, JOB | {variable: "1", "SLURM_TASKS_PER_NODE": tasks}, 0)
    assert spec.cluster.starter == "slurm"
    assert ("scontrol is not on PATH" in "".join(spec.notes)) == is_warned


def test_only_the_ranks_see_the_variables_that_would_size_a_step():
    sizes = dict.fromkeys(["SLURM_MEM_PER_GPU", "SRUN_CPUS_PER_TASK", "SLURM_TRES_BIND"], "1")
    spec = make_spec([], None, JOB | sizes | FOUR_GPUS, 0)
    command = starters.srun(spec, 1, starters.Step.OVERLAPPING)
    assert not sizes.keys() & command.environ.keys()
    assert sizes.items() <= command.agent_environ.items()
    assert "SLURM_GPUS_ON_NODE" not in command.agent_environ  # Each step has its own.


def test_a_heterogeneous_job_can_stay_on_one_host():
    environ = BATCH | {"SLURM_HET_SIZE": "2", "SLURM_JOB_NODELIST_HET_GROUP_1": "n[2-3]"}
    with pytest.raises(SettingError, match="heterogeneous"):
        make_spec([], None, environ, 0)
    (note,) = make_spec([("standalone", "true")], None, environ, 0).notes
    assert "uses 1 of the 3 nodes" in note


@pytest.mark.parametrize(
    ("flags", "environ", "warning"),
    [
        ([], JOB, ""),
        ([], BATCH | FOUR_GPUS, ""),
        ([("nprocs", "8"), ("share-devices", "1")], BATCH | FOUR_GPUS, ""),
        ([("nprocs", "1")], BATCH | FOUR_GPUS | {"OARLOCK_PLANNED": ""}, ""),
        ([("standalone", "true")], JOB, "uses 0 of the 2 nodes"),
        ([("hosts", "n2")], JOB, "uses 1 of the 2 nodes"),
        ([], JOB | STEP, "uses 1 of the 2 nodes that SLURM has given it; without srun"),
        ([("nprocs", "3")], BATCH | FOUR_GPUS, "ranks on 3 of the 4 GPUs"),
        ([("devices", "0,1")], BATCH | FOUR_GPUS, "because of --devices 0,1"),
        ([("device", "cpu")], BATCH | FOUR_GPUS, "ranks on 0 of the 4 GPUs"),
        ([], BATCH | FOUR_GPUS | {"CUDA_VISIBLE_DEVICES": "1"}, "4 GPUs, but oarlock finds 1"),
        ([], BATCH | FOUR_GPUS | {"SLURM_NTASKS_PER_GPU": "2"}, "each GPU gets one rank"),
        (
            [],
            BATCH | STEP | {"SLURM_JOB_CPUS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "2"},
            "2 of the 8 CPUs",
        ),
        (
            [],
            BATCH | STEP | {"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_LOCALID": "0"},
            "4 launchers, each with its own job",
        ),
    ],
)
def test_what_is_left_unused_gets_one_warning(flags, environ, warning):
    notes = make_spec(flags, None, environ, assume_gpus=4).notes
    assert len(notes) == bool(warning)
    assert warning in "".join(notes)


def test_a_job_that_a_rank_launches_stays_on_its_node():
    step = JOB | STEP | {"SLURM_STEP_NODELIST": "n[1-2]"}
    assert make_spec([], None, step, 0).cluster.most == 2
    assert make_spec([], None, step | {"OARLOCK_PLANNED": ""}, 0).cluster is None


def test_gpus_that_cannot_be_counted_need_a_number_of_ranks(monkeypatch):
    monkeypatch.setattr(devices, "unlisted_accelerator", lambda: "/dev/kfd")
    (note,) = make_spec([], None, BATCH | FOUR_GPUS, 0).notes
    assert note.endswith("it runs 1 rank; pass -n 4")
    assert not make_spec([("nprocs", "4")], None, BATCH | FOUR_GPUS, 0).notes


def test_sruns_error_is_quoted_unless_the_agent_has_spoken():
    lines = ["srun: error: Unable to create step", "srun: Job step aborted"]
    assert starters.telling_line(lines) == lines[0]
    assert starters.telling_line(["oarlock: error: no script", *lines]).endswith("no script")
    assert starters.telling_line([]) == ""


def test_only_a_busy_ssh_server_is_tried_again():
    hung_up = "kex_exchange_identification: Connection closed by remote host"
    assert starters.was_dropped(hung_up)
    assert starters.was_dropped("Connection timed out during banner exchange")
    assert not starters.was_dropped(f"me@jump: Permission denied (publickey).\n{hung_up}")
    assert not starters.was_dropped("Access denied by pam_slurm_adopt\nConnection closed by n1")
    assert not starters.was_dropped(f"channel 0: open failed: connect failed\n{hung_up}")
    assert not starters.was_dropped("ssh: connect to host a port 22: Connection refused")


@pytest.mark.parametrize(
    ("flags", "codes"),
    [([], [143]), ([("max-restarts", "1")], [137, 143]), ([("nnodes", "1:2")], [137, 143])],
)
def test_kubernetes_replaces_a_pod_that_ran_out_of_memory_if_the_job_may_restart(flags, codes):
    text = kubernetes.render(flags, ["t.py"], image="i", name="j", secret="", gpus=0)
    _, job = yaml.safe_load_all(text)
    _, final = job["spec"]["podFailurePolicy"]["rules"]
    assert final["onExitCodes"] == {"operator": "NotIn", "values": codes}
