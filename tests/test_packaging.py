"""Installs the project as users do, and runs it away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), text=True, stdout=-1, stderr=subprocess.STDOUT, **options
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository with the working tree's files, less those that git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    target = tmp_path / "clone"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, target / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ["init"], ["add", "."], [*author, "commit", "--message=test"]:
        run("git", *command, cwd=target)
    return target


@pytest.fixture
def bin_folder(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv" / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(sandbox, clone, bin_folder, source):
    if source == "wheel":  # by way of an sdist, which must therefore be complete
        run(bin_folder / "pip", "install", "build")
        run(bin_folder / "python", "-m", "build", clone)
        (wheel,) = (clone / "dist").glob("*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        assert {"oarlock/py.typed", "oarlock/kernels/fused/formulas.h"} <= set(names)
        assert sum(name.endswith(".so") for name in names) == 3
        run(bin_folder / "pip", "install", f"{wheel}[examples]")
    else:
        run(bin_folder / "pip", "install", f"git+{clone.as_uri()}", "scikit-learn", "tqdm")
    shutil.copy(clone / "examples" / "digits.py", sandbox.folder)
    shutil.rmtree(clone)
    job = sandbox.popen(
        [bin_folder / "oarlock", "launch", "-n", "2", "--device", "cpu", "digits.py"]
    )
    assert job.finish(0).lines(0)[0] == "backend: shm, ranks: 2"
    assert float(job.lines(0)[1].split()[2].rstrip("%")) >= 95
    script = sandbox.script("import paddle; print(paddle.__version__)")
    compat = sandbox.popen([bin_folder / "python", "-m", "oarlock.compat", script])
    assert compat.finish(0).out.startswith("oarlock")


def test_without_a_compiler_it_installs_and_says_what_is_lost(sandbox, clone, bin_folder):
    said = run(
        bin_folder / "pip", "install", "--verbose", clone, env=os.environ | {"CC": "/no/such/cc"}
    )
    assert "collectives go over TCP" in said
    oarlock = bin_folder / "oarlock"
    sandbox.script(
        "import numpy, oarlock; g = oarlock.init(); print(g.backend, g.all_reduce(numpy.ones(1)))"
    )
    assert sandbox.popen([oarlock, "launch", "-n", "2", "job.py"]).finish(0).lines(0) == [
        "tcp [2.]"
    ]
    sandbox.script("import oarlock; oarlock.init('shm')")
    report = sandbox.popen([oarlock, "launch", "-n", "2", "job.py"]).finish(1).report
    assert "install a C compiler" in report
    assert "fix: install a C compiler" in sandbox.popen([oarlock, "doctor"]).finish(0).out
    training = ROOT / "tests" / "ranks" / "data_parallel.py"
    assert "the same as" in sandbox.popen([oarlock, "launch", "-n", "2", training]).finish(0).out
