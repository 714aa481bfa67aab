"""The nccl backend, on several processes, against the double of CuPy in doubles/."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
from harness import ROOT

RANKS = Path(__file__).parent / "ranks"
DOUBLES = Path(__file__).parent / "doubles"

pytestmark = [pytest.mark.timeout(180), pytest.mark.heavy]


@pytest.fixture
def gpus(shop, four_gpus):
    shop.environ |= four_gpus | {"PYTHONPATH": str(DOUBLES)}
    return shop


@pytest.mark.parametrize(("ranks", "version"), [(2, "13.6.0"), (3, "14.2.0")])
def test_the_shared_suite(gpus, ranks, version):
    version = {"DOUBLE_CUPY_VERSION": version}
    job = gpus.oarlock("launch", "-n", ranks, RANKS / "collectives.py", "auto", 250, env=version)
    (line,) = {line for rank in range(ranks) for line in job.lines(rank)}
    assert line.startswith("all correct on nccl")
    assert not job.err


@pytest.mark.parametrize("ranks", [1, 3])
def test_work_is_ordered_on_streams(gpus, ranks):
    job = gpus.oarlock("launch", "-n", ranks, RANKS / "gpu_streams.py")
    assert job.out.count("all in order") == ranks
    assert not job.err


def test_a_call_waits_neither_for_its_peers_nor_for_the_gpu(gpus):
    source = """
        import cupy, oarlock
        group = oarlock.init()
        x = cupy.full(3, 2.0)
        if rank: await_gate("a")
        group.all_reduce(x)
        task = group.all_reduce(x, wait=False)
        task.wait()
        if not rank:
            print(task.done())
            open_gate("a")
        print(x.get(), cupy.cuda.runtime.getDevice(), group.split(0).backend)
    """
    job = gpus.run(source)
    assert job.lines(0) == ["False", "[8. 8. 8.] 0 nccl"]
    assert job.lines(1) == ["[8. 8. 8.] 1 nccl"]


@pytest.mark.parametrize(
    ("fault", "code", "error", "verdict"),
    [
        ("killed", 137, "PeerLost", "was killed by SIGKILL"),
        ("killed-connecting", 137, "", "was killed by SIGKILL"),
        ("gone", 1, "PeerLost", "exited with code 0"),
        ("late", 1, "CollectiveTimeout", "kept the others waiting"),
        ("shape", 1, "CollectiveMismatch", "made a different collective call"),
        ("barrier", 1, "CollectiveMismatch", "made a different collective call"),
        ("invalid", 1, "", "raised ValueError"),
    ],
)
def test_a_fault_aborts_the_call_before_its_result_is_read(gpus, fault, code, error, verdict):
    job = gpus.oarlock("launch", "-n", 3, RANKS / "gpu_faults.py", fault, code=code)
    assert f"rank 1 {verdict}" in job.report
    assert "was read" not in job.out
    assert not error or f"caught {error}" in job.out


def test_a_peer_that_dies_after_the_check_is_noticed(gpus):
    source = """
        import cupy, oarlock, threading
        group = oarlock.init()
        x = group.all_reduce(cupy.full(3, 1.0))
        x.get()
        if rank: cupy.cuda.get_current_stream().put(threading.Event().wait)  # a kernel that hangs
        task = group.all_reduce(x, wait=False)
        group.barrier()
        if rank: os._exit(0)
        for call in task.result, group.barrier, lambda: group.all_reduce(x):
            try:
                call()
            except oarlock.PeerLost as error:
                print(error)
    """
    first, *later = gpus.run(source).lines(0)
    assert first.startswith("all_reduce(float64[3], op='sum', on the GPU) at job.py:")
    assert first.endswith("rank 1 exited with code 0")
    assert later == [f"an earlier call on this group failed: {first}"] * 2


def test_a_peer_that_has_finished_may_leave_while_this_gpu_is_busy(gpus):
    source = """
        import cupy, oarlock
        group = oarlock.init()
        x = group.all_reduce(cupy.full(6, 1.0)[::2])
        if rank == 0:
            cupy.cuda.Stream.record = lambda s, e=None, record=cupy.cuda.Stream.record: (s.put(lambda: await_gate("a")), record(s, e))[1]
            group.all_reduce(x[:0])
            cupy.cuda.get_current_stream().synchronize()
            print("done")
        else:
            group.all_reduce(x[:0])
    """
    job = gpus.start(source)
    gpus.status(job, lambda ranks: len(ranks) == 2 and ranks[1]["state"].startswith("exit"))
    gpus.open_gate("a")
    assert job.finish(0).lines(0) == ["done"]


def test_a_mismatch_in_a_scripts_last_line_still_fails_the_job(gpus):
    source = """
        import atexit, cupy, oarlock
        group = oarlock.init()
        group.all_reduce(cupy.full(3, 1.0))
        if rank == 0: atexit.register(open_gate, "a")
        if rank == 1: await_gate("a"); atexit.register(open_gate, "b")
        if rank == 2: await_gate("b"); sys.setswitchinterval(10)
        group.all_reduce(cupy.full(3 + (rank == 1), 1.0))
    """
    job = gpus.run(source, n=3, code=1)
    assert "rank 1 made a different collective call" in job.report
    assert "rank 1: all_reduce(float64[4], op='sum', on the GPU)" in job.err


def test_a_call_from_a_worker_thread_fails_the_thread_that_reads_it(gpus):
    source = """
        import concurrent.futures, cupy, oarlock
        group, pool = oarlock.init(), concurrent.futures.ThreadPoolExecutor()
        print(pool.submit(group.all_reduce, cupy.full(3 + rank, 1.0)).result().get())
    """
    job = gpus.run(source, code=1)
    assert "made a different collective call" in job.report
    assert not job.out


def test_a_fault_on_the_gpu_is_named(gpus):
    source = """
        import cupy, oarlock
        group = oarlock.init()
        cupy.cuda.runtime.fault = 700 * rank
        group.all_reduce(cupy.full(3, 1.0), wait=False).result()
    """
    report = gpus.run(source, code=1).report
    assert "rank 1 raised" in report
    assert "failed on the GPU: CUDA error 700" in report


def test_nccls_own_error_is_named(gpus):
    source = """
        import cupy, oarlock
        group = oarlock.init()
        group._gpu._communicator.handle._error = 2
        group.all_reduce(cupy.full(3, 1.0))
    """
    assert "failed on the GPU: NCCL error 2; run again with" in gpus.run(source, code=1).report


def test_another_librarys_array_is_taken_through_dlpack_and_alone_any_group_takes_it(gpus):
    source = """
        import cupy, oarlock
        class Foreign:
            array = cupy.full(2, 1.0)
            def __dlpack__(self, stream): return self.array
            def __dlpack_device__(self): return 2, 0
        group = oarlock.init()
        print(group.backend, group.all_gather(group.all_reduce(Foreign())).get().tolist())
    """
    assert gpus.run(source, n=1).lines(0) == ["alone [[1.0, 1.0]]"]


@pytest.mark.parametrize(
    ("script", "variables", "message"),
    [
        ("sys.modules['cupy'] = None", {}, "needs CuPy, which is not installed; install"),
        ("", {"DOUBLE_NO_NCCL": "1"}, "pip install nvidia-nccl-cu13"),
        ("", {"DOUBLE_GPUS": "-35"}, "there is no NVIDIA driver"),
        ("", {"DOUBLE_GPUS": "-100"}, "no GPU is visible"),
        ("os.environ['FLAGS_selected_gpus'] = '0'", {}, "ranks 0, 1 are on the same GPU"),
    ],
)
def test_whatever_is_missing_is_named(gpus, script, variables, message):
    backend = "nccl" if "cupy" in script else "auto"
    source = f"{script}\nimport oarlock; oarlock.init({backend!r})"
    assert message in gpus.run(source, env=variables, code=1).report


@pytest.mark.parametrize(
    ("start", "call", "message"),
    [
        ("'shm'", "group.all_reduce(x)", "is on a GPU, and the call runs on CPU"),
        ("", "group.all_gather(x, out=numpy.empty((2, 1)))", "must all be on the GPU"),
        ("", "cupy.cuda.Device(3).use(); group.all_reduce(cupy.empty(1))", "is on GPU 3"),
    ],
)
def test_an_array_in_the_wrong_place_is_named(gpus, start, call, message):
    source = (
        f"import cupy, numpy, oarlock; group = oarlock.init({start}); x = cupy.empty(1)\n{call}"
    )
    assert message in gpus.run(source, code=1).report


def test_ranks_can_share_a_gpu_or_do_without(gpus):
    source = "import oarlock; print(oarlock.init().backend)"
    assert gpus.run(source, "--devices", "0", "--share-devices").lines(1) == ["nccl"]
    assert gpus.run(source, "--device", "cpu").lines(1) == ["shm"]


@pytest.mark.parametrize(("program", "ranks"), [("gpu_training.py", 1), ("data_parallel.py", 2)])
def test_training_assumes_no_numpy(gpus, program, ranks):
    out = gpus.oarlock("launch", "-n", ranks, RANKS / program).out
    assert "the same as on the CPU" in out or "one process, on gpu:1" in out


def test_doctor_and_bench(gpus):
    assert "CuPy 14.2.0 for CUDA 13, NCCL 2.28.9" in " ".join(gpus.oarlock("doctor").out.split())
    lines = gpus.oarlock("bench", "--backend=nccl", "--smallest=64K", "--largest=64K").lines(0)
    assert lines[0].endswith("4 ranks on nccl")
    assert lines[-1] == "every result was correct"


GPU_CHECK = sys.executable, ROOT / "tests" / "gpu_check.py"


@pytest.mark.timeout(600)
def test_gpu_check_runs_through_on_the_double(gpus):
    job = gpus.popen(
        [*GPU_CHECK, "--largest=64K", "--patience=4"],
        env={"CUDA_VISIBLE_DEVICES": "0", "DOUBLE_GPUS": "1"},
    ).finish(0)
    assert "a test double" in job.out
    assert "FAILED" not in job.out


def test_gpu_check_fails_without_a_gpu(shop):
    assert "there is no GPU to check" in shop.popen(GPU_CHECK).finish(1).err


DESCRIBE = """
    import inspect, json, re, cupy
    from cupy.cuda import nccl
    def parameters(name, thing):
        if sys.argv[1] == "double":
            return [each for each in inspect.signature(thing).parameters if each != "self"]
        words = re.match(rf".*?{name}\\((.*?)\\)", thing.__doc__)[1].split(",")
        return [word.split()[-1] for word in words if word not in ("", "self") and "=" not in word]
    kind = nccl.NcclCommunicator
    things = vars(nccl) | {name: getattr(kind, name) for name in dir(kind)}
    print(json.dumps({
        name: thing if name.startswith("NCCL_") else parameters(name, thing)
        for name, thing in things.items()
        if re.match("NCCL_|NcclComm|get_[uv]|group|all[RG]|reduce|broadcast|send|recv|abort|destroy|check_as", name)
    }))
