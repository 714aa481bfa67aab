"""Jobs on three hosts, with the real sshd, SLURM, MPIs and Kubernetes API server.

Each host is a set of Linux namespaces, which namespaces.py creates. That needs root.
"""

import contextlib
import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from harness import ENDLESS_GRACE, OARLOCK, ROOT
from machine import complaints
from namespaces import ADDRESSES, NODES, eventually

from oarlock.env import slurm

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

ALL = f"--hosts={','.join(NODES)}"
DIGITS = ROOT / "examples" / "digits_layers.py"
SUITE = ROOT / "tests" / "ranks" / "collectives.py"
LAUNCH = shlex.join([*OARLOCK, "launch"])
# Rank 0 prints the backend, and the host of every rank.
WHERE = """
    import oarlock
    group = oarlock.init()
    hosts = group.all_gather_object(os.uname().nodename)
    if group.rank == 0:
        print("result", group.backend, *hosts)
"""
# This runs the digits example. In attempt 0 it pauses for good after the fifth checkpoint, but goes
# on calling collectives, as a job that is training would.
PAUSING = f"""
    import runpy, time, oarlock
    from oarlock import train
    env = oarlock.ParallelEnv()
    save = train.Checkpoint.save
    def save_and_tell(self, losses, earlier_saves=[]):
        save(self, losses=losses)
        if rank == 0 and not earlier_saves:
            print("attempt", env.attempt, "of", env.world_size, "began at epoch", len(losses))
        earlier_saves.append(len(losses))
        if len(losses) == 5 and env.attempt == 0:
            print("paused")
            while True:
                oarlock.init().barrier()
                time.sleep(0.05)
    train.Checkpoint.save = save_and_tell
    sys.argv[1:] = "--epochs=30", "--checkpoint=saved"
    runpy.run_path({str(DIGITS)!r}, run_name="__main__")
"""


def accuracy(job):
    """Return the percentage that the digits example printed."""
    return float(re.search(r"test accuracy: ([\d.]+)%", job.out)[1])


@pytest.mark.slow
def test_digits_over_ssh_from_a_hostfile(sandbox, hosts):
    hosts.start_ssh()
    (sandbox.folder / "hostfile").write_text("node1 slots=2\nnode2\nnode3:1\n")
    job = hosts.launch("login", "--hostfile=hostfile", DIGITS, "--epochs=30").finish(0)
    assert accuracy(job) > 95
    assert "with 4 ranks" in job.out
    assert not complaints(job)


def test_the_shared_suite_between_hosts_started_by_hand(sandbox, hosts):
    """The hosts find the token in their shared home. The master's own name gives it 127.0.1.1."""
    flags = "--nnodes=3", "--master=node1"
    jobs = [
        hosts.launch(name, *flags, "-n", n, SUITE, "auto", 30)
        for name, n in zip(NODES, "212", strict=True)
    ]
    assert all("all correct on shm+tcp" in job.finish(0).out for job in jobs)


@pytest.mark.peers
def test_pytorch_and_paddle_find_each_other(sandbox, hosts):
    pytest.importorskip("torch")
    pytest.importorskip("paddle")
    hosts.start_ssh()
    source = """
        if sys.argv[1] == "torch":
            import torch as library, torch.distributed as dist
            dist.init_process_group("gloo")
        else:
            import paddle as library, paddle.distributed as dist
            dist.init_parallel_env()
        x = library.ones([1])
        dist.all_reduce(x)
        dist.barrier()
        print("result", x.item(), os.environ["MASTER_ADDR"])
    """
    script = sandbox.script(source)
    for library in "torch", "paddle":
        job = hosts.launch("node1", "--hosts=node1,node2", script, library).finish(0)
        assert job.out.count(f"result 2.0 {ADDRESSES['node1']}") == 2


@pytest.mark.parametrize("fault", ["killed", "cut"])
@pytest.mark.slow_after(1)
def test_training_goes_on_without_a_lost_host(sandbox, hosts, fault):
    hosts.start_ssh()
    job = hosts.launch("login", ALL, "--nnodes=2:3", sandbox.script(PAUSING)).expect("paused", 3)
    if fault == "killed":
        hosts.kill("node1")
    else:
        hosts.set_link("node1", "down")
    assert accuracy(job.finish(0)) > 95
    assert "node1 has died, or cannot be reached" in job.err
    assert "node2 [0] attempt 1 of 2 began at epoch 6" in job.out
    if fault == "killed":
        # No process was left on that host to remove its sockets.
        for folder in sandbox.sockets.glob("oarlock-*"):
            shutil.rmtree(folder)


