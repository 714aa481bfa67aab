"""Every usual way to ask a real SLURM for GPUs. namespaces.py describes the nodes."""

import re
import shlex
import sys
from collections import Counter

import pytest
from harness import OARLOCK
from namespaces import eventually

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

LAUNCH = shlex.join([*OARLOCK, "launch"])
TWO = "-N2 -w node1,node2"
# Each rank prints its node, the GPU that it has selected, and its step's number of CPUs.
RANK = """
    IFS=, read -a gpus <<< "$CUDA_VISIBLE_DEVICES"
    echo "uses $SLURMD_NODENAME gpu${gpus[FLAGS_selected_gpus]} cpus=$SLURM_CPUS_ON_NODE"
"""
# For each request, these are the GPUs and the CPUs that the job gets on each of its nodes.
ONE_TASK_PER_NODE = {
    f"{TWO} --gres=gpu:4": [(4, 1), (4, 1)],
    f"{TWO} --gpus=6 --mem-per-gpu=300": [(4, 1), (2, 1)],
    f"{TWO} --gpus-per-node=a100:2 --cpus-per-gpu=2 --ntasks-per-node=1": [(2, 4), (2, 4)],
    f"{TWO} --gpus-per-socket=1 --sockets-per-node=2 -n2 -c2 --ntasks-per-node=1": [(2, 2)] * 2,
    "-N2 -w node1,node3 --exclusive": [(4, 8), (4, 8)],
    "-w node3 --gres=gpu:a100:1,gpu:v100:2": [(3, 1)],
}
SEVERAL_TASKS_PER_NODE = {
    f"{TWO} --ntasks-per-node=4 --gpus-per-task=1 -c2 --gpu-bind=single:1": [(4, 8), (4, 8)],
    "-N2 -w node1,node3 --gpus=8 --ntasks-per-gpu=1": [(4, 4), (4, 4)],
    f"{TWO} --exclusive --gres=gpu:1 --ntasks-per-node=2": [(4, 8), (4, 8)],
}


@pytest.fixture
def slurm(sandbox, hosts):
    """Return a function that runs a line of shell code on the login node."""
    hosts.start_slurm(gpus=True)
    sandbox.shell(RANK)

    def run(line, code=0):
        return hosts.popen("login", "sh", "-c", line).finish(code)

    return run


def used(output):
    """Return each node's number of ranks and of CPUs, if every rank has a GPU of its own."""
    ranks = re.findall(r"uses (\w+) (gpu\d) cpus=(\d+)", output)
    assert len(set(ranks)) == len(ranks), output
    by_node = Counter((node, int(cpus)) for node, _, cpus in ranks)
    return [(count, cpus) for (_, cpus), count in sorted(by_node.items())]


def messages(output):
    """Return the lines that no rank printed, except those about this cluster and its slowness."""
    expected = r"\] uses |lacks support for cpu binding|oarlock: waiting for"
    return [line for line in output.splitlines() if not re.search(expected, line)]


@pytest.mark.slow
def test_salloc(slurm):
    for request, expected in (ONE_TASK_PER_NODE | SEVERAL_TASKS_PER_NODE).items():
        job = slurm(f"salloc --quiet {request} {LAUNCH} job.sh")
        assert (used(job.out), messages(job.err)) == (expected, []), request
    job = slurm(f"salloc {TWO} --gpus=2 --mem-per-gpu=300 {LAUNCH} scontrol show step")
    assert set(re.findall(r"mem=(\w+)", job.out)) == {"300M"}


def test_sbatch(sandbox, slurm):
    requests = ONE_TASK_PER_NODE | SEVERAL_TASKS_PER_NODE
    # On a single node, the batch script runs the ranks itself.
    requests["-N1 -w node1 -n4 --gpus-per-task=1"] = [(4, 4)]
    requests["-w node2 --exclusive --gres=gpu:1"] = [(4, 8)]
    script = shlex.quote(f"{LAUNCH} job.sh; echo code $?")
    for number, request in enumerate(requests):
        slurm(f"sbatch {request} --output={number}.out --wrap={script}")
    for number, (request, expected) in enumerate(requests.items()):
        path = sandbox.folder / f"{number}.out"
        eventually(lambda path=path: path.exists() and "code" in path.read_text(), request)
        output = path.read_text()
        assert used(output) == expected, request
        assert messages(output) == ["code 0"]
    eventually(lambda: not slurm("squeue -h").out, "the jobs have ended")


def test_srun(slurm):
    for request, expected in ONE_TASK_PER_NODE.items():
        job = slurm(f"srun --quiet {request} {LAUNCH} job.sh")
        assert (used(job.out), messages(job.err)) == (expected, []), request
    for request in SEVERAL_TASKS_PER_NODE:
        assert "drop srun" in slurm(f"srun {request} {LAUNCH} job.sh", code=2).err


def test_gpus_that_are_far_from_the_jobs_only_cpu(sandbox, slurm):
    """A step that overlaps gets only two of them, and one that does not needs an idle node."""
    script = f"""
        srun --overlap printenv SLURM_GPUS_ON_NODE
        {LAUNCH} job.sh > idle
        mkfifo held freed
        srun --gres=none sh -c 'echo; cat freed' > held &
        read line < held
        {LAUNCH} job.sh > busy || true
        true > freed; wait
    """
    job = slurm(f"salloc --quiet -w node1 --gres=gpu:4 sh -ec {shlex.quote(script)}")
    if job.out == "4\n":
        pytest.skip("this SLURM gives such a step all of its GPUs")
    assert used((sandbox.folder / "idle").read_text()) == [(4, 1)]
    assert used((sandbox.folder / "busy").read_text()) == [(2, 1)]
    assert job.err.count("only 2 of the 4 GPUs on node1") == 1


def test_a_job_says_what_it_leaves_unused(slurm):
    allocation = f"salloc --quiet {TWO} --ntasks-per-node=4 --gpus-per-task=1 -c2"
    job = slurm(f"{allocation} srun -n2 --ntasks-per-node=1 -c2 {LAUNCH} job.sh")
    assert used(job.out) == [(1, 2), (1, 2)]
    for node in "node1", "node2":
        assert f"only 1 of the 4 GPUs and 2 of the 8 CPUs that the job has on {node}" in job.err
    assert "uses 0 of the 2 nodes" in slurm(f"{allocation} {LAUNCH} --standalone true").err
    job = slurm(f"{allocation} {LAUNCH} -n3 --env=CUDA_VISIBLE_DEVICES=0,1,2 job.sh")
    assert job.err.count("has ranks on 6 of the 8 GPUs") == 1
    assert job.err.count("SLURM has given this node 4 GPUs, but oarlock finds 3") == 2
    job = slurm(f"salloc {TWO} --gpus=6 {sys.executable} -m oarlock env")
    assert re.search("4 ranks on node1.*\n2 ranks on node2", job.out)


def test_a_heterogeneous_job_is_refused_with_advice_that_works(slurm):
    refused = f"{LAUNCH} job.sh; echo code $?"
    advised = f"srun --het-group=0-1 {LAUNCH} job.sh"
    script = shlex.quote(f"{refused}; {advised}")
    job = slurm(f"salloc -w node1 --gres=gpu:2 : -w node2 --gres=gpu:4 sh -c {script}")
    assert "code 2" in job.out
    assert "heterogeneous" in job.err
    assert "srun --het-group=0-1" in job.err
    assert used(job.out) == [(2, 1), (4, 1)]
