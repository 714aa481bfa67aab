"""--preload: a forked rank must behave like a fresh one, or else preloading must be refused."""

import json
import re
import signal
import sys
import textwrap

import pytest
from harness import ENDLESS_GRACE, FIRST_LINE, NO_HURRY, PATIENCE, wait_until
from test_bootstrap import SELF_PORTRAIT

from oarlock import linux
from oarlock.launcher.preload.audit import Audit

WAS_PRELOADED = "print('heavy' in sys.modules); import heavy"


def module(sandbox, source, name="heavy.py"):
    """Write a module for the job to preload."""
    (sandbox.folder / name).parent.mkdir(exist_ok=True)
    (sandbox.folder / name).write_text("import os, sys\n" + textwrap.dedent(source))


def refusal(sandbox, folder="."):
    """Return why the template would not preload `heavy`, or "". This needs no job, so is quick."""
    source = """
        from oarlock.launcher.preload.audit import Audit
        def refuse(reason):
            os.write(1, reason.encode())
            os._exit(0)
        Audit(["RANK", "LOCAL_RANK"], refuse).load(["heavy"])
    """
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "PYTHONPATH": folder}
    return sandbox.python(source, env=variables).finish(0).out


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
@pytest.mark.heavy_after(1)
def test_a_preloaded_rank_looks_like_plain_python(sandbox, program):
    module(sandbox, "")
    sandbox.script(SELF_PORTRAIT)
    plain = sandbox.popen([sys.executable, *program, "x"]).finish(0)
    launched = sandbox.oarlock("launch", "-n", "2", "--preload", "heavy,numpy", *program, "x")
    assert launched.lines(1) == plain.out.splitlines()
    assert launched.err == ""


def test_modules_are_imported_once_for_all_ranks_and_attempts(sandbox):
    heavy = """
        open("imports", "a").write(".")
        print("loading", end="")
        THREADS = os.environ["OMP_NUM_THREADS"]
    """
    module(sandbox, heavy)
    source = """
        import heavy, numpy as np, oarlock
        group = oarlock.init()
        attempt = os.environ["OARLOCK_ATTEMPT"]
        leads_its_group = os.getpid() == os.getpgrp()
        print(attempt, group.rank, group.all_reduce(np.ones(1))[0], heavy.THREADS, leads_its_group)
        group.barrier()
        assert attempt == "2" or rank == 0
    """
    flags = "--preload", "heavy,numpy", "--max-restarts", "2", "--env", "OMP_NUM_THREADS=3"
    job = sandbox.run(source, *flags, n=3, env={"PYTHONUNBUFFERED": "1"})
    assert (sandbox.folder / "imports").read_text() == "."
    assert job.lines(2) == [f"{attempt} 2 3.0 3 True" for attempt in range(3)]
    assert job.out.count("loading") == 1


@pytest.mark.heavy
def test_a_rank_gets_the_same_variables_as_a_fresh_one(sandbox):
    def variables(*flags):
        source = "import json, subprocess; print(json.dumps(subprocess.check_output(['env'], text=True)))"
        (printed,) = sandbox.run(source, "--job-id", "j", *flags).lines(1)
        return {line.partition("=")[0]: line for line in json.loads(printed).splitlines()}

    fresh = variables()
    forked = variables("--preload", "colorsys")
    assert fresh.keys() == forked.keys()
    for name, line in forked.items():
        differs_between_jobs = ":" in line or "PORT" in line or "PLANNED" in line
        assert differs_between_jobs or line == fresh[name]


def test_each_rank_and_attempt_has_its_own_random_streams(sandbox):
    library = """
        import random, numpy as np
        own = random.Random()
        bits = np.random.default_rng()
        fixed = np.random.default_rng(1)
    """
    module(sandbox, library, "site-packages/library.py")
    source = """
        import oarlock, random, numpy as np, library
        generators = [random, np.random, library.own, library.bits, library.fixed]
        print(*[generator.random() for generator in generators])
        oarlock.init().barrier()
        assert os.environ["OARLOCK_ATTEMPT"] == "1"
    """
    flags = "--preload=library", "--max-restarts=1", "--env=PYTHONPATH=site-packages"
    job = sandbox.run(source, *flags)
    # There is a row for each rank and attempt, and a column for each generator.
    rows = [line.split() for line in job.lines(0) + job.lines(1)]
    columns = zip(*rows, strict=True)
    assert [len(set(column)) for column in columns] == [4, 4, 4, 4, 1]
    assert "cannot preload" not in job.err