@pytest.mark.slow
def test_a_host_that_comes_back_is_taken_in(sandbox, hosts):
    hosts.start_ssh()
    job = hosts.launch("login", ALL, "--max-restarts=1", sandbox.script(PAUSING))
    job.expect("paused", 3)
    hosts.set_link("node2", "down")
    job.expect("restart 1 of 1").expect("waiting for node2")
    hosts.set_link("node2", "up")
    assert "attempt 1 of 3 began at epoch 6" in job.finish(0).out


def test_both_sides_of_a_cut_end_with_the_cause(sandbox, hosts):
    script = sandbox.script(WHERE + "    print('up'); forever()")
    flags = "--nnodes=3", f"--master={ADDRESSES['node1']}", script
    jobs = [job.expect("up") for job in [hosts.launch(name, *flags) for name in NODES]]
    hosts.set_link("node3", "down")
    assert all("node3 has died, or cannot" in job.finish(1).report for job in jobs[:2])
    assert "this host is cut off" in jobs[2].finish(1).report


def test_nothing_is_left_after_the_remote_launcher_is_killed(sandbox, hosts):
    hosts.start_ssh()
    source = """
        import subprocess
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        print("up"); forever()
    """
    (sandbox.folder / "hostfile").write_text("node1 slots=2\nnode2:2\nnode3\nnode3\n")
    job = hosts.launch("login", "--hostfile=hostfile", sandbox.script(source)).expect("up", 6)
    (entry,) = json.loads(hosts.popen("node2", *OARLOCK, "ps", "--json").finish(0).out)["jobs"]
    assert [rank["host"] for rank in entry["ranks"]] == sorted(NODES * 2)
    assert "ranks 0-5:" in hosts.popen("login", *OARLOCK, "stacks").finish(0).out
    job.signal(signal.SIGKILL).finish()

    def names():
        """Return the first five characters of each command that runs on the hosts."""
        found = []
        for name in NODES:
            for process in hosts.processes(name):
                with contextlib.suppress(psutil.NoSuchProcess):  # It may end at any moment.
                    found.append(" ".join(process.cmdline())[:5])
        return sorted(found)

    own = sorted(["cat", "sshd:"] * len(NODES))
    eventually(lambda: names() == own, "only the hosts' own processes run")


def test_slurm(sandbox, hosts):
    hosts.start_slurm()
    python = sys.executable
    script = sandbox.script(WHERE)
    # Left to choose, SLURM passes over a node that is still clearing up after the last job.
    one = "-N1 -w node1"
    two = "-N2 -w node1,node2"

    def run(line, code=0):
        return hosts.popen("login", *shlex.split(line)).finish(code)

    placements = {
        f"salloc -N3 -n5 {LAUNCH} {script}": "shm+tcp node1 node1 node2 node2 node3",
        f"salloc {one} -n2 {LAUNCH} {script}": "shm node1 node1",
        f"srun {two} --ntasks-per-node=1 {LAUNCH} -n 2 {script}": "shm+tcp node1 node1 node2 node2",
        f"srun -N3 -n4 {python} {script}": "shm+tcp node1 node1 node2 node3",
        f"srun {one} -n2 {python} {script}": "shm node1 node1",
    }
    for line, expected in placements.items():
        assert f"result {expected}\n" in run(line).out
    assert "give it --ntasks-per-node=1" in run(f"srun {two} -n4 {LAUNCH} {script}", 2).err
    job = run(f"salloc {two} -c2 {LAUNCH} printenv SLURM_CPUS_PER_TASK SLURM_NNODES SLURM_NODEID")
    assert job.lines(1) == ["2", "2", "1"]
    for name in "login", "node1":
        hosts.run(name, "touch /dev/shm/here.py")
    job = run(f"salloc {two} {LAUNCH} /dev/shm/here.py", 2)
    assert "cannot start on node2: there is no script here.py" in job.err
    for text in "n[1,2]", "a,b[001-003,007],c", "gpu[3,1],cpu7", "r[1-2]n[08-10]", "gpu-[9-11]":
        expected = hosts.run("login", f"scontrol show hostnames '{text}'").stdout.split()
        assert slurm.expand(text) == expected


@pytest.mark.slow
def test_digits_under_slurm(hosts):
    hosts.start_slurm()
    assert (
        accuracy(hosts.popen("login", "salloc", "-N3", *OARLOCK, "launch", DIGITS).finish(0)) > 95
    )


