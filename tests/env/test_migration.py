"""Checks what becomes of command lines that were written for torchrun or Paddle's launcher."""

import socket

import pytest

from oarlock import cli
from oarlock.env import inner_launchers, ports
from oarlock.env.preview import preview
from oarlock.env.spec import make_spec

C10D = "nnodes=2 rdzv-backend=c10d rdzv-endpoint=a:7 "
SRUN_ON_NODE_1 = {
    "SLURM_JOB_ID": "5",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "a,b",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "1",
}


def spec_of(flags, environ=(), gpus=0):
    """Return the Spec for flags that are written as in "nprocs=2 device=cpu"."""
    pairs = [flag.split("=", 1) for flag in flags.split()]
    return make_spec(pairs, None, dict(environ), assume_gpus=gpus)


def variables_of(flags, environ=()):
    _, ranks = preview(spec_of(flags, environ))
    return [rank.env for rank in ranks]


@pytest.mark.parametrize(
    ("flag", "notes"),
    [
        ("monitor-interval=0.5", 0),
        ("start-method=fork", 0),
        ("signals-to-handle=SIGTERM,SIGUSR1", 0),
        ("rdzv-conf=read_timeout=60,is_host=1", 0),
        ("rdzv-backend=etcd", 0),
        ("rdzv-id=", 0),
        ("log-dir=/dev/null", 0),
        ("local-ranks-filter=0,7", 0),
        ("log-level=DEBUG", 0),
        ("log-level=10", 0),
        ("legacy=true", 0),
        ("gloo-port=6767", 0),
        ("elastic-level=-1", 0),
        ("signals-to-handle=SIGALRM", 1),
        ("rdzv-conf=close_timeout=5,keep_alive_interval=9", 1),
        ("numa-binding=node", 1),
        ("exit-barrier-timeout=3600", 1),
        ("log-line-prefix-template=${rank}:", 1),
        ("duplicate-stdout-filters=loss", 1),
        ("elastic-level=1", 1),
        ("sort-ip=true", 1),
    ],
)
def test_a_harmless_flag_gets_one_note_at_most(flag, notes):
    spec = spec_of(f"nprocs=2 {flag}")
    assert (spec.host.nprocs, spec.cluster, spec.log_dir) == (2, None, None)
    assert len(spec.notes) == notes


def test_the_keys_of_rdzv_conf_take_effect():
    spec = spec_of(C10D + "rdzv-conf=join_timeout=30,last_call_timeout=2,is_host=false")
    assert (spec.join_timeout, spec.last_call, spec.cluster.may_host) == (30, 2, False)
    assert spec_of(C10D + "rdzv-conf=read_timeout=900").join_timeout == 900
    assert spec_of(C10D + "rdzv-conf=read_timeout=9").join_timeout == 600
    assert spec_of(C10D + "join-timeout=8 rdzv-conf=timeout=900").join_timeout == 8


def test_with_c10d_no_node_rank_is_wrong():
    assert spec_of(C10D + "node-rank=5").cluster.node is None
    assert spec_of(C10D + "node-rank=1").cluster.may_host
    assert spec_of(C10D + "node-rank=0", SRUN_ON_NODE_1).cluster.node == 1
    assert spec_of("rdzv-backend=c10d node-rank=3").cluster is None


def test_the_endpoint_overrides_the_master():
    cluster = spec_of(C10D + "master-addr=b master-port=8").cluster
    assert (cluster.master, cluster.port) == ("a", 7)


def test_standalone_overrides_the_rendezvous():
    flags = "standalone=true nnodes=1:4 rdzv-endpoint=far:7 master-addr=away node-rank=2"
    spec = spec_of(flags)
    assert (spec.cluster, spec.master_addr, spec.master_port) == (None, "127.0.0.1", None)


@pytest.mark.parametrize(
    "flags", ["standalone=true master-port=", "rdzv-backend=c10d rdzv-endpoint=localhost:"]
)
def test_a_busy_port_that_torchrun_would_not_need_is_replaced(flags):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        busy = other_program.getsockname()[1]
        with ports.reserved(spec_of(f"{flags}{busy}")) as chosen:
            assert chosen.master not in (0, busy)


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("--nnodes 2 --master a:7 --nproc_per_node 2 --rank 1", True),
        ("--nnodes 2 --master a:7 --nproc_per_node 1 --rank 1", False),
        ("--nnodes 2 --master a:7 --nproc_per_node 2 --rank 3", False),
        ("--nnodes 2 --master a:7 --nproc_per_node 2 --rank -1", False),
        ("--nproc_per_node 2 --rank 1", False),
    ],
)
def test_env_warns_if_paddles_rank_means_another_host(flags, warns, capsys):
    assert cli.main(["env", "--device=cpu", *flags.split()]) == 0
    assert ("use --node-rank 1" in capsys.readouterr().err) == warns