def test_a_rank_exits_normally(sandbox):
    heavy = "import atexit; atexit.register(lambda: print('module hook', os.environ['RANK']))"
    module(sandbox, heavy)
    source = """
        import atexit, pickle, threading
        class Mine: pass
        atexit.register(lambda: print("script hook", len(pickle.dumps(Mine())) > 0))
        def outlive_the_script():
            threading.main_thread().join()
            print("thread")
        threading.Thread(target=outlive_the_script).start()
        unclosed = open(f"unclosed{rank}", "w")
        unclosed.write("flushed at exit")
    """
    job = sandbox.run(source, "--preload", "heavy", env={"PYTHONUNBUFFERED": ""})
    assert job.lines(1) == ["thread", "script hook True", "module hook 1"]
    assert len(job.lines(0)) == 3
    assert (sandbox.folder / "unclosed1").read_text() == "flushed at exit"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("RANK = os.environ['RANK']", "read RANK, which differs by rank"),
        ("RANK = os.getenv('LOCAL_RANK', 0)", "read LOCAL_RANK"),
        ("RANK = os.environb[b'RANK']", "read RANK"),
        ("COPY = dict(os.environ)", "which differs by rank"),
        ("NAME = 'x' + os.environ.copy()['RANK']", "which differs by rank"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=(600,), daemon=True).start()",
            "started threads",
        ),
        ("OWNER = os.getpid()", "read the process id"),
        ("DATA = open(__file__)", "heavy.py open"),
        ("import mmap; SHARED = mmap.mmap(-1, 100)", "made shared memory"),
        ("import subprocess; CHILD = subprocess.Popen(['true'])", "started a process"),
        ("import random; random.seed(0)", "seeded random's"),
        ("import numpy as np; np.random.seed(0)", "seeded numpy.random's"),
        ("import numpy as np; W = np.random.rand(3)", "drew from numpy.random's"),
        ("import numpy as np; RNG = np.random.default_rng()", "drew random bytes"),
        ("sys.absent", "raised AttributeError"),
    ],
)
@pytest.mark.heavy_after(11)
def test_what_a_fork_would_get_wrong_is_named(sandbox, source, reason):
    module(sandbox, source)
    message = refusal(sandbox)
    assert message.startswith("importing heavy ")
    assert reason in message


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("COPY = dict(os.environ)", "kept a copy of"),
        ("RANK = int(os.environ.copy()['RANK'])", "read RANK"),
        ("NAME = 'x' + {**os.environ}['RANK']", "read RANK"),
        ("list(os.environ.keys()); NAME = os.environ['RANK'].strip()", "read RANK"),
        ("import tempfile; SCRATCH = tempfile.TemporaryDirectory()", "made a temporary folder"),
        ("MINE = {k: v for k, v in os.environ.items() if k.startswith('HEAVY_')}", ""),
    ],
)
def test_a_library_is_refused_only_for_what_it_keeps_or_uses(sandbox, source, reason):
    module(sandbox, source, "site-packages/heavy.py")
    message = refusal(sandbox, "site-packages")
    assert reason in message
    assert bool(message) == bool(reason)


def test_a_refusal_names_the_inner_module_at_fault_and_ranks_start_fresh(sandbox):
    module(sandbox, "import inner")
    module(sandbox, "os.environ.get('RANK')", "inner.py")
    job = sandbox.run(WAS_PRELOADED, "--preload", "heavy")
    (message,) = (line for line in job.err.splitlines() if "cannot preload" in line)
    assert message.startswith("oarlock: cannot preload: importing heavy read RANK")
    assert "(in inner)" in message
    assert job.lines(0) == job.lines(1) == ["False"]


def test_a_module_that_starts_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(linux, "open_files", lambda: {99: "/dev/nvidiactl"})
    assert "started CUDA" in next(Audit([], pytest.fail)._leftovers())


def test_harmless_imports_and_lazy_attributes_are_preloaded(sandbox):
    harmless = """
import logging, random, threading
logging.basicConfig(filename="shared.log"); logging.warning("loaded")
SIZE, INSIDE = os.environ["WORLD_SIZE"], "RANK" in os.environ
MINE = {k: os.environ[k] for k in os.environ if k.startswith("HEAVY_")}
FIXED = random.Random(1).random()
thread = threading.Thread(); thread.start(); thread.join()
"""
    module(sandbox, harmless + "def __getattr__(name): return __import__('colorsys')")
    job = sandbox.run(
        f"{WAS_PRELOADED}; print('colorsys' in sys.modules)", "--preload=heavy:Trainer"
    )
    assert (job.lines(1), job.err) == (["True", "True"], "")


def test_a_script_that_sets_a_variable_before_its_import_is_not_preloaded(sandbox):
    module(sandbox, "MODE = os.environ.get('HEAVY_MODE')")
    source = """
        os.environ["HEAVY_MODE"] = "fast"
        import heavy
        print(heavy.MODE)
    """
    job = sandbox.run(source, "--preload", "heavy")
    assert "before the script sets HEAVY_MODE" in job.err
    assert job.lines(1) == ["fast"]