@pytest.mark.parametrize(
    "line", [LAUNCH, f"srun {LAUNCH}", f"exec {LAUNCH}"], ids=["plain", "srun", "exec"]
)
@pytest.mark.slow_after(2)
def test_slurms_signals_reach_the_ranks(sandbox, hosts, line):
    hosts.start_slurm()
    source = """
        import numpy as np, oarlock, time
        group = oarlock.init()
        was_signalled = np.zeros(1)
        signal.signal(signal.SIGTERM, lambda *_: was_signalled.fill(1))
        signal.signal(signal.SIGUSR1, lambda *_: open(f"warned-{rank}", "a").write("."))
        group.barrier()
        open_gate("a")
        while group.all_reduce(was_signalled.copy(), "max") == 0:
            time.sleep(0.05)
        time.sleep(2)  # Saving takes a while, and nothing may kill the ranks meanwhile.
        open(f"saved-{rank}-{os.environ['OARLOCK_ATTEMPT']}", "w")
    """
    wrapped = f"--wrap={line} --max-restarts=1 {ENDLESS_GRACE} {sandbox.script(source)}; true"
    job_id = hosts.popen("login", "sbatch", "--parsable", "-N3", wrapped).finish(0).out.strip()
    sandbox.await_gate("a")

    def warnings():
        return [path.read_text() for path in sandbox.folder.glob("warned-*")]

    hosts.run("login", f"scancel --signal=USR1 {job_id}")
    eventually(lambda: len(warnings()) == 3, "all ranks have the warning")
    hosts.run("login", f"scancel {job_id}")
    eventually(lambda: not hosts.run("login", "squeue -h").stdout, "the job has ended")
    assert warnings() == ["."] * 3
    saved = sorted(path.name for path in sandbox.folder.glob("saved-*"))
    output = sandbox.folder / f"slurm-{job_id}.out"
    assert saved == ["saved-0-0", "saved-1-0", "saved-2-0"], output.read_text()


@pytest.mark.slow_after(1)
def test_mpirun_on_several_hosts(sandbox, hosts, mpi_home):
    hosts.start_ssh()
    (packages,) = mpi_home.glob("lib/*/site-packages")
    path = f"PYTHONPATH={packages}:{ROOT}:{Path(psutil.__file__).parents[1]}"
    flags = {
        "openmpi": "--allow-run-as-root --bind-to none --mca btl self,sm,tcp --mca mpi_yield_when_idle 1 "
        "--mca btl_tcp_if_include eth0 --host node1:2,node2",
        "mpich": "-iface br0 -genv FI_PROVIDER tcp -genv FI_TCP_IFACE eth0 -genv UCX_NET_DEVICES eth0 "
        "-hosts node1:2,node2",
    }[mpi_home.name].split()

    def mpirun(*words):
        python = "env", path, mpi_home / "bin/python"
        command = mpi_home / "bin/mpiexec", *flags, "-n", 3, *python, *words
        return hosts.popen("login", *command)

    assert "result shm+tcp node1 node1 node2" in mpirun(sandbox.script(WHERE)).finish(0).out
    assert mpirun(SUITE, "mpi", 30).finish(0).out.count("all correct on mpi") == 3
    source = """
        import numpy as np, oarlock
        group = oarlock.init("mpi")
        sizes = [2, 2, 3]
        try:
            group.all_reduce(np.ones(sizes[group.rank]))
        except oarlock.CollectiveMismatch:
            print("mismatch")
        if group.rank == 1:
            exec(sys.argv[1])
        else:
            group.barrier()
    """
    for ending, error in ("1 / 0", "ZeroDivisionError"), ("pass", "rank 1 has reached the end"):
        job = mpirun(sandbox.script(source), ending).finish()
        assert job.code
        assert error in job.err
    assert job.out.count("mismatch") == 3


def test_kubernetes_accepts_the_manifests(sandbox, hosts):
    kubectl = hosts.start_kubernetes()
    # YAML would read each of these as something else, unless it is quoted.
    odd = ["1e-3", "y", "no", "0o7", "a: b", "#", "é\n", "", "- x"]
    for flags in (
        "--name=one",
        f"--name={'n' * 57} --nnodes=2:100 --max-restarts=3 --gpus-per-host=8 --env=A=1 --secret=s.t",
    ):
        words = "--image=a/b:1", *flags.split(), "t.py", "$(HOME)", *odd
        text = sandbox.oarlock("manifest", *words).out
        created = hosts.run("login", f"{kubectl} create --validate=strict -f - -o name", input=text)
        job = hosts.run("login", f"{kubectl} get -o json {created.stdout.split()[1]}").stdout
        (container,) = json.loads(job)["spec"]["template"]["spec"]["containers"]
        assert container["command"][-len(odd) - 2 :] == ["t.py", "$$(HOME)", *odd]
