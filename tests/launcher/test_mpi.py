"""Unmodified programs of real MPIs, with oarlock in the place of mpirun."""

import json
import os
import shlex
import shutil
import signal
import subprocess

import pytest
from harness import ENDLESS_GRACE, FIRST_LINE, NEVER, NO_HURRY, OARLOCK
from namespaces import eventually

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

START = """
    from mpi4py import MPI
    world = MPI.COMM_WORLD
"""
# Once all have started, each rank lists the files in /dev/shm that it has mapped.
LIST_FILES = """
    world.allreduce(1)
    for line in open("/proc/self/maps"):
        if "/dev/shm/" in line: print("mapped", line.split()[5])
    world.barrier()
"""
C_PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
int main(int count, char **words) {
    int rank, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (count > 2 && rank == 1) MPI_Send(&rank, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
    if (count == 2 && rank == 1) MPI_Abort(MPI_COMM_WORLD, 7);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("sum %d\n", sum);
    return MPI_Finalize();
}
"""


@pytest.fixture(autouse=True)
def mpi(sandbox, mpi_home):
    """Let this Python import the MPI's mpi4py, and keep the MPI off the network."""
    (packages,) = mpi_home.glob("lib/*/site-packages")
    (library,) = mpi_home.glob("lib/libmpi.so.??")
    sandbox.environ |= {"PYTHONPATH": str(packages), "MPI4PY_LIBMPI": str(library)}
    sandbox.environ |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,tcp", "FI_PROVIDER": "tcp"}
    sandbox.environ |= on_interface("lo")


def on_interface(name):
    return dict.fromkeys(["OMPI_MCA_btl_tcp_if_include", "FI_TCP_IFACE", "UCX_NET_DEVICES"], name)


def assert_no_files_left(job):
    paths = {line.split()[-1] for line in job.out.splitlines() if "mapped" in line}
    assert paths
    assert not [path for path in paths if os.path.exists(path)]
    assert {os.path.dirname(path) for path in paths if os.path.exists(os.path.dirname(path))} <= {
        "/dev/shm"
    }


def test_a_c_program_alone_and_behind_a_wrapper(sandbox, mpi_home):
    flags = f"-I{mpi_home}/include", f"-L{mpi_home}/lib", f"-Wl,-rpath,{mpi_home}/lib", "-lmpi"
    command = "cc", "-xc", "-", "-o", sandbox.folder / "app", *flags
    subprocess.run(command, input=C_PROGRAM, text=True, check=True)
    assert sandbox.launch("-np", 3, "./app").finish(0).out.count("sum 3") == 3
    job = sandbox.launch("-n", 2, sandbox.shell("./app abort || true")).finish(7)
    assert "rank 1 called MPI_Abort with code 7" in job.report
    job = sandbox.launch("-n", 2, "./app", "bad", "send").finish()
    assert "invalid rank" in job.err.lower()


def test_an_exception_is_blamed_and_a_restart_gets_a_new_world(sandbox):
    source = f"""{START}{LIST_FILES}
    if rank == 1 and os.environ["OARLOCK_ATTEMPT"] == "0":
        raise KeyError("lost")
    import numpy as np, oarlock
    print("sums", world.allreduce(rank), oarlock.init("mpi").all_reduce(np.array(rank + 1)))
    """
    job = sandbox.run(source, "--max-restarts=1", "--preload=numpy")
    assert "rank 1 raised KeyError: 'lost'" in job.err
    assert 'raise KeyError("lost")' in job.err
    assert job.out.count("sums 1 3") == 2
    assert_no_files_left(job)


@pytest.mark.parametrize("mpi_home", ["openmpi"], indirect=True)
def test_a_rank_that_open_mpi_ends_for_a_closed_socket_is_a_victim(sandbox):
    """Between hosts, the victims' aborts may be known before the one that is their cause."""
    sandbox.environ["OMPI_MCA_btl"] = "self,tcp"
    source = f"""{START}
    import psutil, socket
    def connections():
        found = psutil.Process().net_connections("tcp")
        return {{each.fd for each in found if each.raddr}}
    earlier = connections()
    pids = world.alltoall([os.getpid()] * 3)
    world.barrier()
    if rank == 1:
        await_gate("a"); await_gate("b")
        victims = [os.pidfd_open(pids[0]), os.pidfd_open(pids[2])]
        for descriptor in connections() - earlier:
            socket.socket(fileno=os.dup(descriptor)).shutdown(socket.SHUT_RDWR)
        for victim in victims:
            select.select([victim], [], [])
        world.Abort(7)
    open_gate("b" if rank else "a")
    world.recv(source=1)
    """
    job = sandbox.run(source, ENDLESS_GRACE, n=3, setup=NO_HURRY, code=7)
    assert "An error occurred in Socket closed" in job.err
    assert "rank 1 called MPI_Abort with code 7" in job.report
    assert "victims  ranks 0, 2" in job.report


def test_stacks_and_nothing_left_after_the_agent_is_killed(sandbox):
    job = sandbox.start(f"{START}    ready = 1{LIST_FILES}    print('up'); world.recv()")
    job.expect("up", 2)
    assert f"line {FIRST_LINE + 7}" in sandbox.oarlock("stacks", job.pid).out
    (folder,) = sandbox.sockets.glob("oarlock-*")
    shutil.rmtree(folder)  # The temporary folder may be cleaned during a long job.
    os.kill(job.agent().pid, signal.SIGKILL)
    assert_no_files_left(job.finish())


def test_spawning_fails_at_once_and_a_child_runs_on_its_own(sandbox):
    source = f"""{START}
    if rank == 1:
        import subprocess
        subprocess.run([sys.executable, "-c", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"])
        MPI.COMM_SELF.Spawn(sys.executable, ["-c", ""])
    world.barrier()
    """
    job = sandbox.run(source, code=1)
    assert job.lines(1) == ["1"]
    assert "rank 1 asked for MPI_Comm_spawn, which oarlock does not serve" in job.err
    assert "rank 1 raised mpi4py.MPI.Exception" in job.report


def test_a_library_that_only_looks_for_mpi_leaves_the_job_alone(sandbox):
    packages = sandbox.folder / "site-packages"
    packages.mkdir()
    (packages / "logger.py").write_text("from mpi4py.MPI import COMM_WORLD as world")
    sandbox.environ["PYTHONPATH"] += f":{packages}"
    source = """
        import oarlock
        group = oarlock.init()
        if rank == 0:
            import logger
            print(logger.world.size)
        group.barrier()
    """
    job = sandbox.run(source)
    assert job.lines(0) == ["1"]
    assert "mpi4py was imported by logger, and not by the script" in job.err

    source = """
        import oarlock
        oarlock.init()
        import logger
        from mpi4py import MPI
        print(MPI.COMM_WORLD.size)
        MPI.Finalize()
        os._exit(0)  # This skips the hook from which MPICH tells of that call.
    """
    assert sandbox.run(source).lines(1) == ["2"]


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ("pass", "rank 1 has exited without importing mpi4py"),
        ("import oarlock; oarlock.init()", "rank 1 did not import mpi4py"),
    ],
    ids=["exit", "wait"],
)
def test_a_rank_whose_peers_never_import_mpi4py_is_alone_and_leaves_no_file(sandbox, others, cause):
    source = f"""
    if rank == 0:
        from mpi4py.MPI import COMM_WORLD as world
        print("size", world.size)
        for line in open("/proc/self/maps"):
            if "/dev/shm/" in line: print("mapped", line.split()[5])
    {others}
    if rank == 0 and {others == "pass"}: sys.stdout.flush(); os._exit(0)
    """
    job = sandbox.run(source)
    assert "size 1" in job.lines(0)
    assert f"warning: {cause}, so rank 0 is alone in MPI's world" in job.err
    assert_no_files_left(job)


