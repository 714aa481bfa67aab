"""These tests install the project into a new virtual environment, as users do, and run it there.

They cover a wheel, and an installation from git on machines with and without a C compiler.
"""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def run(*command, **options):
    """Run a command that must succeed, and return all of its output."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """Return a new git repository with the working tree's files, except those that git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    target = tmp_path / "clone"
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.splitlines():
        # git also lists a file whose deletion has not been staged.
        if (ROOT / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, target / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", "init", cwd=target)
    run("git", "add", ".", cwd=target)
    run("git", *author, "commit", "--message=test", cwd=target)
    return target


@pytest.fixture
def bin_folder(tmp_path):
    """Make an empty virtual environment, and return the folder that holds its programs."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    return tmp_path / "venv" / "bin"


def install(bin_folder, *arguments, **options):
    """Run `pip install` for the environment. Most of its time would go into making .pyc files."""
    pip = sys.executable, "-m", "pip", "--python", bin_folder / "python"
    return run(*pip, "install", "--no-compile", *arguments, **options)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_main_job(sandbox, clone, bin_folder, source):
    if source == "wheel":
        # `build` makes the wheel from an sdist, so this also checks that the sdist is complete.
        install(bin_folder, "build", "setuptools")
        no_debug_info = os.environ | {"CFLAGS": "-g0"}  # which takes long to make
        run(bin_folder / "python", "-m", "build", "--no-isolation", clone, env=no_debug_info)
        (wheel,) = (clone / "dist").glob("*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        assert {"oarlock/py.typed", "oarlock/kernels/fused/formulas.h"} <= set(names)
        assert sum(name.endswith(".so") for name in names) == 4
        install(bin_folder, f"{wheel}[examples]")
    else:
        install(bin_folder, f"git+{clone.as_uri()}", "scikit-learn", "tqdm")

    # The source is removed, to show that the installed copy does not depend on it.
    shutil.copy(clone / "examples" / "digits.py", sandbox.folder)
    shutil.rmtree(clone)
    job = sandbox.popen(
        [bin_folder / "oarlock", "launch", "-n", "2", "--device", "cpu", "digits.py"]
    )
    lines = job.finish(0).lines(0)
    assert lines[0] == "backend: shm, ranks: 2"
    accuracy = float(lines[1].split()[2].rstrip("%"))
    assert accuracy >= 95

    script = sandbox.script("import paddle; print(paddle.to_tensor.__module__)")
    compat = sandbox.popen([bin_folder / "python", "-m", "oarlock.compat", script])
    assert compat.finish(0).out.startswith("oarlock")


def test_without_a_compiler_it_installs_and_says_what_is_lost(sandbox, clone, bin_folder):
    no_compiler = os.environ | {"CC": "/no/such/cc"}
    pip_output = install(bin_folder, "--verbose", f"git+{clone.as_uri()}", env=no_compiler)
    assert "collectives go over TCP" in pip_output
    oarlock = bin_folder / "oarlock"

    def launch(script):
        return sandbox.popen([oarlock, "launch", "-n", "2", script])

    default_backend = sandbox.script(
        "import numpy, oarlock; g = oarlock.init(); print(g.backend, g.all_reduce(numpy.ones(1)))"
    )
    assert launch(default_backend).finish(0).lines(0) == ["tcp [2.]"]

    needs_shm = sandbox.script("import oarlock; oarlock.init('shm')")
    assert "install a C compiler" in launch(needs_shm).finish(1).report
    assert "fix: install a C compiler" in sandbox.popen([oarlock, "doctor"]).finish(0).out

    training = ROOT / "tests" / "ranks" / "data_parallel.py"
    assert "the same as" in launch(training).finish(0).out