def test_all_processes_of_a_job_with_servers_get_one_meeting_place_for_gloo():
    everyone = variables_of("server-num=2 trainer-num=2")
    assert {(env["PADDLE_WITH_GLOO"], env["PADDLE_GLOO_RENDEZVOUS"]) for env in everyone} == {
        ("1", "3")
    }
    (place,) = {env["PADDLE_GLOO_HTTP_ENDPOINT"] for env in everyone}
    assert place.partition(":")[2] not in {"0", *(env["PADDLE_PORT"] for env in everyone)}
    assert "PADDLE_WITH_GLOO" not in variables_of("nprocs=2")[0]


def test_the_user_can_change_gloos_variables():
    env = variables_of("server-num=1 with-gloo=2 gloo-port=6767", {"PADDLE_WITH_GLOO": "0"})[0]
    assert (env["PADDLE_WITH_GLOO"], env["PADDLE_GLOO_HTTP_ENDPOINT"]) == ("2", "127.0.0.1:6767")
    assert variables_of("server-num=1", {"PADDLE_WITH_GLOO": "0"})[0]["PADDLE_WITH_GLOO"] == "0"


def test_rpc_mode_has_its_own_variables():
    first, second = variables_of("run-mode=rpc nprocs=2")
    assert first["PADDLE_MASTER_ENDPOINT"] == second["PADDLE_MASTER_ENDPOINT"]
    assert first["PADDLE_WORKER_ENDPOINT"] != second["PADDLE_WORKER_ENDPOINT"]


def launcher_in(command, environ=(), gpus=0):
    host = spec_of("", gpus=gpus).host._replace(surely_cpu=not gpus)
    environ = {"HF_HOME": "/nonexistent", **dict(environ)}
    return inner_launchers.unconnected_by(command.split(), environ, host)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/env/bin/accelerate launch x.py", "accelerate launch"),
        ("accelerate launch x.py --cpu", "accelerate launch"),
        ("python /env/bin/torchrun --nnodes=1 x.py --nnodes 2", "torchrun"),
        ("python3.12 -u -X dev -m torch.distributed.run x.py", "torchrun"),
        ("python -m paddle.distributed.launch x.py", "paddle.distributed.launch"),
        ("deepspeed --num_gpus 2 x.py", "deepspeed"),
        ("mpirun -n 2 ./app", "mpirun"),
        ("python -m oarlock launch x.py", "oarlock launch"),
        ("python x.py torchrun", ""),
        ("python torchrun.py", ""),
        ("python -c torchrun", ""),
        ("python", ""),
        ("echo mpirun", ""),
        ("mpirun --version", ""),
        ("oarlock env", ""),
        ("accelerate env", ""),
        ("accelerate launch --cpu x.py", ""),
        ("torchrun --nnodes 2 --rdzv-backend c10d x.py", ""),
        ("accelerate launch --num_machines=2 x.py", ""),
    ],
)
def test_a_launcher_that_makes_copies_is_recognised(command, name):
    assert launcher_in(command) == name


def test_a_launcher_may_learn_of_its_other_nodes_from_a_variable():
    assert not launcher_in("torchrun x.py", {"PET_NNODES": "2"})
    assert not launcher_in("fleetrun x.py", {"PADDLE_NNODES": "2"})


def test_accelerate_makes_copies_only_if_it_does_not_pass_the_rank_on(tmp_path):
    assert launcher_in("accelerate launch x.py", gpus=2)
    assert not launcher_in("accelerate launch --num_processes 1 x.py", gpus=2)
    config = tmp_path / "config.yaml"
    config.write_text("distributed_type: 'NO'\nuse_cpu: true\n")
    assert not launcher_in(f"accelerate launch --config_file {config} x.py")
    config.write_text("distributed_type: 'NO'\nuse_cpu: false\n")
    assert launcher_in(f"accelerate launch --config_file {config} x.py")


@pytest.mark.parametrize(
    ("flags", "notes"),
    [("-n 2", 1), ("-n 1", 0), ("--hosts a:2", 1), ("-n 1 --nnodes 2 --master a", 1)],
)
def test_only_a_job_of_several_ranks_is_warned_of_copies(flags, notes, capsys):
    words = ["env", "--device=cpu", *flags.split(), "-m", "oarlock", "launch", "x.py"]
    assert cli.main(words) == 0
    assert capsys.readouterr().err.count("unconnected copies") == notes