def test_two_ranks_never_compute_in_separate_worlds(sandbox):
    source = f"""
    if rank == 1: sys.exit()
    {START}
    print("size", world.size)
    """
    job = sandbox.start(source, n=3).finish()
    assert job.code in (1, 2)  # That depends on whether both have begun to import by the exit.
    assert job.out.count("size") <= 1
    assert "pass --mpi none" in job.report

    source = f"""
    import oarlock
    if rank == 1: oarlock.init()
    {START}
    if rank == 0: oarlock.init()
    print("size", world.size)
    """
    job = sandbox.run(source, code=2)
    assert "rank 1 imported mpi4py after rank 0 had gone on alone" in job.report
    assert job.lines(1) == []

    source = """
    import oarlock
    if rank != 1: from mpi4py import MPI
    oarlock.init()
    """
    assert "pass --mpi none" in sandbox.run(source, n=3, code=2).report


def test_a_rank_does_not_go_on_alone_after_a_failure_that_a_wrapper_hides(sandbox):
    source = f"""
    if rank == 1: raise OSError
    {START}
    print("size", world.size)
    """
    job = sandbox.run(source, wrapper="$PY job.py || true", code=1)
    assert "rank 1 exited with code 0 without calling MPI_Init" in job.report
    assert "size" not in job.out


