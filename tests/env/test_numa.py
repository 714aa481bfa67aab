"""--numa-binding, on simulated GPUs and a made-up sysfs. No test needs a second NUMA node."""

import itertools
import json
import os
from types import SimpleNamespace

import pytest
from harness import OARLOCK
from namespaces import need

from oarlock.env import numa
from oarlock.env.spec import make_spec

MODES = "node", "socket", "exclusive", "core-complex"
GPUS = [f"0000:a{index}:00.0" for index in range(4)]  # as the simulated NVML has them
ALL = range(48)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def write_nodes(root, cpus_by_node, node_by_gpu):
    nodes = f"0-{len(cpus_by_node) - 1}"
    files = {"devices/system/node/online": nodes, "devices/system/node/possible": nodes}
    for node, cpus in enumerate(cpus_by_node):
        files[f"devices/system/node/node{node}/cpulist"] = cpus
    for gpu, node in zip(GPUS, node_by_gpu, strict=True):
        files[f"bus/pci/devices/{gpu}/numa_node"] = node
    write(root, files)


def cpus_of_cores(first, count):
    return f"{first}-{first + count - 1},{first + 24}-{first + count + 23}"


@pytest.fixture(scope="module")
def sysfs(tmp_path_factory):
    """Describe 2 sockets, each with 2 nodes, each with 2 caches for 3 cores of 2 threads."""
    root = tmp_path_factory.mktemp("sys")
    write_nodes(root, [cpus_of_cores(6 * node, 6) for node in range(4)], [1, 1, 2, 1])
    for cpu in ALL:
        core = cpu % 24
        files = {
            "topology/physical_package_id": core // 12,
            "topology/thread_siblings_list": f"{core},{core + 24}",
            "cache/index0/type": "Data",
            "cache/index0/level": 1,
            "cache/index0/shared_cpu_list": f"{core},{core + 24}",
            "cache/index3/type": "Unified",
            "cache/index3/level": 3,
            "cache/index3/shared_cpu_list": cpus_of_cores(core - core % 3, 3),
        }
        write(root / f"devices/system/cpu/cpu{cpu}", files)
    return root


def chosen(sysfs, mode, nprocs=4, allowed=ALL, gpus=GPUS):
    cpus, problems = numa.choose(mode, gpus, nprocs, numa.Topology(allowed, str(sysfs)))
    return " ".join(numa.format_list(each) or "-" for each in cpus), *problems


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", "6-11,30-35 6-11,30-35 12-17,36-41 6-11,30-35"),
        ("socket", "0-11,24-35 0-11,24-35 12-23,36-47 0-11,24-35"),
        ("exclusive", "6-7,30-31 8-9,32-33 12-17,36-41 10-11,34-35"),
        ("core-complex", "6-8,30-32 9-11,33-35 12-14,36-38 6-8,30-32"),
    ],
)
def test_the_modes(sysfs, mode, expected):
    assert chosen(sysfs, mode) == (expected,)


def test_exclusive_cores_are_divided_among_ranks_and_idle_gpus(sysfs):
    assert chosen(sysfs, "exclusive", nprocs=1) == ("6-7,30-31",)
    assert chosen(sysfs, "exclusive", 4, range(24), GPUS[:1]) == ("6-7 8-9 10 11",)


def test_a_rank_that_cannot_be_bound_is_named(sysfs, tmp_path):
    assert chosen(sysfs, "node", allowed=range(8)) == (
        "6-7 6-7 - 6-7",
        "local rank 2 is not bound, as this job may use no CPU of NUMA node 2",
    )
    assert chosen(sysfs, "exclusive", allowed=[6, 7, 12, 30]) == (
        "- - 12 -",
        "local ranks 0-1,3 are not bound, as this job has fewer than 3 cores on NUMA node 1",
    )
    write_nodes(tmp_path, ["0-3"], [-1] * 4)
    assert chosen(tmp_path, "node", 1) == ("0-3",)
    assert "cannot be read" in chosen(tmp_path, "socket", 1)[1]
    assert "does not describe the caches" in chosen(tmp_path, "core-complex", 1)[1]
    write_nodes(tmp_path, ["0-1", "2-3"], [-1] * 4)
    assert "does not know the GPU's NUMA node" in chosen(tmp_path, "node", 1)[1]


def test_threads_fit_the_most_crowded_cpus():
    wide, narrow = frozenset(range(12)), frozenset(range(12, 18))
    assert numa.smallest_share([wide, wide, wide, narrow, frozenset()]) == 4


