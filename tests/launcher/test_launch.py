"""How `oarlock launch` starts its ranks: their arguments, streams and limits, and its imports."""

import json
import resource
import subprocess
import sys

import pytest
from harness import OARLOCK, ROOT

ECHO = "import json; print(json.dumps(sys.argv[1:]))"
# Each of these could be taken for a flag of oarlock's, or be changed by a shell or by decoding.
ARGUMENTS = [
    "--log",
    "x",
    "--r=16",
    "-m",
    "y",
    "--help",
    "-n",
    "9",
    "--",
    "",
    "a b",
    '{"k": "$HOME"}',
    "\udcff",
]


@pytest.mark.parametrize(
    "program", [["job.py"], ["-m", "job"], [sys.executable, "job.py"], ["--", "job.py"]]
)
@pytest.mark.heavy_after(2)
def test_what_follows_the_script_reaches_it_untouched(sandbox, program):
    sandbox.script(ECHO)
    job = sandbox.oarlock("launch", "-n", "2", *program, *ARGUMENTS)
    assert [json.loads(job.lines(rank)[0]) for rank in range(2)] == [ARGUMENTS] * 2


def test_any_program_can_be_a_rank(sandbox):
    flags = "-n", 2, "--env", "A=(x) =$y", "--env", "B="
    command = "sh", "-c", 'echo "$RANK $A [$B] $http_proxy"'
    job = sandbox.launch(*flags, *command, env={"http_proxy": "p.invalid"}).finish(0)
    assert sorted(job.out.splitlines()) == [f"[{n}] {n} (x) =$y [] p.invalid" for n in (0, 1)]


@pytest.mark.parametrize(
    ("text", "hint"), [("echo hi\n", "#!/bin/sh"), ("#!/bin/sh\r\necho hi\r\n", "Windows")]
)
@pytest.mark.heavy_after(1)
def test_a_program_that_cannot_start_says_why(sandbox, text, hint):
    (sandbox.folder / "job.sh").write_bytes(text.encode())
    (sandbox.folder / "job.sh").chmod(0o755)
    assert hint in sandbox.launch("-n", 2, "--max-restarts=3", "job.sh").finish(126).err


def test_only_rank_0_reads_stdin(sandbox):
    job = sandbox.start("print(repr(sys.stdin.read()))", stdin=subprocess.PIPE)
    job.process.stdin.write(b"typed")
    job.process.stdin.close()
    assert (job.finish(0).lines(0), job.lines(1)) == (["'typed'"], ["''"])


def test_closed_standard_streams_do_no_harm(sandbox):
    sandbox.script("print('x'); open(f'ran{rank}', 'w')")
    with_closed_streams = "sh", "-c", '"$@" <&- >&- 2>&-', "sh"
    sandbox.popen([*with_closed_streams, *OARLOCK, "launch", "-n", 2, "job.py"]).finish(0)
    assert (sandbox.folder / "ran1").exists()


@pytest.mark.heavy
def test_a_job_can_run_inside_a_rank(sandbox):
    sandbox.script("import oarlock; print(oarlock.init().size)", "inner.py")
    source = """
        import subprocess
        command = [sys.executable, "-m", "oarlock", "launch", "-n", "3", "inner.py"]
        subprocess.run(command, check=True)
    """
    assert sorted(sandbox.run(source).lines(1)) == ["[0] 3", "[1] 3", "[2] 3"]


def launch_256_ranks(sandbox, hard_limit):
    """Start 256 ranks with a soft limit of 64 open files, which is far too few for them."""

    def set_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard_limit))

    return sandbox.launch("-n", 256, "echo", "up", preexec_fn=set_limit)


@pytest.mark.heavy
def test_the_soft_limit_on_open_files_is_raised(sandbox):
    assert launch_256_ranks(sandbox, hard_limit=4096).finish(0).out.count("up") == 256


def test_a_hard_limit_on_open_files_that_is_too_low_is_named(sandbox):
    assert "ulimit -Hn" in launch_256_ranks(sandbox, hard_limit=128).finish(2).err


def test_the_launcher_imports_nothing_heavy(sandbox):
    command = [sys.executable, "-X", "importtime", "-m", "oarlock", "launch", "true"]
    job = sandbox.popen(command).finish(0)
    imported = {line.rpartition("|")[2].strip() for line in job.err.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "rich", "psutil", "asyncio", "pydantic", "pynvml"}


def test_importing_oarlock_loads_nothing(sandbox):
    source = "before = set(sys.modules); import oarlock; print(set(sys.modules) - before)"
    job = sandbox.popen([sys.executable, "-c", f"import sys; {source}"]).finish(0)
    assert job.out == "{'oarlock'}\n"


@pytest.mark.heavy
def test_the_digits_example_learns_and_matches_one_rank(sandbox):
    example = ROOT / "examples" / "digits.py"
    job = sandbox.launch("-n", 2, "--device", "cpu", example, "--epochs", 30).finish(0)
    backend, accuracy, difference = job.lines(0)
    assert backend == "backend: shm, ranks: 2"
    assert float(accuracy.split()[2].rstrip("%")) >= 95
    assert float(difference.split()[-1]) < 1e-12
    assert "30/30" in job.err