"""


def needs_cupy(test):
    missing = not importlib.util.find_spec("cupy")
    return pytest.mark.peers(pytest.mark.skipif(missing, reason="run make test-all")(test))


@needs_cupy
def test_the_double_has_the_real_bindings_signatures_and_constants(shop):
    def describe(which, **variables):
        job = shop.popen([sys.executable, shop.script(DESCRIBE), which], env=variables)
        return json.loads(job.finish(0).out)

    double, real = describe("double", PYTHONPATH=str(DOUBLES)), describe("real")
    assert len(double) == 30
    assert double == {name: real[name] for name in double}


@needs_cupy
def test_the_real_binding_takes_every_call_that_the_backend_makes(shop):
    source = """
        import types, cupy, numpy as np
        from cupy.cuda import nccl
        from oarlock.kernels.calls import Call
        from oarlock.kernels.nccl import backend, communicator, messages, moves
        cupy.cuda.get_current_stream = lambda: cupy.cuda.Stream.null
        x = types.SimpleNamespace(data=types.SimpleNamespace(ptr=4096), dtype=np.dtype("f"), size=4, nbytes=16)
        null = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator)
        for kind in "all_reduce reduce broadcast all_gather gather reduce_scatter scatter all_to_all".split():
            try:
                moves.launch(null, 0, 2, Call(kind, ("", 0)), x, x)
            except nccl.NcclError as error:
                print(error.status)  # NCCL itself has seen the null communicator
        assert len(communicator.new_id()) == 128
    """
    job = shop.popen([sys.executable, shop.script(source)], env={"NCCL_SOCKET_IFNAME": "lo"})
    assert job.finish(0).out.split() == ["4"] * 8


@needs_cupy
def test_the_real_cupy_without_a_gpu_gives_a_clear_error(shop):
    report = shop.run("import oarlock; oarlock.init('nccl')", code=1).report
    assert "there is no NVIDIA driver" in report or "no GPU is visible" in report


@needs_cupy
def test_the_real_cupy_has_all_that_the_double_offers(shop):
    listing = "import cupy; print(*(f'cupy.{n}' for n in cupy.FUNCTIONS), *(f'cupy.ndarray.{n}' for n in cupy.METHODS))"
    names = shop.popen([sys.executable, "-c", listing], env={"PYTHONPATH": str(DOUBLES)}).finish(0)
    shop.popen([sys.executable, "-c", "import cupy; " + "; ".join(names.out.split())]).finish(0)


@needs_cupy
def test_the_optimizer_kernels_compile_for_sm_90(shop):
    source = """
        import cupy
        from cupy.cuda import nvrtc
        from oarlock.kernels import fused
        for kind in fused.STATES:
            assert isinstance(fused._cuda_kernel(kind), cupy.ElementwiseKernel)
            inputs, outputs, body, preamble = fused.cuda_source(kind)
            parameters = f"{inputs.replace('T ', 'const T ')}, {outputs.replace('T ', 'T &')}"
            for type in "float", "double":
                text = f"{preamble}\\ntypedef {type} T;\\n__global__ void step({parameters}) {{ {body}; }}"
                program = nvrtc.createProgram(text, "step.cu", [], [])
                nvrtc.compileProgram(program, ["-arch=sm_90"])
                assert nvrtc.getCUBIN(program).startswith(b"\\x7fELF")
    """
    shop.popen([sys.executable, shop.script(source)]).finish(0)
