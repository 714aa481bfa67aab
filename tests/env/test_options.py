"""Checks how flags and variables become settings, and what a user is told about a bad one."""

import re
import sys

import pytest
from harness import ROOT

from oarlock.env.settings import FLAGS
from oarlock.env.spec import STDERR, STDOUT, make_spec

LEAVES_A_FILE = "open('started', 'w')"


def spec_of(flags, environ=(), gpus=0):
    """Return the Spec for flags that are written as in "nprocs=2 device=cpu"."""
    pairs = [flag.split("=", 1) for flag in flags.split()]
    return make_spec(pairs, None, dict(environ), assume_gpus=gpus)


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ("nprocs=0", ValueError, "-n 0: expected a whole number from 1 to 1024"),
        ("nprocs=1025", ValueError, "-n 1025: expected a whole number from 1 to 1024"),
        ("nprocs=two", ValueError, "-n two: expected a whole number"),
        ("nprocs=5", RuntimeError, "-n 5 asks for more ranks.*4 GPUs.*use -n 4, --share-devices"),
        ("devices=0,9", ValueError, "9 is not a visible device; choose from 0,1,2,3"),
        ("devices=1,1", ValueError, "device 1 is listed twice"),
        ("devices=0,,1", ValueError, "separated by commas"),
        ("devices=0,1 nprocs=3", ValueError, "-n 3 disagrees with --devices 0,1.*--share-devices"),
        ("devices=0,1 nprocs=1", ValueError, "-n 1 disagrees with --devices 0,1"),
        ("devices=0,1 device=cpu", ValueError, "for ranks on CPU, use -n 2"),
        ("device=gpuu", ValueError, "did you mean gpu"),
        ("device=cuda:0", ValueError, "use --devices"),
        ("device=mlu", RuntimeError, "no MLU is visible.*MLU_VISIBLE_DEVICES"),
        ("nprocs=2 nproc-per-node=3", ValueError, "--nproc-per-node 3 disagrees with -n 2"),
        ("env=NOVALUE", ValueError, "expected KEY=VALUE"),
        ("env=MASTER_PORT=1", ValueError, "use --master-port"),
        ("show-ranks=4", ValueError, "there is no rank 4"),
        ("show-ranks=3-1", ValueError, "expected ranks such as"),
        ("grace=-1", ValueError, "expected a duration"),
        ("grace=1.2.3", ValueError, "expected a duration"),
        ("stall-timeout=0", ValueError, "leave it out"),
        ("master-port=70000", ValueError, "from 0 to 65535"),
        ("master=etcd://host:2379", ValueError, "needs no etcd"),
        ("nnodes=2", ValueError, "--nnodes 2: the hosts need a place to meet"),
        ("nnodes=3:2", ValueError, "expected N or MIN:MAX"),
        ("nnodes=2 master=a node-rank=2", ValueError, "node 2 of 2 hosts"),
        ("node-rank=1", ValueError, "the job has one host; pass --nnodes"),
        ("ips=127.0.0.1,127.0.0.2", ValueError, "several of the addresses.*--host"),
        ("hosts=a,b nnodes=3", ValueError, "only 2 hosts"),
        ("hosts=a,b node-rank=1", ValueError, "is about one host"),
        ("hosts=-oProxyCommand=x", ValueError, "expected HOST"),
        ("env=OARLOCK_TOKEN=x", ValueError, "export it instead"),
        ("rdzv-conf=join_timeout", ValueError, "expected KEY=VALUE pairs"),
        ("rdzv-backend=c1od", ValueError, "expected static or c10d"),
        ("rdzv-backend=etcd nnodes=2 rdzv-endpoint=a:2379", ValueError, "needs no etcd"),
        ("standalone=true nnodes=2", ValueError, "--nnodes 2 disagrees with --standalone"),
        ("heter-worker-num=2", ValueError, "only --server-num servers and -n trainers"),
        ("server-num=0", ValueError, "from 1 to 1024"),
        ("server-num=2 run-mode=collective", ValueError, "disagrees with --run-mode"),
        ("server-num=2 servers=a:1", ValueError, "disagrees with --servers, which lists 1"),
        ("servers=a:1,a:1", ValueError, "listed twice"),
        ("servers=a:1 trainers=a:1", ValueError, "both a trainer and a server"),
        ("backend=xccl", ValueError, "--device mlu or --device npu"),
        ("env=OARLOCK_JOB_ID=x", ValueError, "use --job-id"),
        ("master-addr=999.1.1.1", ValueError, "not a valid IP address"),
        ("tee=4", ValueError, "expected 0 to 3"),
    ],
)
def test_a_bad_option_is_named_with_its_fix(flags, error, message):
    with pytest.raises(error, match=message):
        spec_of(flags, gpus=4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "0", "job.py"], "-n 0: expected"),
        (["--log-dirr", "x", "job.py"], "--log-dir"),
        (["-map-by", "node", "job.py"], "-map-by is a flag of mpirun's"),
        (["jbo.py"], "did you mean job.py"),
        (["no-such-program"], "neither a file nor a program"),
        (["-m", "no_such_module"], "has no module 'no_such_module'"),
        (["-m", "job.py"], "drop -m"),
        (["plain.sh"], "chmod +x"),
        ([], "nothing to run"),
        (["--log-dir", "job.py/logs", "job.py"], "cannot write logs to"),
        (["--auto_tuner_json=a", "job.py"], "--auto-tuner-json a: oarlock does not search"),
    ],
)
@pytest.mark.heavy_after(2)
def test_a_refused_command_starts_nothing(sandbox, words, message):
    sandbox.script(LEAVES_A_FILE)
    (sandbox.folder / "plain.sh").write_text("touch started")
    job = sandbox.oarlock("launch", *words, code=2)
    assert message in job.err
    assert "Traceback" not in job.err
    assert not (sandbox.folder / "started").exists()


