"""Checks hostfiles, schedulers' variables, tokens and manifests. Nothing here starts a job."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from oarlock.env import slurm
from oarlock.env.hostfile import read_hostfile
from oarlock.env.preview import preview
from oarlock.env.spec import make_spec
from oarlock.rendezvous.keys import find_token


def hosts_in(tmp_path, data):
    """Write text or bytes to a hostfile, and return its hosts as pairs of a name and slots."""
    if isinstance(data, str):
        data = data.encode()
    (tmp_path / "hosts").write_bytes(data)
    return list(map(tuple, read_hostfile(str(tmp_path / "hosts"))))


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1\n",
        "a:2\nb",
        "a\nb\nA\n",
        "# GPUs\r\n\r\n\ta  SLOTS = 2 max_slots=8 # new\r\nb\xa0slots=1\r\nc slots=0\r\n",
        "\ufeffa : 2\rb max-slots=1\r",
        "a slots=2\r\nb\r\n".encode("utf-16"),
        "# café\na slots=2\nb\n".encode("cp1252"),
    ],
)
def test_hostfiles_read_the_same_however_they_were_saved(tmp_path, text):
    assert hosts_in(tmp_path, text) == [("a", 2), ("b", 1)]


def test_users_and_ipv6(tmp_path):
    found = hosts_in(tmp_path, "me@a:2\nfd00::12 slots=3\n[fd00::2]:4\n::1")
    assert found == [("me@a", 2), ("fd00::12", 3), ("fd00::2", 4), ("::1", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb slots=two", "hosts:2: 'b slots=two': for its slots, expected a whole number"),
        ("a 4", "hosts:1: 'a 4': expected HOST, HOST:N or HOST slots=N"),
        ("a:2 slots=3", "hosts:1"),
        ("a port=22", "ssh's own config"),
        ("a:2222", "from 0 to 1024"),
        ("a;reboot", "expected a host name"),
        ("-v", "hosts:1: '-v'"),
        ("a\0", r"'a\\x00'"),
        ("# nothing", "lists 0 hosts"),
        pytest.param("a\n" * 1025, "more slots than", id="slots"),
        pytest.param("#" * 5_000_000, "limit of 4 MiB", id="size"),
    ],
)
def test_a_bad_hostfile_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        hosts_in(tmp_path, text)


def test_env_plans_a_hostfile_without_its_hosts(sandbox):
    (sandbox.folder / "hosts").write_text("a.invalid slots=2\nb.invalid\n")
    ranks = sandbox.planned("--hostfile=hosts", "--ssh=false", env={"OARLOCK_TOKEN": "hush"})
    names = "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "MASTER_ADDR"
    assert [ranks[2][name] for name in names] == ["2", "0", "1", "3", "a.invalid"]
    assert len(sandbox.planned("--hostfile=hosts", "-n", 4)) == 8
    for form in ["--json", "--explain"], ["--export", "--rank=2"], ["--explain"]:
        job = sandbox.call("env", "--hostfile=hosts", *form, env={"OARLOCK_TOKEN": "hush"})
        assert "hush" not in job.out


def test_slurms_lists():
    assert slurm.expand("a,b[001-002,010],g-[9-10]") == ["a", "b001", "b002", "b010", "g-9", "g-10"]
    assert slurm.tasks({"T": "2(x3),1"}, "T") == [2, 2, 2, 1]
    for text in "", "a[", "a[2-1]", "a[1-99999999999]", "a[1-200]b[1-200]", "a,,b":
        with pytest.raises(ValueError, match=r"expected a list|hosts"):
            slurm.expand(text)


def test_an_allocation_is_used_whole_unless_told_otherwise(sandbox):
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[08-09]", "SLURM_PROCID": "0"}
    env |= {"SLURM_TASKS_PER_NODE": "2,1", "SLURMD_NODENAME": "n08"}
    env["PATH"] = str(sandbox.folder)  # A real scontrol knows nothing of this job.
    ranks = json.loads(sandbox.call("env", "--json", env=env).out)["ranks"]
    assert [rank["host"] for rank in ranks] == ["n08", "n08", "n09"]
    assert len(sandbox.planned("--assume-gpus=4", env=env | {"CUDA_VISIBLE_DEVICES": None})) == 8
    assert len(sandbox.planned("--standalone", env=env)) == 1


def cluster_from(environ):
    """Return the least and most hosts, the master, its port and this host's node rank."""
    cluster = make_spec([], None, environ, assume_gpus=0).cluster
    return cluster.least, cluster.most, cluster.master, cluster.port, cluster.node


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            "PET_NNODES=4 PET_NODE_RANK=3 PET_MASTER_ADDR=m PET_MASTER_PORT=23456 WORLD_SIZE=32 RANK=3 MASTER_ADDR=m",
            (4, 4, "m", 23456, 3),
        ),
        (
            "PET_NNODES=1:3 PET_RDZV_ENDPOINT=w-0:23456 PET_RDZV_BACKEND=c10d PET_RDZV_ID=x",
            (1, 3, "w-0", 23456, None),
        ),
        ("PADDLE_NNODES=2 PADDLE_MASTER=w-0:36543 PADDLE_JOB_ID=j", (2, 2, "w-0", 36543, None)),
    ],
)
def test_pods_of_the_operators_need_no_flags(variables, expected):
    environ = dict(pair.split("=") for pair in f"{variables} KUBERNETES_SERVICE_HOST=x".split())
    assert cluster_from(environ) == expected


