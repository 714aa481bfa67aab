"""The nccl backend, on several processes, with the real CuPy on simulated GPUs."""

import sys
from pathlib import Path

import pytest
import simulated_gpu

RANKS = Path(__file__).parent.parent / "ranks"
CUPY_13 = Path(sys.prefix, "cupy13")  # where `make test-all` puts it

pytestmark = [pytest.mark.timeout(300), pytest.mark.peers]


def passes_the_suite(gpus, ranks, cases, **options):
    job = gpus.oarlock("launch", "-n", ranks, RANKS / "collectives.py", "auto", cases, **options)
    (line,) = {line for rank in range(ranks) for line in job.lines(rank)}
    assert line.startswith("all correct on nccl")
    assert not job.err


@pytest.mark.parametrize("cases", [80, pytest.param(250, marks=pytest.mark.slow)])
def test_the_shared_suite(gpus, cases):
    passes_the_suite(gpus, 3, cases)


@pytest.mark.slow
def test_the_shared_suite_with_its_checks_over_tcp(gpus):
    passes_the_suite(gpus, 2, 60, env={"HOSTS": "0,1"})


@pytest.mark.skipif(not CUPY_13.exists(), reason="run make test-all")
def test_the_shared_suite_on_cupy_13(gpus):
    old = simulated_gpu.environment(CUPY_13)
    assert gpus.run("import cupy; print(cupy.__version__)", n=1, env=old).lines(0) == ["13.6.0"]
    passes_the_suite(gpus, 2, 40, env=old)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_pending_messages_get_through_while_kernels_load(gpus, ranks):
    job = gpus.oarlock("launch", "-n", ranks, RANKS / "gpu_messages.py")
    assert job.out.count("no deadlock") == ranks
    assert not job.err


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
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


