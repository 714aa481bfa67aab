"""Three hosts with real sshd, SLURM, MPIs and Kubernetes' API server."""

import json
import re
import shlex
import signal
import subprocess
import sys
import sysconfig

import pytest
from harness import OARLOCK, ROOT
from namespaces import ADDRESSES, NODES, Hosts, eventually, need

from oarlock.env import slurm

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

ALL = f"--hosts={','.join(NODES)}"
DIGITS = ROOT / "examples" / "digits_layers.py"
SUITE = ROOT / "tests" / "ranks" / "collectives.py"
LAUNCH = shlex.join([*OARLOCK, "launch"])
WHERE = """
    import oarlock
    group = oarlock.init()
    hosts = group.all_gather_object(os.uname().nodename)
    group.rank or print("result", group.backend, *hosts)
"""
# The digits example, which holds still after its fifth checkpoint in the first attempt.
PAUSING = f"""
    import runpy, oarlock
    from oarlock import train
    place, save = oarlock.ParallelEnv(), train.Checkpoint.save
    def save_and_tell(self, losses, told=[]):
        save(self, losses=losses)
        if rank == 0 and not told:
            told.append(print("attempt", place.attempt, "of", place.world_size, "began at epoch", len(losses)))
        if len(losses) == 5 and not place.attempt:
            print("paused")
            while True: oarlock.init().barrier(); select.select([], [], [], 0.05)
    train.Checkpoint.save = save_and_tell
    sys.argv[1:] = "--epochs=30", "--checkpoint=saved"
    runpy.run_path({str(DIGITS)!r}, run_name="__main__")
"""


@pytest.fixture
def hosts(sandbox):
    need("ip", "unshare", "nsenter")
    hosts = Hosts(sandbox)
    try:
        hosts.open()
        yield hosts
        assert not sandbox.survivors(within=20)
    finally:
        hosts.close()


def accuracy(job):
    return float(re.search(r"test accuracy: ([\d.]+)%", job.out)[1])


def test_digits_over_ssh_from_a_hostfile(sandbox, hosts):
    hosts.start_ssh()
    (sandbox.folder / "hostfile").write_text("node1 slots=2\nnode2\nnode3:1\n")
    job = hosts.launch("login", "--hostfile=hostfile", DIGITS, "--epochs=30").finish(0)
    assert accuracy(job) > 95
    assert "with 4 ranks" in job.out
    assert not job.err


def test_the_shared_suite_between_hosts_started_by_hand(sandbox, hosts):
    """They share a home, where the token appears. The master knows itself as 127.0.1.1."""
    flags = "--nnodes=3", "--master=node1"
    jobs = [
        hosts.launch(name, *flags, "-n", n, SUITE, "auto", 100)
        for name, n in zip(NODES, "212", strict=True)
    ]
    assert all("all correct on shm+tcp" in job.finish(0).out for job in jobs)


@pytest.mark.peers
def test_pytorch_and_paddle_find_each_other(sandbox, hosts):
    pytest.importorskip("torch"), pytest.importorskip("paddle")
    hosts.start_ssh()
    source = """
        if sys.argv[1] == "torch":
            import torch as library, torch.distributed as dist
            dist.init_process_group("gloo")
        else:
            import paddle as library, paddle.distributed as dist
            dist.init_parallel_env()
        dist.all_reduce(x := library.ones([1]))
        dist.barrier()
        print("result", x.item(), os.environ["MASTER_ADDR"])
    """
    for library in "torch", "paddle":
        job = hosts.launch("node1", "--hosts=node1,node2", sandbox.script(source), library).finish(
            0
        )
        assert job.out.count(f"result 2.0 {ADDRESSES['node1']}") == 2


