"""Jobs that one command starts on several hosts, with --hosts.

The ssh here only hands its last word to a shell on this machine, in an empty environment.
test_cluster.py uses the real one.
"""

import os
import re
import signal

import psutil
import pytest
from harness import ENDLESS_GRACE, NEVER, set_constant
from machine import complaints

MASTER = "--master=127.0.0.1"
# This --ssh has several words, as a real one may.
FAKE_SSH = MASTER, "--ssh=./ssh -p 1"

SUM = """
    import numpy as np, oarlock
    group = oarlock.init()
    print("sum", group.all_reduce(np.array(rank + 1)))
"""


@pytest.fixture(autouse=True)
def ssh(sandbox):
    """Write the fake ssh. It can reach every host except the one that is named "absent"."""
    source = """
        if [ "${@: -2:1}" = absent ]; then echo "ssh: no route to absent" >&2; exit 255; fi
        cd /; exec env -i TMPDIR="$TMPDIR" CUDA_VISIBLE_DEVICES= LC_ALL=C sh -c "${@: -1}"
    """
    sandbox.shell(source, "ssh")


def test_everything_arrives_byte_for_byte(sandbox):
    arguments = ["a b", "", "$HOME", '{"k": "\'"}', "é\n*", os.fsdecode(b"\xff"), "--hosts"]
    value = "(x) `y`\udcfe"
    source = """
        arguments = map(os.fsencode, sys.argv[1:])
        print([*arguments, os.getcwdb(), os.environb[b"A"], os.environb[b"B"]])
    """
    script = sandbox.folder / sandbox.script(source)
    flags = MASTER, f"--ssh={sandbox.folder}/ssh -p 1", "--hosts=a:2,b", f"--env=A={value}"
    sandbox.folder /= "it's a $folder"
    sandbox.folder.mkdir()
    job = sandbox.launch(*flags, script, *arguments, env={"B": "\\"}).finish(0)
    expected = [os.fsencode(text) for text in (*arguments, sandbox.folder, value, "\\")]
    tags = ["a [0]", "a [1]", "b [2]"]
    assert sorted(job.out.splitlines()) == [f"{tag} {expected}" for tag in tags]
    assert not complaints(job)


@pytest.mark.heavy
def test_one_report_comes_last(sandbox):
    # The victims ignore SIGTERM, so that each of them gets to fail by itself.
    source = """
        import oarlock
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        group = oarlock.init()
        group.barrier()
        assert rank != 3, "broken"
        group.barrier()
    """
    job = sandbox.run(source, *FAKE_SSH, ENDLESS_GRACE, "--hosts=a,b", "--log-dir=logs", code=1)
    assert job.err.count("── oarlock") == 1
    assert re.search(r"AssertionError: broken\n +process +pid \d+ on b\n.*workerlog.3", job.report)
    assert sandbox.outcome()["failure"]["victims"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--hosts=a,absent"], 126, "cannot start on absent: ssh: no route to absent"),
        (["--hosts=a", "--device=gpu"], 2, "cannot start on a: --device gpu: no GPU is visible"),
        (["--hosts=a", "--ssh=./nothing"], 126, "cannot run ./nothing"),
    ],
    ids=["unreachable", "refused", "no-ssh"],
)
@pytest.mark.heavy_after(1)
def test_a_host_that_cannot_start_is_named(sandbox, flags, code, message):
    assert message in sandbox.run(SUM, *FAKE_SSH, *flags, code=code).err


@pytest.mark.heavy
def test_agents_leave_before_their_starters_are_signalled(sandbox):
    """This matters because srun answers SIGTERM by killing the keeper and the agent at once."""
    # The host "late" fails to start, but only once gate "a" is open.
    starter = """
        if [ "${@: -2:1}" = late ]; then read -n1 <> gate-a; exit 255; fi
        trap "touch signalled" TERM; sh -c "${@: -1}"; touch left
    """
    sandbox.shell(starter, "ssh")
    setup = set_constant("oarlock.launcher.cluster.remote_agents._LEAVING", NEVER)
    setup += set_constant("oarlock.launcher.cluster.hub_client._LATER_NOTICES", 0.2)
    job = sandbox.start(SUM, *FAKE_SSH, "--hosts=a,late", setup=setup)
    job.expect("waiting for late (1 of 2")
    sandbox.open_gate("a")
    job.finish(126)
    assert (sandbox.folder / "left").exists()
    assert not (sandbox.folder / "signalled").exists()


def test_signals_reach_every_rank_and_the_token_shows_nowhere(sandbox):
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"poked\\n"))
        try:
            print("ready")
            forever()
        finally:
            print("cleaning up")
            forever()
    """
    job = sandbox.start(source, *FAKE_SSH, "--hosts=a,localhost", ENDLESS_GRACE).expect("ready", 4)
    for process in sandbox.processes():
        for word in *process.cmdline(), *process.environ():
            assert not re.search("TOKEN|[0-9a-f]{64}", word)
    job.signal(signal.SIGUSR1).expect("poked", 4)
    job.signal(signal.SIGINT).expect("cleaning up", 4)
    job.signal(signal.SIGINT).finish(130)


@pytest.mark.heavy
def test_ctrl_backslash_shows_all_stacks(sandbox):
    # The ranks block on the line that prints, so all four have the same stack by then.
    source = "print('ready'); select.select([], [], [])"
    job = sandbox.start(source, *FAKE_SSH, "--hosts=a,b").expect("ready", 4)
    assert "SIGQUIT:\nranks 0-3:" in job.signal(signal.SIGQUIT).finish(131).err


@pytest.mark.heavy
def test_a_lost_host_is_started_again(sandbox):
    source = SUM + '    await_gate("a")'
    job = sandbox.start(source, *FAKE_SSH, "--hosts=a,b", "--max-restarts=1", n=1).expect("sum", 2)
    _, rank_1 = sandbox.status(job, lambda ranks: len(ranks) == 2)["ranks"]
    agent = psutil.Process(rank_1["pid"]).parent()
    agent.kill()
    job.expect("b has died").expect("sum", 4)
    sandbox.open_gate("a")
    job.finish(0)


@pytest.mark.heavy
def test_spawn_brings_results_and_errors_back_from_other_hosts(sandbox):
    source = """
        import oarlock
        class Result(bytes): pass
        def work(size):
            return Result([oarlock.ParallelEnv().rank]) * size
        def fail():
            if oarlock.ParallelEnv().rank == 2:
                raise KeyError("far away")
        where = dict(hosts=["a", "b:2"], master="127.0.0.1", ssh="./ssh")
        results = oarlock.spawn(work, (3 << 20,), **where).results
        print(results == [bytes([n]) * (3 << 20) for n in range(3)])
        try:
            oarlock.spawn(fail, **where)
        except oarlock.RankFailed as error:
            print(error.rank, repr(error.__cause__))
    """
    assert sandbox.python(source).finish(0).out == "True\n2 KeyError('far away')\n"
