"""Checks the variables that `plan` gives each rank. Nothing here starts a process."""

import pytest

from oarlock.env.plan import numbering, plan
from oarlock.env.ports import Ports
from oarlock.env.rank_id import RankId, name_ranks
from oarlock.env.spec import make_spec


def planned(flags=(), environ=(), gpus=0, attempt=0, **host):
    """Return each rank's whole environment. `host` replaces fields of this host's Member."""
    spec = make_spec(dict(flags).items(), None, dict(environ), assume_gpus=gpus)
    member = spec.host._replace(**host)
    ports = Ports(1, 2, 3, tuple(range(10, 10 + member.nprocs)))
    return [{**spec.environ, **rank.env} for rank in plan(spec, [member], ports, attempt)]


def test_a_rank_gets_every_frameworks_variables():
    rank = planned({"nprocs": "3", "job-id": "run"}, attempt=2)[1]
    expected = {
        "RANK": "1",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "3",
        "LOCAL_WORLD_SIZE": "3",
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
        "TORCHELASTIC_RUN_ID": "run",
        "TORCHELASTIC_RESTART_COUNT": "2",
        "OARLOCK_ATTEMPT": "2",
        "PADDLE_TRAINER_ID": "1",
        "PADDLE_TRAINERS_NUM": "3",
        "PADDLE_MASTER": "127.0.0.1:2",
        "PADDLE_CURRENT_ENDPOINT": "127.0.0.1:11",
        "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:10,127.0.0.1:11,127.0.0.1:12",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "JAX_COORDINATOR_ADDRESS": "127.0.0.1:3",
    }
    assert {name: rank[name] for name in expected} == expected


def test_hosts_may_differ_in_their_number_of_ranks():
    spec = make_spec([("nprocs", "2")], None, {}, assume_gpus=0)
    other = spec.host._replace(name="other", address="::1", nprocs=1)
    arguments = spec, [spec.host, other], Ports(1, 2, 3, (10, 11, 12)), 0
    last = plan(*arguments)[2]
    assert plan(*arguments) == plan(*arguments)
    assert last.host == "other"
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "PADDLE_CURRENT_ENDPOINT"
    assert [last.env[name] for name in names] == ["2", "0", "3", "1", "[::1]:12"]


@pytest.mark.parametrize(
    ("mask", "selector", "backend"),
    [
        ("MLU_VISIBLE_DEVICES", "FLAGS_selected_mlus", "xccl"),
        ("XPU_VISIBLE_DEVICES", "FLAGS_selected_xpus", "bkcl"),
        ("ASCEND_RT_VISIBLE_DEVICES", "FLAGS_selected_npus", "xccl"),
    ],
)
def test_other_accelerators_are_listed_by_their_mask(mask, selector, backend):
    ranks = planned(environ={mask: "4, 6"})
    assert [(rank[mask], rank[selector]) for rank in ranks] == [("4,6", "0"), ("4,6", "1")]
    assert ranks[0]["PADDLE_DISTRI_BACKEND"] == backend


def test_gpus_come_first_unless_another_kind_is_chosen():
    environ = {"XPU_VISIBLE_DEVICES": "0"}
    assert len(planned(environ=environ, gpus=4)) == 4
    assert planned({"device": "xpu"}, environ, gpus=4)[0]["FLAGS_selected_xpus"] == "0"
    assert planned({"device": "cpu"}, environ, gpus=4)[0]["ACCELERATE_USE_CPU"] == "true"


def test_devices_are_chosen_from_within_the_mask():
    ranks = planned({"gpus": "3,1"}, {"CUDA_VISIBLE_DEVICES": "1,2,3"}, gpus=4)
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["3,1", "3,1"]


def test_a_mask_given_with_env_shapes_the_plan():
    assert len(planned({"env": "CUDA_VISIBLE_DEVICES=2,3"}, gpus=4)) == 2


def test_shared_devices_are_assigned_round_robin():
    ranks = planned({"nprocs": "3", "share-devices": "true"}, gpus=2)
    assert [rank["FLAGS_selected_gpus"] for rank in ranks] == ["0", "1", "0"]