@pytest.mark.parametrize(
    "line",
    [
        "--standalone --nnodes=1 --nproc-per-node=2 --max-restarts 3 --rdzv-id=run",
        "--nnodes 1:1 --nproc_per_node 2 --node_rank 0 --master_addr localhost --master_port 0 --max_restarts=3 --rdzv_id run",
        "--nnode=1 --nproc 2 --rdzv_backend c10d --rdzv_endpoint localhost:0 --max_res 3 --rdzv-id run --use_env --local-ranks-filter=",
        "--nproc_per_node=2 --run_mode collective --job_id run --max_restart 3 --ips 127.0.0.1 --rank -1 --backend gloo",
    ],
)
def test_other_launchers_command_lines_work(sandbox, line):
    ranks = sandbox.planned(*line.split())
    names = "WORLD_SIZE", "TORCHELASTIC_MAX_RESTARTS", "OARLOCK_JOB_ID", "MASTER_ADDR"
    assert [ranks[1][name] for name in names] == ["2", "3", "run", "127.0.0.1"]


def test_a_flag_beats_its_variables_and_ours_beat_the_others():
    environ = {"PET_NPROC_PER_NODE": "4", "PET_MAX_RESTARTS": "5", "PADDLE_JOB_ID": "p"}
    assert spec_of("", environ).host.nprocs == 4
    assert spec_of("", environ | {"OARLOCK_NPROCS": "3"}).host.nprocs == 3
    spec = spec_of("nprocs=2", environ | {"OARLOCK_NPROCS": "nonsense"})
    assert (spec.host.nprocs, spec.max_restarts, spec.job_id) == (2, 5, "p")


def test_a_variable_is_refused_by_name_like_its_flag():
    with pytest.raises(ValueError, match="PET_NNODES=2: the hosts need a place"):
        spec_of("", {"PET_NNODES": "2"})
    assert spec_of("nnodes=1", {"PET_NNODES": "2"}).host.nprocs == 1


def test_torchruns_words_for_a_count():
    assert spec_of("nproc-per-node=gpu", gpus=3).host.nprocs == 3
    on_cpu = spec_of("nproc-per-node=cpu", gpus=3).host
    assert (on_cpu.inventory.kind.name, on_cpu.nprocs) == ("cpu", on_cpu.usable_cores)


def test_redirects_hide_streams_unless_they_are_teed():
    spec = spec_of("nprocs=2 redirects=3 tee=0:1")
    assert spec.shows(rank=0, local=0, stream=STDOUT)
    assert not spec.shows(rank=0, local=0, stream=STDERR)
    assert not spec.shows(rank=1, local=1, stream=STDOUT)
    assert not spec.shows(rank=1, local=1, stream=STDERR)
    assert spec.log_dir


def test_durations_take_units():
    spec = spec_of("grace=1.5m stall-timeout=2h exit-timeout=30")
    assert (spec.grace, spec.stall_timeout, spec.exit_timeout) == (90, 7200, 30)


def test_python_exec_chooses_the_interpreter():
    assert make_spec([], [__file__], {"PYTHON_EXEC": "/bin/sh"}, 0).command[0] == "/bin/sh"
    assert make_spec([], [__file__], {}, 0).command[0] == sys.executable


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md")).replace("_", "-")
    assert {each.flag for each in FLAGS.values()} <= set(re.findall(r"\B-[A-Za-z-]+", manual))


def test_variables_fill_in_only_what_the_flags_leave_open():
    assert spec_of("device=cpu nprocs=2", {"PADDLE_DEVICES": "0,1"}, gpus=2).host.nprocs == 2
    assert spec_of("master-addr=localhost", {"PET_RDZV_ENDPOINT": "localhost:99"}).master_port == 99
    assert spec_of("host=b", {"DISTRIBUTED_TRAINER_ENDPOINTS": "a:1,b:1"}).cluster.node == 1


def test_device_with_numbers_is_paddles_abbreviation():
    assert spec_of("device=1,2", gpus=4).host.nprocs == 2


def test_a_script_here_comes_before_a_program_on_the_path(sandbox):
    sandbox.script("print('mine')", "test")
    assert sandbox.oarlock("launch", "test").lines(0) == ["mine"]


def test_auto_is_refused_beside_an_accelerator_that_cannot_be_counted(monkeypatch):
    monkeypatch.setattr("oarlock.env.devices.unlisted_accelerator", lambda: "/dev/kfd")
    with pytest.raises(RuntimeError, match=r"auto: .* cannot count \(/dev/kfd\); give the number"):
        spec_of("nproc-per-node=auto")
    assert spec_of("nproc-per-node=auto", gpus=3).host.nprocs == 3
    assert spec_of("nproc-per-node=8").host.nprocs == 8
    on_cpu = spec_of("nproc-per-node=auto device=cpu").host
    assert on_cpu.nprocs == on_cpu.usable_cores


def test_torchruns_meaning_of_xpu_gets_advice():
    with pytest.raises(RuntimeError, match="for Intel's GPUs, give only -n"):
        spec_of("nproc-per-node=xpu")
