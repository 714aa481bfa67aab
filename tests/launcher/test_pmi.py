"""How oarlock serves MPI, as far as that shows without one. test_mpi.py uses real MPIs."""

import os
import subprocess
from unittest import mock

import pytest
from harness import NEVER, set_constant

from oarlock.launcher.agent.mpi_service import MpiInbox
from oarlock.launcher.failure import blame
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.mpi import detection
from oarlock.launcher.mpi.fences import Fences
from oarlock.launcher.mpi.imports import ImportBarrier
from oarlock.launcher.mpi.pmi import describe_mapping
from oarlock.launcher.mpi.server import Layout
from oarlock.launcher.requests import MpiStarted, RequestRouter

# This speaks PMI-1 as MPICH does.
CLIENT = """
    line = open(int(os.environ["PMI_FD"]), "r+b", buffering=0)
    def ask(request):
        line.write(f"cmd={request}\\n".encode())
        return line.readline().decode().strip()
    def init():
        assert ask("init pmi_version=1 pmi_subversion=1").endswith("rc=0")
"""
EXCHANGE = f"""{CLIENT}
    init()
    ask(f"put kvsname=x key=address-{{rank}} value=a={{rank}}")
    ask("barrier_in")
    keys = "PMI_process_mapping", "address-0", "address-2", "absent"
    print(*(ask(f"get kvsname=x key={{key}}").partition("value=")[2] for key in keys))
    ask("finalize")
"""


def test_ranks_exchange_their_addresses_between_hosts(sandbox):
    flags = "--mpi=pmi", "--nnodes=2", f"--master=127.0.0.1:{sandbox.port()}"
    token = {"OARLOCK_TOKEN": "a token for this test"}
    jobs = [
        sandbox.start(EXCHANGE, *flags, f"--node-rank={node}", n=n, env=token)
        for node, n in enumerate([2, 1])
    ]
    for job, ranks in zip(jobs, [2, 1], strict=True):
        assert job.finish(0).out.count("(vector,(0,1,2),(1,1,1)) a=0 a=2 unknown") == ranks


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("action", "code", "summary"),
    [
        ("init(); ask('abort exitcode=263'); forever()", 7, "called MPI_Abort with code 263"),
        ("init()", 1, "exited with code 0 without calling MPI_Finalize"),
        ("pass", 1, "exited with code 0 without calling MPI_Init"),
    ],
)
def test_a_rank_that_leaves_the_others_waiting_is_blamed(sandbox, action, code, summary):
    source = f"""{CLIENT}
    if rank == 1:
        {action}
    else:
        init(); ask("barrier_in")
    """
    setup = set_constant("oarlock.launcher.mpi.absences._TIME_TO_FOLLOW", 0.1)
    assert f"rank 1 {summary}" in sandbox.run(source, "--mpi=pmi", code=code, setup=setup).report


@pytest.mark.heavy
def test_a_rank_that_is_late_for_mpi_init_is_named(sandbox):
    source = f"""{CLIENT}
    if rank == 1:
        await_gate("a")
    init(); ask("barrier_in"); ask("finalize")
    """
    job = sandbox.start(source, "--mpi=pmi", "--warn-after=0.1", f"--collective-timeout={NEVER}")
    job.expect("for rank 1 in MPI_Init")
    sandbox.open_gate("a")
    job.finish(0)


@pytest.mark.heavy
def test_intel_mpi_is_kept_from_asking_srun(sandbox):
    names = "I_MPI_PMI", "I_MPI_PMI_LIBRARY", "I_MPI_NODEMAP_ALGORITHM"
    env = {"I_MPI_PMI": "pmi2", "I_MPI_PMI_LIBRARY": "libpmi2.so"}
    job = sandbox.run(f"print(*map(os.environ.get, {names}))", "--mpi=pmi", env=env)
    assert job.lines(1) == ["pmi1 None pmi_process_mapping"]


def test_a_job_without_mpi_gets_none_of_its_variables(sandbox):
    source = "print([name for name in os.environ if 'PMI' in name or 'OMPI_' in name])"
    assert sandbox.run(source).lines(1) == ["[]"]