def test_a_virtual_local_rank_sees_one_device():
    ranks = planned({"virtual-local-rank": "true"}, gpus=2)
    assert [(r["LOCAL_RANK"], r["CUDA_VISIBLE_DEVICES"]) for r in ranks] == [("0", "0"), ("0", "1")]


def test_accelerate_is_not_sent_to_cpu_beside_an_accelerator_that_we_cannot_list():
    assert "ACCELERATE_USE_CPU" not in planned(surely_cpu=False)[0]


@pytest.mark.parametrize(
    ("cores", "quota", "environ", "threads"),
    [
        (4, None, {}, "2"),
        (4, 2.0, {}, "1"),
        (64, 9.5, {}, "4"),
        (1, 0.5, {}, "1"),
        (4, None, {"OMP_NUM_THREADS": "7"}, "7"),
    ],
)
def test_threads_follow_affinity_and_quota(cores, quota, environ, threads):
    ranks = planned({"nprocs": "2"}, environ, cores=cores, quota=quota)
    assert ranks[0]["OMP_NUM_THREADS"] == threads


def test_an_outer_jobs_variables_are_neither_kept_nor_read_as_settings():
    outer = planned({"nprocs": "4", "log-dir": "/x", "job-id": "outer"}, gpus=4, cores=64)[3]
    (inner,) = planned({"device": "cpu"}, outer, cores=4)
    assert (inner["RANK"], inner["WORLD_SIZE"], inner["OMP_NUM_THREADS"]) == ("0", "1", "4")
    assert inner["OARLOCK_JOB_ID"] != "outer"
    assert not {"FLAGS_selected_gpus", "PADDLE_LOG_DIR", "JAX_LOCAL_DEVICE_IDS"} & inner.keys()


def test_a_nested_job_drops_the_nccl_host_that_sharing_made_up_but_not_the_users():
    outer = planned({"nprocs": "2", "share-devices": "true"}, gpus=1)[1]
    assert "NCCL_HOSTID" in outer
    assert "NCCL_HOSTID" not in planned(environ=outer, gpus=1)[0]
    assert planned(environ=outer | {"NCCL_HOSTID": "mine"}, gpus=1)[0]["NCCL_HOSTID"] == "mine"


def test_what_an_outer_rank_changed_is_its_own():
    outer = planned(cores=64)[0] | {"OMP_NUM_THREADS": "3"}
    assert planned(environ=outer)[0]["OMP_NUM_THREADS"] == "3"


def test_other_launchers_variables_are_replaced():
    stale = {
        "RANK": "7",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_ERROR_FILE": "/gone",
        "PADDLE_CURRENT_ENDPOINT": "elsewhere:1",
        "PADDLE_MASTER": "elsewhere:2",
        "PADDLE_NNODES": "4",
    }
    rank = planned(environ=stale)[0]
    assert [name for name, value in stale.items() if rank.get(name) == value] == []


def test_env_and_the_users_own_backend_win():
    rank = planned({"env": "FLAGS_selected_gpus=0,1"}, {"PADDLE_DISTRI_BACKEND": "gloo"}, gpus=2)[1]
    assert (rank["FLAGS_selected_gpus"], rank["PADDLE_DISTRI_BACKEND"]) == ("0,1", "gloo")


def test_servers_are_numbered_apart_from_trainers_across_hosts():
    spec = make_spec([("nprocs", "2"), ("server-num", "1")], None, {}, assume_gpus=0)
    members = [spec.host, spec.host._replace(name="other")]
    assert numbering(members) == [[0, 1, 1_000_000], [2, 3, 1_000_001]]
    ranks = plan(spec, members, Ports(1, 2, 3, tuple(range(10, 16))), attempt=0, only=1)
    assert [rank.id for rank in ranks] == [
        RankId("trainer", 2),
        RankId("trainer", 3),
        RankId("server", 1),
    ]
    assert name_ranks(rank.rank for rank in ranks) == "ranks 2, 3 and server 1"
    server = ranks[-1].env
    assert server["PADDLE_PSERVERS_IP_PORT_LIST"] == "127.0.0.1:12,127.0.0.1:15"
    assert server["OARLOCK_SERVER"] == server["OARLOCK_LOCAL_SERVERS"] == "1"
    assert "RANK" not in server
