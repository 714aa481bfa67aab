"""The bootstrap, which runs inside each rank: a script must not see it, and cannot break it.

test_patches.py covers what happens when one of its patches cannot be installed.
"""

import ast
import sys
from pathlib import Path

import pytest

from oarlock.launcher import bootstrap

# This script prints everything in which the bootstrap might have left a trace.
SELF_PORTRAIT = """
    import multiprocessing, pickle, threading
    def square(x):
        return x * x, sys.path[0]
    if __name__ == "__main__":
        print(sys.argv, sys.path, __file__, __spec__ and __spec__.name, sorted(globals()))
        print(os.environ.get("PYTHONPATH"), os.environ.get("OARLOCK_BOOTSTRAP"), threading.active_count())
        print(sys._getframe().f_back and sys._getframe().f_back.f_code.co_name, pickle.dumps(sys.exit))
        print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)])
        print([name for name in sys.modules if name.startswith("_oarlock")])
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        for method in "fork", "spawn", "forkserver":
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.map(square, [3]))
"""


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(("program", "path"), [(["job.py"], None), (["-m", "job"], "/some/where")])
def test_a_rank_looks_like_plain_python(sandbox, program, path):
    sandbox.script(SELF_PORTRAIT)
    plain = sandbox.popen([sys.executable, *program, "x"], env={"PYTHONPATH": path}).finish(0)
    launched = sandbox.oarlock("launch", *program, "x", env={"PYTHONPATH": path})
    assert launched.lines(0) == plain.out.splitlines()
    assert launched.err == ""


@pytest.mark.parametrize(
    "path", sorted(Path(bootstrap.__file__).parent.glob("*.py")), ids=lambda path: path.name
)
def test_the_bootstrap_needs_only_the_standard_library_of_python_3_7(path):
    imported = set()
    for statement in ast.parse(path.read_text(), feature_version=(3, 7)).body:
        if isinstance(statement, ast.Import):
            imported |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            imported.add(statement.module)
    assert imported <= sys.stdlib_module_names


def test_the_users_sitecustomize_still_runs(sandbox):
    (sandbox.folder / "site").mkdir()
    (sandbox.folder / "site" / "sitecustomize.py").write_text("MINE = 'yes'")
    job = sandbox.run(
        "print(sys.modules['sitecustomize'].MINE); 1 / 0", "--env", "PYTHONPATH=site", n=1, code=1
    )
    assert job.lines(0) == ["yes"]
    assert "rank 0 raised ZeroDivisionError" in job.report


def test_a_script_that_redirects_stderr_gets_its_traceback_there(sandbox):
    job = sandbox.run("sys.stderr = open('own.log', 'w'); 1 / 0", n=1, code=1)
    assert "ZeroDivisionError" in (sandbox.folder / "own.log").read_text()
    assert "rank 0 raised ZeroDivisionError" in job.report


def test_a_script_may_close_every_descriptor(sandbox):
    source = "os.closerange(3, 999); files = [open(f'f{n}', 'w') for n in range(40)]; 1 / 0"
    assert "ZeroDivisionError" in sandbox.run(source, n=1, code=1).report
    assert not any(path.stat().st_size for path in sandbox.folder.glob("f[0-9]*"))


def test_an_isolated_interpreter_is_still_blamed(sandbox):
    job = sandbox.oarlock("launch", sys.executable, "-I", "-c", "1 / 0", code=1)
    assert "ZeroDivisionError" in job.report


def test_an_enormous_or_undecodable_message_is_cut_to_size(sandbox):
    job = sandbox.run("raise ValueError('\\udcff' + 'x' * 5_000_000)", n=1, code=1)
    assert "rank 0 raised ValueError: \\udcffxxx" in job.report
    assert len(job.err) < 120_000
