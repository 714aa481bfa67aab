"""The simulated GPU has the habits that the other tests count on, and gpu-check runs on it."""

import shutil
import sys

import pytest
from harness import ROOT

pytestmark = [pytest.mark.timeout(120), pytest.mark.peers]

REFUSED = 70
TWO_COMMUNICATORS = """
        import cupy, threading
        from cupy.cuda import nccl
        id, x, ends = nccl.get_unique_id(), cupy.zeros(4, "uint8"), {}
        def join(rank):
            cupy.cuda.Device(rank).use()
            ends[rank] = nccl.NcclCommunicator(2, id, rank)
        (peer := threading.Thread(target=join, args=[1])).start()
        join(0), peer.join()
"""


def run(gpus, source, code=0):
    return gpus.popen([sys.executable, gpus.script(source)]).finish(code)


def test_a_stream_runs_behind_the_host_and_beside_other_streams(gpus):
    source = """
        import cupy, gpu_tools
        x = cupy.zeros(1) + 0
        with cupy.cuda.Stream(non_blocking=True) as other:
            cupy.cuda.Device().synchronize()
            release = gpu_tools.hold_stream()
            cupy.add(x, 1, out=x)
        print(x.get())
        release.set(), other.synchronize()
        print(x.get())
    """
    assert run(gpus, source).out.split() == ["[0.]", "[1.]"]


def test_a_kernel_load_blocks_other_threads_until_the_device_is_idle(gpus):
    source = """
        import concurrent.futures as futures, cupy, gpu_tools
        gpu_tools.load_a_kernel()
        pool, other = futures.ThreadPoolExecutor(), cupy.cuda.Stream(non_blocking=True)
        event = cupy.cuda.Event()  # CuPy would hold the GIL while it freed a temporary one.
        release = gpu_tools.hold_stream()
        load = pool.submit(gpu_tools.load_a_kernel)
        while futures.wait([record := pool.submit(event.record, other)], 0.5).done:
            assert not load.done()
        release.set()
        load.result(), record.result()
    """
    run(gpus, source)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            # The send blocks, because its peer never receives.
            "threading.Thread(target=ends[0].send, args=(x.data.ptr, 4, 1, 1, 0)).start()\n"
            "        while True: ends[0].check_async_error()",
            "while another thread was inside",
        ),
        ("ends[1].allReduce(x.data.ptr, x.data.ptr, 4, 1, 0, 0)", "is not all on GPU 1"),
        ("ends[0].allReduce(x.data.ptr, x.data.ptr, 9999, 1, 0, 0)", "is not all on GPU 0"),
    ],
)
def test_what_nccl_forbids_is_refused(gpus, misuse, message):
    assert message in run(gpus, f"{TWO_COMMUNICATORS}        {misuse}", REFUSED).err


def test_an_abort_during_a_blocking_call_is_refused(gpus):
    source = f"""{TWO_COMMUNICATORS}
        # Rank 0 connects for the send, and then blocks for the recv. So once rank 1's own recv
        # has connected, rank 0 is certainly inside NCCL.
        def block():
            nccl.groupStart()
            ends[0].send(x.data.ptr, 4, 1, 1, 0), ends[0].recv(x.data.ptr, 4, 1, 1, 0)
            nccl.groupEnd()
        threading.Thread(target=block).start()
        ends[1].recv(0, 0, 1, 0, 0)
        ends[0].abort()
    """
    assert "ncclCommAbort was called while another thread" in run(gpus, source, REFUSED).err


def test_the_fused_kernels_compile_for_a_real_gpu(gpus):
    """The simulated GPU stops at PTX. This has NVRTC go on to machine code for an H100."""
    source = """
        import cupy
        from cupy.cuda import compiler, nvrtc
        from oarlock import train
        names, compile = [], nvrtc.compileProgram
        def compile_twice(program, options):
            compile(program, [option.replace("compute_", "sm_") for option in options])
            assert nvrtc.getCUBIN(program).startswith(b"\\x7fELF")
            compile(program, options)
            names.extend(w for w in nvrtc.getPTX(program).decode().split() if w.startswith("oarlock_"))
        nvrtc.compileProgram = compile_twice
        table = train.create_parameter([3, 2])
        logits = train.nn.functional.dropout(table[[0, 1]].relu())
        train.nn.functional.cross_entropy(logits, train.to_tensor([0, 1])).backward()
        train.optimizer.Adam(parameters=[table]).step()
        print(*names)
    """
    job = gpus.popen([sys.executable, gpus.script(source)], env={"CUPY_CACHE_IN_MEMORY": "1"})
    names = job.finish(0).out
    for kernel in "lookup", "dropout", "relu_gradient", "exps", "cross_entropy_gradient", "adam":
        assert f"oarlock_{kernel}" in names


@pytest.mark.timeout(900)
@pytest.mark.parametrize("only", ["mismatch|timings", pytest.param(".", marks=pytest.mark.slow)])
def test_gpu_check_runs_through_in_a_fresh_copy(gpus, only):
    copy = gpus.folder / "copy"
    for name in "oarlock", "tests", "benchmarks", "examples":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    for name in "Makefile", "setup.py":
        shutil.copy(ROOT / name, copy)
    # To a setuptools before version 77 the real file is as good as damaged.
    (copy / "pyproject.toml").write_text("[project]\nlicense = 77")
    flags = f"PYTHON={sys.executable}", f"FLAGS=--largest=64K --patience=4 --only='{only}'"
    job = gpus.popen(["make", "-C", copy, "gpu-check", *flags], env={"CUDA_VISIBLE_DEVICES": "0"})
    assert "a simulated GPU" in job.finish(0).out
    assert "FAILED" not in job.out
    assert "a mismatch" in job.out
    assert len(list(copy.rglob("*.so"))) == 4


def test_gpu_check_fails_without_a_gpu(sandbox):
    command = sys.executable, ROOT / "tests" / "gpu_check.py"
    assert "there is no GPU to check" in sandbox.popen(command).finish(1).err
