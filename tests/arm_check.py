"""`make arm-check` runs these tests, which try the C extensions on an emulated Arm processor.

arm_setup.sh has built them, and an Arm Python. The launcher stays native, because the emulator
cannot become a subreaper. Nor does it have `process_vm_readv`, so long messages are copied twice.
"""

import sys

import pytest
from harness import ROOT

ARM = str(ROOT / "build/arm/python")
RANKS = ROOT / "tests/ranks"

pytestmark = pytest.mark.timeout(1800)


def launch(sandbox, pythons, program, *arguments, flags=()):
    """Run a program on a rank for each of these Pythons. Return the line that all must end with."""
    wrapper = sandbox.shell(f'pythons=({" ".join(pythons)}); exec "${{pythons[RANK]}}" "$@"')
    ranks = range(len(pythons))
    job = sandbox.oarlock("launch", "-n", len(ranks), *flags, wrapper, RANKS / program, *arguments)
    (last_line,) = {job.lines(rank)[-1] for rank in ranks}
    return last_line


def test_every_extension_loads(sandbox):
    script = sandbox.script("""
        from oarlock.kernels.backends import _native
        from oarlock.kernels.backends.nccl import _repeater
        from oarlock.kernels.fused import _steps
        from oarlock.launcher.preload import _exit
        print(os.uname().machine, _native.INSTRUCTIONS)
    """)
    assert sandbox.popen([ARM, script]).finish(0).out == "aarch64 portable\n"


def test_the_tests_that_need_one_process(sandbox):
    files = "kernels/test_tcp.py", "kernels/test_wire.py", "train/test_optimizers.py"
    chosen = "-k", "random_calls or same_nan or test_wire or the_c_step", "-m", "not heavy"
    options = "-n0", "-pno:cacheprovider", "--timeout=0"
    tests = [ROOT / "tests" / name for name in files]
    sandbox.popen([ARM, "-m", "pytest", *tests, *chosen, *options]).finish(0)


def test_every_collective_gives_the_same_bits_as_this_processor(sandbox):
    arm, native = ([python] * 3 for python in (ARM, sys.executable))
    suite = "collectives.py", "shm", 100
    assert launch(sandbox, arm, *suite) == launch(sandbox, native, *suite)


def test_both_processors_get_the_same_bits_in_one_job(sandbox):
    # The random cases are left out. They move `longdouble`, which is refused here.
    line = launch(sandbox, [ARM, sys.executable], "collectives.py", "tcp", 0)
    assert line.startswith("all correct on tcp")


def test_long_doubles_do_not_pass_between_the_processors(sandbox):
    assert launch(sandbox, [ARM, sys.executable], "long_doubles.py") == "all refused"


def test_optimizers_give_the_same_bits_as_this_processor(sandbox):
    script = sandbox.script("""
        import hashlib, numpy as np
        from oarlock.kernels import fused
        for dtype in np.float32, np.float64:
            for kind, states in fused.STATES.items():
                arrays = np.random.default_rng(0).random((2 + states, 1003), dtype)
                arrays[1:, ::5] *= np.finfo(dtype).tiny  # These are subnormal.
                weights, gradients, *moments = arrays
                for decay in 0, 0.25:
                    scalars = fused.Scalars(0.1, decay, 0.9, 0.8, 0.7, 0.01, decay)
                    fused.step(kind, weights, gradients, moments, scalars)
                    print(kind, dtype, hashlib.sha256(arrays).hexdigest())
    """)
    arm, native = (sandbox.popen([each, script]).finish(0).out for each in (ARM, sys.executable))
    assert arm == native


def test_messages_in_shared_memory_and_between_hosts(sandbox):
    hosts = "--env", "HOSTS=0,0,1"
    pythons = ARM, ARM, sys.executable
    assert launch(sandbox, pythons, "messages.py", "auto", flags=hosts) == "all matched on shm+tcp"


def test_long_copies(sandbox):
    assert launch(sandbox, [ARM] * 2, "large_copies.py", 1) == "all correct"


def test_groups_are_formed_anew_after_interrupts_and_lost_ranks(sandbox):
    assert launch(sandbox, [ARM] * 2, "regroup.py", "shm") == "regrouped on shm"


def test_a_quick_exit_flushes_and_keeps_its_code(sandbox):
    script = sandbox.script("""
        import ctypes
        from oarlock.launcher.preload import _exit
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.abort, None, None)  # The exit must end before this.
        _exit.mark()
        _exit.stop_at_mark()
        assert any("aarch64" in path for path in _exit.libraries())
        libc.puts(b"buffered")
        sys.exit(3)
    """)
    assert sandbox.popen([ARM, script]).finish(3).out == "buffered\n"