@pytest.mark.heavy
def test_a_late_variable_that_the_scripts_text_does_not_show_gets_a_warning(sandbox):
    module(sandbox, "MODE = os.environ.get('HEAVY_MODE'), os.environ.get('HEAVY_SIZE')")
    source = """
        os.environ.update(HEAVY_MODE="fast", OTHER="1")
        import heavy
        os.environ["HEAVY_SIZE"] = "1"
    """
    (warning,) = re.findall("job.py.*", sandbox.run(source, "--preload", "heavy", n=1).err)
    assert f"job.py:{FIRST_LINE}: RuntimeWarning: HEAVY_MODE is set too late" in warning


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--preload", "troch", "job.py"], "--preload troch: "),
        (["--preload", "a:b:c", "job.py"], "expected MODULE or MODULE:ATTRIBUTE"),
        (["--preload", "numpy", "sh", "-c", "true"], "no wrapper"),
        (["--preload", "numpy", sys.executable, "-I", "job.py"], "no wrapper"),
    ],
)
@pytest.mark.heavy_after(2)
def test_what_cannot_be_preloaded_is_refused(sandbox, words, message):
    sandbox.script("")
    assert message in sandbox.oarlock("launch", *words, code=2).err


@pytest.mark.heavy
def test_a_failure_is_reported_as_from_a_fresh_rank(sandbox):
    report = sandbox.run("assert rank == 0\nforever()", "--preload", "colorsys", code=1).report
    assert f'job.py", line {FIRST_LINE}, in <module>' in report
    assert report.count("File ") == 1


@pytest.mark.heavy
def test_restarts_go_on_if_the_template_dies(sandbox):
    source = """
        print(os.getpid())
        await_gate("a")
        assert os.environ["OARLOCK_ATTEMPT"] == "1"
    """
    job = sandbox.start(source, "--preload", "colorsys", "--max-restarts", "1", n=1).expect("\n")
    rank_pid = int(job.lines(0)[0])
    wait_until(lambda: len(job.agent().children()) == 2, "only the rank and the template are left")
    (template,) = [child for child in job.agent().children() if child.pid != rank_pid]
    template.kill()
    sandbox.open_gate("a")
    assert "has died" in job.finish(0).err


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.heavy_after(1)
def test_a_job_can_be_stopped_while_it_preloads(sandbox, number, code):
    module(sandbox, "import time; print('loading'); time.sleep(600)")
    job = sandbox.start("print('ran')", "--preload", "heavy").expect("loading")
    assert "ran" not in job.signal(number).finish(code).out


@pytest.mark.heavy
def test_forked_ranks_die_when_the_keeper_and_the_agent_are_both_killed(sandbox):
    job = sandbox.start("print('ready'); forever()", "--preload", "colorsys").expect("ready", 2)
    sandbox.kill_keeper_and_agent(job)
    assert sandbox.survivors(within=PATIENCE) == []


@pytest.mark.heavy
def test_a_rank_that_will_be_restarted_still_runs_its_hooks_and_flushes_its_files(sandbox):
    module(sandbox, "import atexit; atexit.register(print, 'module hook'); LOG = open('log', 'a')")
    source = """
        import atexit, heavy
        heavy.LOG.write(".")
        atexit.register(print, "script hook")
        unclosed = open("unclosed", "a")
        unclosed.write(os.environ["OARLOCK_ATTEMPT"])
        sys.exit(3)
    """
    flags = "--preload", "heavy", "--max-restarts", "1", "--log-dir", "logs"
    buffered = {"PYTHONUNBUFFERED": ""}
    job = sandbox.run(source, ENDLESS_GRACE, *flags, n=1, code=3, env=buffered, setup=NO_HURRY)
    assert job.lines(0) == ["script hook", "module hook"] * 2
    assert (sandbox.folder / "unclosed").read_text() == "01"
    assert (sandbox.folder / "log").read_text() == ".."
    assert sandbox.outcome()["earlier_failures"][0]["exit_code"] == 3


@pytest.mark.heavy
def test_only_a_rank_that_will_be_restarted_skips_finalisers_after_a_change_of_hosts(sandbox):
    """A host leaves, which begins attempt 1 but leaves the only restart for attempt 2."""
    module(sandbox, "")
    script = sandbox.script(
        """
        attempt = os.environ["OARLOCK_ATTEMPT"]
        class Finalised:
            def __del__(self, write=os.write, line=f"finalised in {attempt}\\n".encode()):
                write(1, line)
        if attempt == "0":
            print("attempt 0 runs", file=sys.stderr)
            forever()
        kept = Finalised()
        sys.exit(3)
        """
    )
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"
    flags = [f"--master=127.0.0.1:{sandbox.port()}", "--nnodes=1:2", "--max-restarts=1"]
    flags += ["-n", 1, "--preload=heavy", ENDLESS_GRACE]
    # The hub waits for the second host for as long as that takes, but only before attempt 0.
    wait_for_both = """
        from oarlock.rendezvous.hub.state import _Job
        consider = _Job.consider_next_round
        def wait_for_two_hosts(job):
            if job.roster.host_count == 2:
                _Job.consider_next_round = consider
                return consider(job)
        _Job.consider_next_round = wait_for_two_hosts
    """
    first = sandbox.launch(*flags, "--node-rank=0", script, setup=wait_for_both)
    second = sandbox.launch(*flags, "--node-rank=1", script)
    second.expect("attempt 0 runs").signal(signal.SIGTERM).finish(143)
    assert first.finish(3).lines(0) == ["finalised in 2"]