def test_a_bad_mode_is_refused():
    with pytest.raises(ValueError, match="PET_NUMA_BINDING=near"):
        make_spec([], None, {"PET_NUMA_BINDING": "near"}, 0)
    with pytest.raises(ValueError, match="expected node, socket, exclusive or core-complex"):
        make_spec([("numa-binding", "near")], None, {}, 0)


@pytest.mark.peers
def test_torchrun_chooses_the_same_cpus(sysfs, monkeypatch):
    binding = pytest.importorskip("torch.numa.binding")

    def moved(function):
        return lambda path: function(path.replace("/sys", str(sysfs), 1))

    def properties(index):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=0xA0 + index, pci_device_id=0)

    cuda = SimpleNamespace(device_count=lambda: 4, get_device_properties=properties)
    monkeypatch.setattr(binding, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(binding, "open", moved(open), raising=False)
    cpusets = ALL, range(24), range(0, 48, 2), set(ALL) - {6, 7, 30, 13}
    for mode, allowed in itertools.product(MODES, cpusets):
        system = SimpleNamespace(path=os.path, listdir=moved(os.listdir))
        system.sched_getaffinity = lambda _, allowed=allowed: set(allowed)
        monkeypatch.setattr(binding, "os", system)
        options = binding.NumaOptions(binding.AffinityMode(mode))
        theirs = [
            binding._get_logical_cpus_to_bind_to(gpu_index=index, numa_options=options)
            for index in range(4)
        ]
        assert numa.choose(mode, GPUS, 4, numa.Topology(allowed, str(sysfs))) == (theirs, [])


@pytest.fixture
def two_nodes(sandbox, four_gpus):
    """Make two real CPUs into NUMA nodes, with GPUs 0 and 1 on the first, and 2 and 3 on the other.

    Return those CPUs, and a function that runs a command on such a host.
    """
    need("unshare")
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2 or not os.path.isdir("/sys/devices/system/node"):
        pytest.skip("needs two CPUs, and a kernel with NUMA")
    write_nodes(sandbox.folder, cpus, [0, 0, 1, 1])
    mounts = "mount --bind bus /sys/bus; mount --bind devices/system/node /sys/devices/system/node"

    def run(*command, **variables):
        words = "unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh", *command
        return sandbox.popen(words, env=four_gpus | variables).finish(0)

    return cpus, run


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [[], ["--preload=json"]], ids=["fresh", "preloaded"])
def test_ranks_are_bound_in_every_attempt(sandbox, two_nodes, flags):
    (first, second), run = two_nodes
    source = """
        import oarlock
        oarlock.Store().barrier()  # By now the agent has started both ranks.
        print(*os.sched_getaffinity(0), "agent", len(os.sched_getaffinity(os.getppid())))
        oarlock.Store().barrier()
        sys.exit(os.environ["OARLOCK_ATTEMPT"] == "0")
    """
    flags = *flags, "--numa_binding=node", "--max-restarts=1", sandbox.script(source)
    job = run(*OARLOCK, "launch", *flags, CUDA_VISIBLE_DEVICES="2,0")
    unbound = len(os.sched_getaffinity(0))
    assert job.lines(0) == [f"{second} agent {unbound}"] * 2
    assert job.lines(1) == [f"{first} agent {unbound}"] * 2
    assert "preload" not in job.err


@pytest.mark.heavy
def test_spawn_binds_its_ranks(sandbox, two_nodes):
    (first, second), run = two_nodes
    source = """
        import oarlock
        job = oarlock.spawn(os.sched_getaffinity, (0,), devices=[1, 3], numa_binding="node")
        print(job.results)
    """
    assert run(OARLOCK[0], sandbox.script(source)).out == f"{[{first}, {second}]}\n"


@pytest.mark.heavy
def test_env_shows_the_binding(two_nodes):
    (first, second), run = two_nodes
    command = *OARLOCK, "env", "--json", "--numa-binding=node"

    def bound(job):
        return [rank["env"].get("OARLOCK_BOUND_CPUS") for rank in json.loads(job.out)["ranks"]]

    job = run(*command, CUDA_VISIBLE_DEVICES="MIG-11,GPU-a1", FAKE_NVML_MIXED="1")
    assert (bound(job), job.err) == ([str(second), str(first)], "")
    job = run("taskset", "-c", first, *command, "--devices=1,2", FAKE_NVML_MIXED="1")
    assert bound(job) == [str(first), None]
    assert "local rank 1 is not bound" in job.err
    assert "set CUDA_DEVICE_ORDER=PCI_BUS_ID" in job.err