def test_all_ranks_may_skip_finalizing(sandbox):
    source = f"""{START}
    print(world.allreduce(1), flush=True)
    os._exit(0)
    """
    assert sandbox.run(source, f"--exit-timeout={NEVER}").lines(1) == ["2"]


def test_spawn_and_a_pool_that_loses_a_rank(sandbox):
    source = """
        import oarlock
        def total():
            from mpi4py import MPI
            return MPI.COMM_WORLD.allreduce(1)
        def lose_a_rank():
            if os.environ["RANK"] == "1":
                os._exit(3)
            total()
        print(oarlock.spawn(total, nprocs=2, mpi=sys.argv[1]).results)
        with oarlock.Pool(2) as pool:
            print(pool.run(total))
            try:
                pool.run(lose_a_rank)
            except oarlock.Error as error:
                print(error, file=sys.stderr)
            print(pool.run(total))
    """
    protocol = {"12": "pmi", "40": "pmix"}[sandbox.environ["MPI4PY_LIBMPI"][-2:]]
    job = sandbox.python(source.replace("sys.argv[1]", json.dumps(protocol))).finish(0)
    assert job.out.splitlines() == ["[2, 2]"] * 3
    assert "ranks 0, 1, whose variables are lost" in job.err


def test_several_hosts_with_a_restart(sandbox, hosts):
    sandbox.environ |= on_interface("eth0")
    hosts.start_ssh()
    source = f"""{START}
    world.barrier()
    if os.environ["OARLOCK_ATTEMPT"] == "0":
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        forever()
    print("sharing", *world.allgather(world.Split_type(MPI.COMM_TYPE_SHARED).size))
    """
    flags = "-np", 3, "-H", "node1:2,node2", "--max-restarts=1"
    job = hosts.launch("login", *flags, sandbox.script(source)).finish(0)
    assert "rank 2 was killed by SIGKILL" in job.err
    assert job.out.count("sharing 2 2 1") == 3


@pytest.mark.slow
def test_slurm_whose_srun_has_a_pmi_of_its_own(sandbox, hosts):
    sandbox.environ |= on_interface("eth0")
    hosts.start_slurm()
    script = sandbox.script(f"{START}    print('sum', world.allreduce(1))")
    launch = shlex.join([*OARLOCK, "launch", "-n2", str(script)])
    hosts.popen(
        "login", "sbatch", "-N2", "-c2", "-o", "out", "--wrap", f"{launch}; echo code $?"
    ).finish(0)
    path = sandbox.folder / "out"
    eventually(lambda: path.exists() and "code" in path.read_text(), "the batch job has ended")
    assert path.read_text().count("sum 4") == 4
    assert "code 0" in path.read_text()
    job = hosts.popen("login", "sh", "-c", f"srun -N2 -c2 --mpi=pmi2 {launch}").finish(0)
    assert job.out.count("sum 4") == 4