@pytest.mark.parametrize("fault", ["killed", "cut"])
def test_training_goes_on_without_a_lost_host(sandbox, hosts, fault):
    hosts.start_ssh()
    job = hosts.launch("login", ALL, "--nnodes=2:3", sandbox.script(PAUSING)).expect("paused", 3)
    hosts.kill("node1") if fault == "killed" else hosts.set_link("node1", "down")
    assert accuracy(job.finish(0)) > 95
    assert "node1 has died, or cannot be reached" in job.err
    assert "node2 [0] attempt 1 of 2 began at epoch 6" in job.out
    for folder in sandbox.sockets.glob("oarlock-*") if fault == "killed" else ():
        subprocess.run(["rm", "-r", folder], check=True)  # nothing was left there to do it


def test_a_host_that_comes_back_is_taken_in(sandbox, hosts):
    hosts.start_ssh()
    job = hosts.launch("login", ALL, "--max-restarts=1", sandbox.script(PAUSING)).expect(
        "paused", 3
    )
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


def test_nothing_is_left_after_the_front_is_killed(sandbox, hosts):
    hosts.start_ssh()
    source = """
        import subprocess
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        print("up"); forever()
    """
    job = hosts.launch("login", ALL, "-n", 2, sandbox.script(source)).expect("up", 6)
    (entry,) = json.loads(hosts.popen("node2", *OARLOCK, "ps", "--json").finish(0).out)["jobs"]
    assert [rank["host"] for rank in entry["ranks"]] == sorted(NODES * 2)
    assert "ranks 0-5:" in hosts.popen("login", *OARLOCK, "stacks").finish(0).out
    job.signal(signal.SIGKILL).finish()

    def names():
        return {" ".join(each.cmdline())[:5] for name in NODES for each in hosts.processes(name)}

    eventually(lambda: names() == {"cat", "sshd:"}, "only the hosts' own processes run")
    assert [len(hosts.processes(name)) for name in NODES] == [2, 2, 2]


def test_slurm(sandbox, hosts):
    hosts.start_slurm()
    python, script = sys.executable, sandbox.script(WHERE)
    # Left to choose, SLURM passes over a node that is still clearing up after the last job.
    one, two = "-N1 -w node1", "-N2 -w node1,node2"

    def run(line, code=0):
        return hosts.popen("login", *shlex.split(line)).finish(code)

    for line, expected in {
        f"salloc -N3 -n5 {LAUNCH} {script}": "shm+tcp node1 node1 node2 node2 node3",
        f"salloc {one} -n2 {LAUNCH} {script}": "shm node1 node1",
        f"srun {two} --ntasks-per-node=1 {LAUNCH} -n 2 {script}": "shm+tcp node1 node1 node2 node2",
        f"srun -N3 -n4 {python} {script}": "shm+tcp node1 node1 node2 node3",
        f"srun {one} -n2 {python} {script}": "shm node1 node1",
    }.items():
        assert f"result {expected}\n" in run(line).out
    assert "give it --ntasks-per-node=1" in run(f"srun {two} -n4 {LAUNCH} {script}", 2).err
    job = run(f"salloc {two} -c2 {LAUNCH} printenv SLURM_CPUS_PER_TASK SLURM_NNODES SLURM_NODEID")
    assert job.lines(1) == ["2", "2", "1"]
    for name in "login", "node1":
        hosts.run(name, "touch /dev/shm/here.py")
    job = run(f"salloc {two} {LAUNCH} /dev/shm/here.py", 2)
    assert "cannot start on node2: there is no script here.py" in job.err
    assert accuracy(run(f"salloc -N3 {LAUNCH} {DIGITS}")) > 95
    for text in "n[1,2]", "a,b[001-003,007],c", "gpu[3,1],cpu7", "r[1-2]n[08-10]", "gpu-[9-11]":
        assert (
            slurm.expand(text)
            == hosts.run("login", f"scontrol show hostnames '{text}'").stdout.split()
        )