@pytest.mark.heavy
def test_a_missing_pmix_library_is_refused_with_the_fix(sandbox):
    (sandbox.folder / "libmpi.so.40").touch()
    env = {"MPI4PY_LIBMPI": str(sandbox.folder / "libmpi.so.40")}
    report = sandbox.run("", "--mpi=pmix", env=env, code=2).report
    assert "cannot find Open MPI's PMIx library; put that MPI's mpirun on PATH" in report


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Return a folder with a program that uses a made-up MPICH, through another library."""
    folder = tmp_path_factory.mktemp("programs")

    def build(name, source, *flags):
        command = "cc", "-xc", "-", "-o", name, "-L.", f"-Wl,-rpath,{folder}", *flags
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)

    build("libmpi.so", "int init(void) { return 0; }", "-shared")
    build("libsolver.so", "int init(); int solve() { return init(); }", "-shared", "-fPIC", "-lmpi")
    build("app", "int solve(); int main() { return solve(); }", "-lsolver")
    (folder / "gpu.py").write_text("os.environ['OMPI_COMM_WORLD_LOCAL_RANK']; import mpi4py")
    (folder / "torch.py").write_text("os.environ.get('OMPI_COMM_WORLD_RANK')")
    return folder


@pytest.mark.heavy
def test_a_program_that_only_links_to_an_mpi_which_cannot_be_served_still_runs(sandbox):
    for name, source, *flags in (
        ("libmpi.so.40", "int init(void) { return 0; }", "-shared"),
        ("app", "int init(); int main() { return init(); }", "-L.", "-l:libmpi.so.40"),
    ):
        command = "cc", "-xc", "-", "-o", name, f"-Wl,-rpath,{sandbox.folder}", *flags
        subprocess.run(command, input=source, text=True, cwd=sandbox.folder, check=True)
    job = sandbox.launch("-n", 2, "./app").finish(0)
    assert "cannot find Open MPI's PMIx library, so each rank is alone" in job.err


@pytest.mark.parametrize(
    ("command", "wrapper", "protocol", "variables"),
    [
        ("./app", "", "pmi", []),
        ("env A=1 ./app", "", "pmi", []),
        ("./run", 'exec "$HERE/app" "$@"', "pmi", []),
        ("./run", "mpirun -n 2 ./app", None, []),
        ("./run", "# ./app\nls", None, []),
        ("python gpu.py ./app", "", None, ["OMPI_COMM_WORLD_LOCAL_RANK"]),
        ("python torch.py", "", None, []),
        ("./run", "A=$PMI_RANK python gpu.py", None, ["PMI_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"]),
    ],
)
def test_what_a_command_needs(programs, monkeypatch, command, wrapper, protocol, variables):
    monkeypatch.chdir(programs)
    (programs / "run").write_text(f"#!/bin/sh\n{wrapper}\n")
    library, names, *_ = detection.examine(command.split(), {"PATH": os.defpath})
    assert (library and library.protocol, list(names)) == (protocol, variables)


@pytest.mark.parametrize(
    ("line", "is_hidden"),
    [
        ("python3 -u -I gpu.py", True),
        ("PYTHONPATH=src python gpu.py", True),
        ("PYTHONPATH=src:$PYTHONPATH python -u gpu.py -I", False),
        ("python -I torch.py", False),
    ],
)
def test_mpi4py_without_the_bootstrap_is_noticed(programs, monkeypatch, line, is_hidden):
    monkeypatch.chdir(programs)
    assert detection.examine(["sh", "-c", line], {}).hides_mpi4py == is_hidden


def test_a_rank_that_mpi_ends_for_a_dead_peer_is_a_victim():
    """The victim notices first, because a connection closes before its process can be reaped."""
    victim, culprit = Evidence(0), Evidence(1)
    victim.mpi_aborted(14, 10.0, [])
    culprit.process_exited(-9, 10.1, [])
    failure = blame.explain([victim, culprit])
    assert (failure.rank, failure.victims, failure.exit_code) == (1, [0], 137)


def test_a_rank_that_mpi_ends_for_a_peer_that_has_skipped_finalizing_is_a_victim():
    victim, culprit = Evidence(0), Evidence(1, mpi="active")
    culprit.process_exited(0, 10.0, [])
    victim.mpi_aborted(14, 10.1, [])
    failure = blame.explain([victim, culprit])
    assert failure.summary == "rank 1 exited with code 0 without calling MPI_Finalize"
    assert failure.victims == [0]


def test_a_host_follows_the_leaders_first_word_on_the_world():
    fences, released = mock.Mock(), []
    barrier = ImportBarrier(fences, 2)
    for rank in 0, 0, 1:
        assert not fences.enter.called
        barrier.arrive(rank, released.append)
    barrier.leave_alone(0)
    fences.enter.call_args.args[-1](b"")  # The last host's arrival has crossed that word.
    barrier.arrive(1, released.append)
    assert released == [False] * 2  # Rank 1 must not get a world of its own too.


def test_hosts_of_one_size_share_an_entry_of_the_mapping():
    layout = Layout("", [], [8] * 1000 + [3], 0, "")
    assert describe_mapping(layout) == "(vector,(0,1000,8),(1000,1,3))"


def test_a_fence_takes_one_message_from_each_host_and_one_to_all():
    hosts = [mock.Mock(size=2, nprocs=2)] * 3
    peers = [mock.Mock() for _ in range(3)]
    for each in peers:
        each.round.hosts = hosts
    fences = [Fences(each) for each in peers]
    peers[0].tell_all.side_effect = lambda passed: [each.on_passed(passed) for each in fences]
    for each in peers:
        each.tell_leader.side_effect = fences[0].on_reached
    passed = []

    def enter(node, ranks):
        fences[node].enter("f", ranks, b"%d" % node, lambda data: passed.append((node, data)))

    enter(0, [])
    enter(1, [5, 2, 3])  # Only some ranks take part in this one, and none of the leader's.
    assert not passed
    enter(2, [2, 3, 5])
    assert passed == [(1, b"12"), (2, b"12")]
    enter(2, [])
    enter(1, [])
    assert sorted(passed[2:]) == [(node, b"021") for node in range(3)]
    assert peers[0].tell_all.call_count == peers[1].tell_leader.call_count == 2


def test_a_request_waits_for_its_attempt():
    requests = RequestRouter()
    inbox, first, second = MpiInbox(requests), mock.Mock(attempt=0), mock.Mock(attempt=1)
    inbox.begin(first)
    requests.submit(MpiStarted(1))
    inbox.begin(second)
    requests.submit(MpiStarted(0))
    assert not first.handle.called
    second.handle.assert_called_once_with(MpiStarted(1))
