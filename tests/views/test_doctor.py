"""`oarlock doctor`: its self-test, its fixes, and its warnings about patches and NCCL."""

import sys

import pytest

from oarlock.errors import MachineError
from oarlock.launcher import doctor

# The frameworks take seconds to load, and tests/watching has doctor's checks of them.
WITHOUT_FRAMEWORKS = """
from oarlock.launcher import doctor; doctor._WATCHED = ()
from oarlock.__main__ import main; main()
"""


# Doctor starts a dozen processes in turn, and prints nothing until the last has ended.
pytestmark = pytest.mark.timeout(400)


def run_doctor(sandbox, env=None, code=0):
    return sandbox.popen([sys.executable, "-c", WITHOUT_FRAMEWORKS, "doctor"], env=env).finish(code)


def rows(job):
    """Return doctor's table as one line, without the padding between its columns."""
    return " ".join(job.out.split())


def test_doctor_runs_a_real_job_and_tries_out_the_patches(sandbox):
    job = run_doctor(sandbox)
    assert " \n" not in job.out
    text = rows(job)
    assert "2 ranks started, reduced and broadcast correctly" in text
    assert "ok bootstrap" in text
    assert "ok preloading" in text


@pytest.mark.heavy
def test_doctor_gives_a_fix_for_each_problem(sandbox, four_gpus):
    trouble = {"FAKE_NVML_ERROR": "18", "PET_NNODES": "2", "OMP_NUM_THREADS": "9999"}
    text = run_doctor(sandbox, env=four_gpus | trouble, code=1).out
    for fix in "see what nvidia-smi says", "correct or unset that variable", "unset it":
        assert f"fix: {fix}" in text


@pytest.mark.heavy
def test_doctor_names_a_patch_that_does_not_take_hold_and_what_is_lost(sandbox):
    (sandbox.folder / "site").mkdir()
    (sandbox.folder / "site" / "sitecustomize.py").write_text(
        "import faulthandler, os\n"
        "del faulthandler.register\n"
        "class ReadOnlyUrandom(type(os)):\n"
        "    def __setattr__(self, name, value):\n"
        "        if name != 'urandom': super().__setattr__(name, value)\n"
        "os.__class__ = ReadOnlyUrandom\n"
    )
    text = rows(run_doctor(sandbox, env={"PYTHONPATH": "site"}))
    assert "warning bootstrap SIGWINCH does not take hold, so a rank that is stuck in C" in text
    assert "warning preloading os.urandom cannot be patched, so --preload starts fresh" in text


def test_a_semicolon_in_an_error_does_not_start_its_fix():
    def check():
        raise MachineError("a; b", "c; d")

    assert doctor._run_check(check) == doctor.Result(doctor.PROBLEM, "a; b", "c; d")


@pytest.mark.parametrize(
    ("cupy", "text", "fix"),
    [
        (
            "print('{noise'); raise ImportError('one; two')",
            "the nccl backend needs CuPy, which does not load (one; two)",
            "install oarlock's extra for your driver, cuda13 or cuda12",
        ),
        ("raise OSError('one; two')", "OSError: one; two", "reinstall CuPy"),
        ("import os; os._exit(7)", "loading CuPy ended with exit code 7", "reinstall CuPy"),
    ],
    ids=["known", "unexpected", "silent"],
)
def test_a_broken_cupy_gets_a_warning_with_its_fix(tmp_path, monkeypatch, cupy, text, fix):
    (tmp_path / "cupy.py").write_text(cupy)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = doctor._check_nccl()
    assert (result.level, result.fix) == (doctor.WARNING, fix)
    assert result.text.endswith(text)