@pytest.mark.parametrize(
    "line", [f"exec {LAUNCH}", LAUNCH, f"srun {LAUNCH}"], ids=["exec", "plain", "srun"]
)
def test_slurms_signals_reach_the_ranks(sandbox, hosts, line):
    hosts.start_slurm()
    script = sandbox.script(
        """
        import numpy as np, oarlock
        group, asked = oarlock.init(), np.zeros(1)
        signal.signal(signal.SIGTERM, lambda *_: asked.fill(1))
        signal.signal(signal.SIGUSR1, lambda *_: open(f"warned-{rank}", "a").write("."))
        group.barrier(); open_gate("a")
        while group.all_reduce(asked.copy(), "max") == 0: select.select([], [], [], 0.05)
        select.select([], [], [], 2)  # saving takes a while
        open(f"saved-{rank}-{os.environ['OARLOCK_ATTEMPT']}", "w")
        """
    )
    wrapped = f"--wrap={line} --max-restarts=1 {script}; true"
    id = hosts.popen("login", "sbatch", "--parsable", "-N3", wrapped).finish(0).out.strip()
    sandbox.await_gate("a")
    hosts.run("login", f"scancel --signal=USR1 {id}")
    eventually(
        lambda: len(list(sandbox.folder.glob("warned-*"))) == 3, "all ranks have the warning"
    )
    hosts.run("login", f"scancel {id}")
    eventually(lambda: not hosts.run("login", "squeue -h").stdout, "the job has ended")
    assert [path.read_text() for path in sandbox.folder.glob("warned-*")] == ["."] * 3
    saved = sorted(path.name for path in sandbox.folder.glob("saved-*"))
    assert saved == ["saved-0-0", "saved-1-0", "saved-2-0"], (
        sandbox.folder / f"slurm-{id}.out"
    ).read_text()


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_mpirun_on_several_hosts(sandbox, hosts, mpi):
    hosts.start_ssh()
    home = sandbox.folder / "mpi"
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    subprocess.run([home / "bin/pip", "install", "--quiet", mpi, "mpi4py"], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    flags = {
        "openmpi": "--allow-run-as-root --bind-to none --mca btl self,sm,tcp --mca mpi_yield_when_idle 1 "
        "--mca btl_tcp_if_include eth0 --host node1:2,node2",
        "mpich": "-iface br0 -genv FI_PROVIDER tcp -genv FI_TCP_IFACE eth0 -genv UCX_NET_DEVICES eth0 "
        "-hosts node1:2,node2",
    }[mpi].split()

    def mpirun(*words):
        return hosts.popen(
            "login", home / "bin/mpiexec", *flags, "-n", 3, home / "bin/python", *words
        )

    assert "result shm+tcp node1 node1 node2" in mpirun(sandbox.script(WHERE)).finish(0).out
    assert mpirun(SUITE, "mpi", 150).finish(0).out.count("all correct on mpi") == 3
    source = """
        import numpy as np, oarlock
        group = oarlock.init("mpi")
        try:
            group.all_reduce(np.ones(2 + (group.rank == 2)))
        except oarlock.CollectiveMismatch:
            print("mismatch")
        if group.rank == 1: exec(sys.argv[1])
        else: group.barrier()
    """
    for ending, error in ("1 / 0", "ZeroDivisionError"), ("", "rank 1 has reached the end"):
        job = mpirun(sandbox.script(source), ending or "pass").finish()
        assert job.code
        assert error in job.err
    assert job.out.count("mismatch") == 3


def test_kubernetes_accepts_the_manifests(sandbox, hosts):
    kubectl = hosts.start_kubernetes()
    odd = ["1e-3", "y", "no", "0o7", "a: b", "#", "é\n", "", "- x"]
    for flags in (
        "--name=one",
        f"--name={'n' * 57} --nnodes=2:100 --max-restarts=3 --gpus-per-host=8 --env=A=1 --secret=s.t",
    ):
        text = sandbox.oarlock(
            "manifest", "--image=a/b:1", *flags.split(), "t.py", "$(HOME)", *odd
        ).out
        created = hosts.run("login", f"{kubectl} create --validate=strict -f - -o name", input=text)
        job = hosts.run("login", f"{kubectl} get -o json {created.stdout.split()[1]}").stdout
        (container,) = json.loads(job)["spec"]["template"]["spec"]["containers"]
        assert container["command"][-len(odd) - 2 :] == ["t.py", "$$(HOME)", *odd]
