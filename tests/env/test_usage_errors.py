"""Checks that bad input only ever raises a UsageError, and that the error's fields are right.

The agent and the commands take any other exception for a bug in oarlock.
"""

import contextlib
import pickle
import random
import re
import socket

import pytest

from oarlock.env.ports import reserved
from oarlock.env.settings import FLAGS, VARIABLES
from oarlock.env.source import Source
from oarlock.env.spec import make_spec
from oarlock.errors import MachineError, SettingError, UsageError
from oarlock.launcher import bench
from oarlock.launcher.cluster import kubernetes
from oarlock.launcher.spawn.options import as_flags, with_keywords
from oarlock.rendezvous.keys import find_token
from oarlock.views import env as env_view

ODD_TEXTS = [
    "",
    " ",
    "-1",
    "0",
    "00",
    "²",
    "٣",
    "9" * 5000,
    "1e999",
    "1.2.3",
    ",",
    ":",
    "[",
    "\udcff",
]
SOUND_TEXTS = {
    "nprocs": ["1", "2", "3"],
    "nproc-per-node": ["auto", "gpu", "xpu", "2"],
    "device": ["cpu", "gpu", "mlu", "cuda:0"],
    "devices": ["0", "0,1", "1,1", "7"],
    "nnodes": ["1", "1:1", "2", "1:3"],
    "node-rank": ["0", "1", "5"],
    "master": ["a", "127.0.0.1:0", "etcd://a"],
    "hosts": ["a,b", "a:2", "a:0"],
    "hostfile": ["absent", "."],
    "ips": ["127.0.0.1,127.0.0.2", "a,b", "a,a"],
    "host": ["127.0.0.1", "a", "a:2"],
    "servers": ["127.0.0.1:7001", "a:7001,b:7001"],
    "trainers": ["127.0.0.1:7001", "127.0.0.1,127.0.0.1", "b:7002"],
    "server-num": ["0", "2"],
    "trainer-num": ["0", "2"],
    "run-mode": ["ps", "collective"],
    "start-port": ["7001", "65535"],
    "master-port": ["0", "7001"],
    "show-ranks": ["0", "9"],
    "env": ["RANK=1", "WORLD_SIZE=1", "CUDA_VISIBLE_DEVICES=1"],
    "preload": ["json", "absent"],
    "module": ["true"],
    "no-python": ["true"],
    "standalone": ["true"],
    "share-devices": ["true"],
}
SLURM_JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "2(x2)"}
SLURM_STEP = {"SLURM_STEP_ID": "0", "SLURM_NODEID": "1", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
POD = {"MASTER_ADDR": "a", "MASTER_PORT": "7001", "WORLD_SIZE": "2", "RANK": "1"}
ENVIRONMENTS = [
    {},
    {},
    {"MLU_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"},
    SLURM_JOB,
    SLURM_JOB | {"SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1", "SLURM_TASKS_PER_NODE": "2"},
    SLURM_JOB | SLURM_STEP,
    POD | {"KUBERNETES_SERVICE_HOST": "a"},
]
COMMANDS = [None, None, None, [], ["job.py"], ["json"], ["."], ["true"], [""], ["\udcff.py"]]


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Keep names away from the resolver, and run in a folder that has only job.py."""

    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").touch()


def random_job(chance):
    """Return flags, words and variables, each of which is plausible more often than not."""
    flags = []
    for name in chance.sample(sorted(SOUND_TEXTS), chance.randint(0, 4)):
        flags.append((name, chance.choice(SOUND_TEXTS[name])))
    if chance.random() < 0.2:
        flags.append((chance.choice(sorted(FLAGS)), chance.choice(ODD_TEXTS)))
    environ = dict(chance.choice(ENVIRONMENTS))
    if environ and chance.random() < 0.4:
        environ[chance.choice(sorted(environ))] = chance.choice(ODD_TEXTS)
    if chance.random() < 0.2:
        environ[chance.choice(sorted(VARIABLES))] = chance.choice([*ODD_TEXTS, "1", "2", "a,b"])
    return flags, chance.choice(COMMANDS), environ


@contextlib.contextmanager
def collecting(errors):
    """Add a UsageError to `errors` after checking its fields. Any other exception escapes."""
    try:
        yield
    except UsageError as error:
        errors.append(error)
        check_fields(error)


def check_fields(error):
    assert isinstance(error, SettingError | MachineError)
    assert error.problem
    job_flags = {"-n", "-m", *(option.flag for option in FLAGS.values())} - {"--rank", "--backend"}
    spelled_out = set(re.findall(r"(?<!\S)--?[A-Za-z][a-z-]*", str(error)))
    assert spelled_out & job_flags <= set(error.flags) <= spelled_out, error.args
    assert pickle.loads(pickle.dumps(error)).args == error.args


@pytest.mark.parametrize("rounds", [600, pytest.param(6000, marks=pytest.mark.slow)])
def test_any_mix_of_flags_and_variables_is_planned_or_refused(capfdbinary, rounds):
    chance = random.Random(0)
    errors = []
    for _ in range(rounds):
        flags, words, environ = random_job(chance)
        with collecting(errors):
            spec = make_spec(flags, words, environ, assume_gpus=chance.choice([0, 2]))
            with reserved(spec, check=False):
                only = chance.choice([None, None, 0, 3])
                env_view.show(spec, only, explain=True, as_json=False, export=True)
    assert rounds / 2 < len(errors) < rounds
    assert b"export RANK=0" in capfdbinary.readouterr().out


def test_any_text_for_any_flag_is_read_or_refused():
    errors = []
    for name in FLAGS:
        # Only spawn() can pass the last three, as a command line cannot hold them.
        for text in (*ODD_TEXTS, "a\0", "\ud800", "A=\ud800"):
            with collecting(errors):
                make_spec([(name, text)], None, {}, assume_gpus=2)
    assert {error.option for error in errors} == set(FLAGS)


def test_a_manifest_is_written_or_refused():
    chance = random.Random(1)
    errors = []
    rounds = 300
    for _ in range(rounds):
        flags, words, _ = random_job(chance)
        names = {"image": "i", "name": "j", "secret": ""}
        if chance.random() < 0.3:
            names[chance.choice(sorted(names))] = chance.choice(ODD_TEXTS)
        with collecting(errors):
            kubernetes.render(flags, words or ["job.py"], gpus=1, **names)
    assert 0 < len(errors) < rounds


@pytest.mark.parametrize("option", ["op", "backend", "smallest", "largest"])
def test_a_bad_option_of_bench_is_named(option):
    sound = {"op": "all_reduce", "backend": "auto", "smallest": "8", "largest": "1M"}
    for text in ODD_TEXTS:
        with pytest.raises(SettingError) as caught:
            bench.words(**sound | {option: text}, shared=False)
        assert caught.value.option == option


@pytest.mark.parametrize("options", [{"gpu": 1}, {"env": ["A=1"]}, {"env": {"A": None}}])
def test_a_bad_keyword_of_spawn_is_a_setting_error(options):
    with pytest.raises(SettingError):
        list(as_flags(1, options))


def test_a_token_that_cannot_be_kept_is_a_setting_error(tmp_path):
    with pytest.raises(SettingError, match="cannot keep a token") as caught:
        find_token({"HOME": str(tmp_path / "job.py")})
    assert caught.value.fix == "set OARLOCK_TOKEN instead"


def test_a_busy_port_is_blamed_on_the_list_that_has_it():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        flags = [("trainers", "127.0.0.1"), ("servers", f"127.0.0.1:{port}")]
        spec = make_spec(flags, None, {}, assume_gpus=0)
        with pytest.raises(SettingError) as caught, reserved(spec):
            pass
    assert caught.value.problem == f"--servers: port {port} is in use"
    assert caught.value.option == "servers"
    check_fields(caught.value)


def error_of(flags, environ=()):
    with pytest.raises(UsageError) as caught:
        make_spec(flags.items(), None, dict(environ), assume_gpus=2)
    return caught.value


def test_an_error_keeps_its_parts_apart():
    error = error_of({"nprocs": "1"}, {"OARLOCK_STALL_TIMEOUT": "0"})
    assert error.problem == "OARLOCK_STALL_TIMEOUT=0: expected more than 0 seconds"
    assert error.fix == "leave it out to have no limit"
    assert (error.option, error.flags) == ("stall-timeout", ())


def test_spawn_names_the_keyword_for_each_flag():
    error = with_keywords(error_of({"nprocs": "3"}))
    assert isinstance(error, RuntimeError)
    assert str(error).endswith(
        "--device cpu (in spawn(), -n is nprocs=, --share-devices is share_devices=, "
        "--device is device=)"
    )
    assert str(with_keywords(error_of({"nprocs": "0"}))).endswith(
        "1024 (in spawn(), -n is nprocs=)"
    )


def test_spawn_does_not_take_a_users_text_for_a_flag():
    error = with_keywords(error_of({"grace": "5 --timeout 9"}))
    assert str(error).endswith("(in spawn(), --grace is grace=)")


def test_a_source_says_where_a_setting_came_from():
    flags = [("nprocs", "2"), ("standalone", "true")]
    sources = make_spec(flags, None, {"PET_RDZV_ID": "my job"}, assume_gpus=0).sources
    assert sources["nprocs"] == Source("flag", "-n", "2", "nprocs")
    assert sources["job_id"] == Source("variable", "PET_RDZV_ID", "my job", "rdzv-id")
    assert [f"{source}" for source in sources.values()] == [
        "-n 2",
        "--standalone",
        "PET_RDZV_ID='my job'",
    ]