def test_the_manifests_pods_need_no_flags(sandbox):
    words = "manifest", "--image=i", "--name=j", "--nnodes=3", "-n", 2, "-m", "pkg.train"
    text = sandbox.call(*words, env={"OARLOCK_TOKEN": "hush"}).out
    service, job = yaml.safe_load_all(text)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["oarlock", "launch", "--nprocs=2", "--module", "pkg.train"]
    environ = {each["name"]: each.get("value", "") for each in container["env"]}
    environ |= {"JOB_COMPLETION_INDEX": "2", "KUBERNETES_SERVICE_HOST": "x"}
    assert cluster_from(environ) == (3, 3, "j-0.j", 29500, 2)
    assert service["spec"]["clusterIP"] == "None"
    assert "hush" not in text
    for flag, message in ("--name=My_Train", "a-z"), ("--hosts=a", "chooses the hosts"):
        assert message in sandbox.call("manifest", "--image=i", flag, "x.py", code=2).err


def test_a_manifest_passes_on_the_flags_of_mpirun(sandbox):
    text = sandbox.call("manifest", "--image=i", "-np", 2, "-x", "A=1", "x.py").out
    _, job = yaml.safe_load_all(text)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["oarlock", "launch", "-np", "2", "-x", "A=1", "x.py"]


def test_the_token_file_is_made_once_and_kept_private(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(find_token, [{"HOME": str(tmp_path)}] * 8))
    assert re.fullmatch(b"[0-9a-f]{64}", token)
    (path,) = tmp_path.glob(".config/oarlock/*")
    path.write_bytes(b"\xef\xbb\xbf" + token + b"\r\n")
    assert find_token({"HOME": str(tmp_path)}) == find_token({"OARLOCK_TOKEN": token.decode()})
    os.chmod(path, 0o644)
    with pytest.raises(ValueError, match="chmod 600"):
        find_token({"HOME": str(tmp_path)})


@pytest.mark.parametrize(
    "flags",
    [
        [("nnodes", "1")],
        [("nnodes", "1:1")],
        [("nnodes", "01")],
        [("nnodes", " 1")],
        [("standalone", "true")],
        [("standalone", "true"), ("nnodes", "1:1")],
    ],
    ids=str,
)
def test_every_spelling_of_one_host_overrides_the_variables(flags):
    for environ in (
        {"OARLOCK_HOSTS": "a,b"},
        {"OARLOCK_HOSTFILE": "absent"},
        {"PADDLE_IPS": "127.0.0.1,127.0.0.2"},
        {"PET_NODE_RANK": "1"},
    ):
        assert make_spec(flags, None, environ, 0).cluster is None
    listed_by_a_flag = make_spec([*flags, ("hosts", "a,b")], None, {}, 0)
    assert [host.name for host in listed_by_a_flag.cluster.hosts] == ["a"]


def test_a_login_node_without_gpus_can_preview_a_job_on_gpus():
    spec = make_spec([("hosts", "a:2,b"), ("device", "gpu")], None, {}, 0)
    _, ranks = preview(spec)
    assert [rank.env["PADDLE_DISTRI_BACKEND"] for rank in ranks] == ["nccl"] * 3
