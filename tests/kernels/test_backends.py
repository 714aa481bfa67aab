"""Runs the suite in ranks/collectives.py on each CPU backend, and checks each one's own limits."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from harness import ROOT

SUITE = Path(__file__).parent.parent / "ranks" / "collectives.py"

pytestmark = pytest.mark.timeout(180)


def digest(sandbox, ranks, backend, *flags, cases=150, name=None):
    """Run the suite, and return the digest of its results, which all ranks must share."""
    job = sandbox.oarlock("launch", "-n", ranks, *flags, SUITE, backend, cases, ranks)
    (line,) = {line for rank in range(ranks) for line in job.lines(rank)}
    assert line.startswith(f"all correct on {name or backend} ")
    assert not job.err
    return line.split()[-1]


@pytest.mark.parametrize(
    "ranks", [2, pytest.param(3, marks=pytest.mark.heavy), pytest.param(5, marks=pytest.mark.slow)]
)
def test_shm_and_tcp_give_numpys_answers_and_the_same_bits(sandbox, ranks):
    assert digest(sandbox, ranks, "shm") == digest(sandbox, ranks, "tcp")


@pytest.mark.heavy
def test_every_instruction_set_gives_the_same_bits(sandbox):
    levels = "portable", "avx2", "avx512"  # Each is an upper limit.
    found = {
        digest(sandbox, 3, "shm", "--env", f"OARLOCK_SIMD={level}", cases=0) for level in levels
    }
    assert len(found) == 1


@pytest.mark.heavy
def test_several_hosts_use_shm_inside_and_tcp_between(sandbox):
    digest(sandbox, 5, "auto", "--env", "HOSTS=0,1,0,2,1", name="shm+tcp")


@pytest.mark.heavy
def test_every_dtype_is_reduced_at_every_kind_of_length(sandbox):
    program = SUITE.with_name("long_reductions.py")
    job = sandbox.oarlock("launch", "-n", 3, program, "shm", "tcp")
    assert job.lines(0) == ["all correct on shm", "all correct on tcp"]
    job = sandbox.oarlock("launch", "-n", 4, "--env", "HOSTS=0,1,0,2", program, "auto")
    assert job.lines(0) == ["all correct on shm+tcp"]


def test_long_doubles_do_not_pass_between_kinds_of_processor(sandbox):
    job = sandbox.oarlock("launch", "-n", 2, SUITE.with_name("long_doubles.py"), "riscv64")
    assert job.out.count("all refused") == 2


@pytest.mark.heavy
def test_a_script_runs_alone_without_branches(sandbox):
    assert (
        "all correct on alone" in sandbox.popen([sys.executable, SUITE, "auto", 100]).finish(0).out
    )


@pytest.fixture
def sanitized(sandbox):
    """Build the C with ASan and UBSan, and return the variables with which Python uses that."""
    package = shutil.copytree(
        ROOT / "oarlock",
        sandbox.folder / "sanitized/oarlock",
        ignore=shutil.ignore_patterns("*.so"),
    )
    backends, fused = package / "kernels" / "backends", package / "kernels" / "fused"
    flags = "-shared -fPIC -O1 -g -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover"
    libraries = {backends / "native": backends / "_native.so", fused: fused / "_steps.so"}
    for folder, library in libraries.items():
        sources = "-I", sysconfig.get_path("include"), *folder.glob("*.c")
        subprocess.run(["gcc", *flags.split(), *sources, "-o", library], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter never frees everything.
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": str(package.parent),
    }
    script = sandbox.script("from oarlock.kernels.backends import _native; print(_native.__file__)")
    where = sandbox.popen([sys.executable, script], env=variables).finish(0)
    assert where.out == f"{backends / '_native.so'}\n"
    return variables


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_the_kernels_are_clean_under_asan_and_ubsan(sandbox, sanitized):
    flags = [f"--env={name}={value}" for name, value in sanitized.items()]
    digest(sandbox, 2, "shm", *flags, cases=60)
    for program in "messages.py", "regroup.py":  # They use arenas, and close ports in use.
        sandbox.oarlock("launch", "-n", 2, *flags, SUITE.with_name(program), "shm")
    files = "kernels/test_tcp.py", "kernels/test_wire.py", "train/test_optimizers.py"
    run_tests(sandbox, sanitized, files, "random_calls or test_wire or the_c_step", "not heavy")


@pytest.mark.slow
@pytest.mark.timeout(800)
def test_the_kernels_are_clean_with_more_ranks_and_longer_arrays_too(sandbox, sanitized):
    flags = [f"--env={name}={value}" for name, value in sanitized.items()]
    digest(sandbox, 3, "shm", *flags, cases=300)
    sandbox.oarlock("launch", "-n", 2, *flags, SUITE.with_name("data_parallel.py"))
    sandbox.oarlock("launch", "-n", 2, *flags, SUITE.with_name("large_copies.py"), 17)
    for program, backend in ("messages.py", "shm"), ("regroup.py", "shm"), ("regroup.py", "tcp"):
        sandbox.oarlock("launch", "-n", 3, *flags, SUITE.with_name(program), backend)
    files = "kernels/test_tcp.py", "kernels/test_wire.py", "test_fuzz.py"
    run_tests(sandbox, sanitized, files, "random_calls or tcp_collectives or test_wire", "")


def run_tests(sandbox, variables, files, keywords, markers):
    tests = [ROOT / "tests" / name for name in files]
    options = "-n0", "-pno:cacheprovider", "-k", keywords, "-m", markers
    sandbox.popen([sys.executable, "-m", "pytest", *tests, *options], env=variables).finish(0)


@pytest.mark.parametrize("backend", ["shm", pytest.param("tcp", marks=pytest.mark.slow)])
@pytest.mark.heavy
@pytest.mark.skipif(psutil.virtual_memory().available < 12 << 30, reason="needs 12 GiB")
def test_arrays_past_2_gib_need_no_more_memory(sandbox, backend):
    source = f"""
        import resource, numpy as np, oarlock
        group = oarlock.init({backend!r})
        x = np.full(2**31 + 6, rank + 1, "uint8")
        x[-1] += 10
        def check(array, usual, last):
            assert array[:-1].min() == array[:-1].max() == usual and array[-1] == last
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        before = peak()
        check(group.all_reduce(x), 3, 23)
        x += rank
        check(group.broadcast(x, 1), 4, 24)
        x += rank
        group.send(x, 0) if rank else group.recv(x, 1)
        check(x, 5, 25)
        assert peak() - before < 20
        check(group.reduce_scatter(x), 10, 50 if rank else 10)
    """
    sandbox.run(source)


def test_shared_memory_is_anonymous_and_fixed(sandbox):
    source = """
        vars(os).pop("memfd_create", None)  # conda's Pythons lack it.
        import numpy as np, oarlock
        group = oarlock.init()
        def segments():
            return [line for line in open("/proc/self/maps") if line.split()[1].endswith("s") and "oarlock" in line]
        before = segments()
        for size in range(200):
            group.all_reduce(np.ones(size * 997))
        assert group.empty(10).size == 10 and segments() == before
        print(*before[0].split()[5:])
    """
    assert sandbox.run(source).lines(0) == ["/memfd:oarlock (deleted)"]


@pytest.mark.heavy
def test_a_small_dev_shm_is_no_limit(sandbox):
    script = sandbox.script("""
        import numpy as np, oarlock
        group = oarlock.init("shm")
        for x in np.empty(2**24), group.empty(2**24):
            x[...] = 1
            print(group.all_reduce(x).min())
    """)
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m shm /dev/shm"
    if not shutil.which("unshare") or sandbox.popen([*container, mount]).finish().code:
        pytest.skip("needs a mount namespace")
    launch = f'{mount} && exec "$0" -m oarlock launch -n 2 {script}'
    assert sandbox.popen([*container, launch, sys.executable]).finish(0).lines(1) == ["2.0", "2.0"]


def test_a_plain_array_reaches_c_without_running_python(sandbox):
    source = """
        import numpy as np, oarlock
        group, x, calls = oarlock.init(), np.ones(4), []
        group.barrier(wait=False).wait()
        # A long wait does call into Python, so take the quickest of many tries.
        for _ in range(200):
            calls.append(0)
            sys.setprofile(lambda frame, event, _: calls.append(calls.pop() + (event == "call")))
            group.all_reduce(x, op="max"); group.broadcast(x, 1); group.barrier()
            group.all_gather(x); group.reduce_scatter(x); group.all_to_all(x); group.reduce(x, dst=1)
            sys.setprofile(None)
        print(min(calls))
    """
    assert sandbox.run(source).lines(0) == ["0"]


@pytest.mark.heavy
def test_only_tcp_listens_only_on_loopback_and_drops_a_client_without_the_token(sandbox):
    source = """
        import socket, numpy as np, oarlock, psutil
        from oarlock.kernels.peers.listener import PeerListener
        for backend in "shm", "tcp":
            group = oarlock.init(backend)
            listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
            print([address.ip for address in listening])
        (address,) = listening
        silent = socket.create_connection(address)
        client = socket.create_connection(address)
        impostor = PeerListener(b"another job's token", 1 - rank)
        handshake = impostor.handshake_with(rank, f"{group._state.members.name} tcp")
        client.recv_into(next(handshake).buffer)
        client.sendall(next(handshake).buffer)
        print(client.recv(100), group.all_reduce(np.ones(1)))
    """
    assert sandbox.run(source).lines(1) == ["[]", "['127.0.0.1']", "b'' [2.]"]


def test_ranks_that_ask_for_different_backends_are_told(sandbox):
    report = sandbox.run("import oarlock; oarlock.init('tcp' if rank else 'auto')", code=1).report
    assert "rank 1: oarlock.init(backend='tcp')" in report


@pytest.mark.parametrize(
    ("flags", "title"),
    [
        (["--op", "all_reduce", "--shared"], "2 ranks on shm"),
        (["--op", "broadcast", "--backend", "tcp"], "2 ranks on tcp"),
        (["--op", "all-gather"], "2 ranks on shm"),
        (["--op", "reduce_scatter", "-n", "3"], "3 ranks on shm"),
        (["--op", "all_to_all", "-n", "3"], "3 ranks on shm"),
    ],
)
@pytest.mark.heavy_after(1)
def test_bench_prints_a_row_for_each_size(sandbox, flags, title):
    lines = sandbox.oarlock("bench", *flags, "--smallest", "3KiB", "--largest", "24k").lines(0)
    assert title in lines[0]
    assert [line.split()[:2] for line in lines[2:-1]] == [[n, "KiB"] for n in ("3", "12", "24")]
    assert lines[-1] == "every result was correct"


@pytest.mark.heavy
def test_bench_notices_a_wrong_result(sandbox):
    source = """
        import numpy as np, oarlock
        from oarlock.kernels.programs import bench
        group = oarlock.init()
        group.broadcast = lambda x: x
        bench.measure(group, "broadcast", 8, np.empty)
    """
    assert "broadcast of 32 B gave a wrong result" in sandbox.run(source, code=1).report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--op", "sum"], "expected one of all_reduce"),
        (["--backend", "gloo"], "expected one of auto"),
        (["--largest", "lots"], "such as 512, 64K"),
        (["--smallest", "1G"], "is more than --largest"),
    ],
)
@pytest.mark.heavy_after(1)
def test_bench_names_a_bad_flag(sandbox, flags, message):
    assert message in sandbox.oarlock("bench", *flags, code=2).err