KILLED = 137, "PeerLost", "was killed by SIGKILL"
LATE = 1, "CollectiveTimeout", "kept the others waiting"
DIFFERENT = 1, "CollectiveMismatch", "made a different collective call"
FAULTS = {
    "killed read": KILLED,
    "killed branch": KILLED,
    "killed await_task": KILLED,
    "killed connect": KILLED,
    "gone read": (1, "PeerLost", "exited with code 0"),
    "gone run_ahead": (1, "PeerLost", "exited with code 0"),
    "late read": LATE,
    "late connect": LATE,
    "late run_ahead": LATE,
    "shape read": DIFFERENT,
    "shape connect": DIFFERENT,
    "barrier read": DIFFERENT,
    "invalid read": (1, "", "raised ValueError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_aborts_the_call_before_its_result_is_used(gpus, fault):
    code, error, verdict = FAULTS[fault]
    job = gpus.oarlock("launch", "-n", 3, RANKS / "gpu_faults.py", *fault.split(), code=code)
    assert f"rank 1 {verdict}" in job.report
    assert "acted on it" not in job.out
    assert not error or f"caught {error}" in job.out
    assert "refuses" not in job.err


@pytest.mark.parametrize("fault", ["stuck", "late"])
@pytest.mark.parametrize("use", ["load", "load_with_task", "load_with_prefetch"])
def test_the_timeout_fires_while_a_kernel_load_blocks_cuda(gpus, fault, use):
    job = gpus.oarlock("launch", "-n", 2, RANKS / "gpu_faults.py", fault, use, code=1)
    assert job.lines(0) == ["caught CollectiveTimeout"]


def test_the_timeout_names_the_call_that_is_stuck(gpus):
    source = """
        import cupy, gpu_tools, oarlock
        group = oarlock.init()
        oarlock.init(timeout=1000 if rank else 2)
        arrays = [cupy.ones(length) for length in range(1, 9)]
        for x in arrays:
            if rank and x.size == 5: gpu_tools.hold_stream()
            group.all_reduce(x)
        try:
            forever()
        except oarlock.Error as error:
            print(error)
            if rank: forever()
            raise
    """
    (message,) = gpus.run(source, code=1).lines(0)
    assert message.startswith("all_reduce(float64[5], op='sum', on the GPU) at job.py:")
    assert message.endswith("every rank has made the call, but some rank's GPU is stuck")


def test_a_mismatch_is_found_among_many_calls(gpus):
    source = """
        import cupy, oarlock
        group, x = oarlock.init(), cupy.ones(2, "int32")
        for step in range(400):
            group.all_reduce(x, "min" if step == 300 and rank == 2 else "max")
        forever()
    """
    report = gpus.run(source, n=3, code=1).report
    assert "rank 2 made a different collective call" in report
    assert "rank 2: all_reduce(int32[2], op='min', on the GPU) at job.py:" in report


def test_a_peer_that_dies_while_nccl_connects_is_named_and_nothing_is_aborted(gpus):
    source = """
        import cupy, oarlock
        group, x = oarlock.init(), cupy.ones(2)
        if rank: cupy.cuda.nccl.groupStart = lambda: os._exit(0)  # Its check has passed by then.
        try:
            group.all_to_all(x)
        except oarlock.PeerLost as error:
            print(error, x.get())
    """
    job = gpus.run(source)
    assert job.lines(0)[0].endswith("rank 1 exited with code 0 [1. 1.]")
    assert not job.err


def test_a_rank_that_is_stuck_inside_nccl_is_ended_instead_of_aborted(gpus):
    source = """
        import cupy, oarlock
        group, x = oarlock.init(), cupy.ones(2)
        oarlock.init(timeout=2)
        if rank: forever()
        group.all_reduce(x, wait=False)
        side = group._state.gpu._side
        for _ in range(1023):  # With the all-reduce, these fill the stream's queue.
            cupy.cuda.runtime.memsetAsync(x.data.ptr, 0, 1, side.ptr)
        group.all_reduce(x, wait=False)
    """
    job = gpus.run(source, code=1)
    assert "oarlock.CollectiveTimeout: all_reduce(float64[2]" in job.err
    assert "A thread is stuck inside NCCL" in job.err
    assert "rank 1 kept the others waiting" in job.report


def test_a_deferred_call_that_fails_gives_its_task_the_error(gpus):
    source = """
        import cupy, oarlock
        group = oarlock.init()
        receiving = group.recv(cupy.empty(1), 1 - rank, wait=False)
        tasks = [group.all_reduce(cupy.ones(2 + rank), wait=False)]
        for task in tasks:
            try:
                task.wait()
            except oarlock.CollectiveMismatch as error:
                print("caught", task.exception() is not None)
        os._exit(0)
    """
    job = gpus.run(source)
    assert job.lines(0) == job.lines(1) == ["caught True"]


def test_a_forked_child_cannot_use_the_shortcut(gpus):
    source = """
        import cupy, oarlock
        group, x = oarlock.init(), cupy.ones(2)
        for step in range(4):
            if step == 3 and os.fork(): sys.exit(os.wait()[1])
            try:
                group.all_reduce(x)
            except oarlock.Error as error:
                print(step, error); os._exit(0)
    """
    assert gpus.run(source).lines(0)[0].startswith("3 a forked child cannot use")


def test_the_backend_works_without_its_c_shortcut(gpus):
    source = """
        sys.modules["oarlock.kernels.backends.nccl._repeater"] = None
        import cupy, oarlock
        group, x = oarlock.init(), cupy.ones(1)
        for _ in range(3): group.all_reduce(x)
        print(x.item())
    """
    assert gpus.run(source).lines(0) == ["8.0"]


def test_a_repeated_call_runs_none_of_our_python_and_leaks_nothing(gpus):
    source = """
        import cupy, oarlock, tracemalloc
        from oarlock.kernels import work_queue
        work_queue._LINGER = 1000  # Otherwise a pause on a busy machine would close the shortcut.
        group, x, entered = oarlock.init(), cupy.zeros(2), []
        def burst(profile=None):
            for step in range(200):
                if step == 2: sys.setprofile(profile)
                group.all_reduce(x, op="avg")
            sys.setprofile(None)
            group.all_reduce(x, wait=False).result()
            group.barrier()
        burst(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
        entered = set(entered) - {"new_event"}  # Events are made once, and then used again.
        tracemalloc.start()
        references = sys.getrefcount(x), sys.getrefcount(x.data), sys.getrefcount(burst.__code__)
        for _ in range(50): burst()
        after = sys.getrefcount(x), sys.getrefcount(x.data), sys.getrefcount(burst.__code__)
        # The last task may still hold its array. A leak would show 10,000 times.
        print(entered, max(b - a for a, b in zip(references, after)) < 9, tracemalloc.get_traced_memory()[0] < 200_000)
    """
    assert gpus.run(source).lines(0) == ["set() True True"]


def test_a_peer_that_dies_after_the_check_is_noticed(gpus):
    source = """
        import cupy, gpu_tools, oarlock
        group = oarlock.init()
        x = group.all_reduce(cupy.full(3, 1.0))
        x.get()
        if rank: gpu_tools.hold_stream()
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
        import cupy, gpu_tools, oarlock
        group = oarlock.init()
        x = group.all_reduce(cupy.full(6, 1.0)[::2])
        if rank == 0:
            release = gpu_tools.hold_stream()
            task = group.all_reduce(x[:0], wait=False)
            await_gate("a")
            release.set()
            task.result()
            print("done")
        else:
            group.all_reduce(x[:0])
    """
    job = gpus.start(source)
    gpus.status(job, lambda ranks: len(ranks) == 2 and ranks[1]["state"].startswith("exit"))
    gpus.open_gate("a")
    assert job.finish(0).lines(0) == ["done"]


def test_a_script_may_end_while_its_gpu_is_busy(gpus):
    source = """
        import cupy, gpu_tools, oarlock, threading
        group, x = oarlock.init(), cupy.ones(2)
        slow_kernel = threading.Timer(0.5, gpu_tools.hold_stream().set)
        slow_kernel.daemon = True
        slow_kernel.start()
        group.all_reduce(x, wait=False).add_done_callback(lambda done: print(done.result().get()))
    """
    job = gpus.run(source)
    assert job.lines(0) == job.lines(1) == ["[2. 2.]"]
    assert not job.err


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
        x = cupy.full(3, 1.0)
        if rank: cupy.RawKernel('extern "C" __global__ void fail() { __trap(); }', "fail")((1,), (1,), ())
        group.all_reduce(x, wait=False).result()
    """
    report = gpus.run(source, code=1).report
    assert "rank 1 raised" in report
    assert "failed on the GPU: cudaErrorLaunchFailure" in report


def test_nccls_own_error_is_named(gpus):
    source = """
        import ctypes, cupy, gpu_tools, oarlock
        group, x = oarlock.init(), cupy.full(3, 1.0)
        if rank: gpu_tools.hold_stream()
        else: ctypes.CDLL("libnccl.so.2").simulate_nccl_error(2)
        group.all_reduce(x, wait=False).result()
    """
    report = gpus.run(source, code=1).report
    assert "failed on the GPU: NCCL_ERROR_SYSTEM_ERROR" in report
    assert "run again with --env NCCL_DEBUG=WARN" in report


def test_another_librarys_array_is_taken_through_dlpack_and_alone_any_group_takes_it(gpus):
    source = """
        import cupy, oarlock
        class Foreign:
            array = cupy.full(2, 1.0)
            def __dlpack__(self, **options): return self.array.__dlpack__(**options)
            def __dlpack_device__(self): return 2, 0
        group = oarlock.init()
        print(group.backend, group.all_gather(group.all_reduce(Foreign())).get().tolist())
    """
    assert gpus.run(source, n=1).lines(0) == ["alone [[1.0, 1.0]]"]


@pytest.mark.parametrize(
    ("script", "variables", "message"),
    [
        ("sys.modules['cupy'] = None", {}, "needs CuPy, which is not installed; install"),
        ("sys.modules['cupy_backends.cuda.libs.nccl'] = None", {}, "pip install nvidia-nccl-cu13"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", {}, "no GPU is visible"),
        ("", {"NCCL_COMM_BLOCKING": "0"}, "NCCL_COMM_BLOCKING=0 makes NCCL's calls return early"),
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


def test_without_a_driver_the_error_says_so(gpus):
    source = "from oarlock import train; train.set_device('gpu')"
    unsimulated = {"PYTHONPATH": None, "LD_LIBRARY_PATH": None, "CUDA_VISIBLE_DEVICES": ""}
    report = gpus.run(source, n=1, env=unsimulated, code=1).report
    assert "there is no NVIDIA driver" in report or "no GPU is visible" in report


def test_ranks_can_share_a_gpu_or_do_without(gpus):
    source = "import oarlock; print(oarlock.init().backend)"
    assert gpus.run(source, "--devices", "0", "--share-devices").lines(1) == ["nccl"]
    assert gpus.run(source, env={"CUDA_VISIBLE_DEVICES": "MIG-00,MIG-11"}).lines(1) == ["nccl"]
    assert gpus.run(source, "--device", "cpu").lines(1) == ["shm"]


def test_nccl_may_connect_at_run_time(gpus):
    source = "import cupy, oarlock; print(oarlock.init().all_reduce(cupy.ones(1)).item())"
    assert gpus.run(source, env={"NCCL_RUNTIME_CONNECT": "1"}).lines(1) == ["2.0"]


def test_doctor_and_bench(gpus):
    assert "CuPy 14.2.0 for CUDA 13, NCCL 2.28.9" in " ".join(gpus.oarlock("doctor").out.split())
    lines = gpus.oarlock("bench", "--backend=nccl", "--smallest=64K", "--largest=64K").lines(0)
    assert lines[0].endswith("4 ranks on nccl")
    assert lines[-1] == "every result was correct"
