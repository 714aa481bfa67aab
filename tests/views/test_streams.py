"""Commands whose standard streams are closed, full, or have lost their reader."""

import os
import shutil

import machine
import pytest
from harness import ROOT

# The first four print in different ways: through rich, as bytes, through Click, and line by line.
COMMANDS = [
    ["env", "-n", "2"],
    ["logs", "killed"],
    ["launch", "--help"],
    ["ps", "--watch", "--json"],
    ["env", "--json"],
    ["ps"],
    ["ps", "--all"],
    ["report"],
    ["manifest", "--image=a", "job.py"],
    ["--version"],
]
each_command = pytest.mark.parametrize("words", COMMANDS, ids=" ".join)


@pytest.fixture
def ready(sandbox):
    """Return the sandbox, with the records of some jobs."""
    shutil.copytree(ROOT / "tests/data/records-1", sandbox.state)
    return sandbox


@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(4)
@each_command
def test_a_full_stdout_is_named(ready, words):
    job = machine.start(ready, machine.shell("exec >/dev/full"), *words).finish(74)
    assert machine.is_one_line(job, "cannot write to stdout (No space left on device)")


@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(4)
@each_command
def test_a_closed_stdout_gives_no_traceback(ready, words):
    job = machine.start(ready, machine.shell("exec >&-"), *words).finish()
    if words[0] == "launch":  # A job's closed stdout stands for /dev/null.
        assert (job.code, job.err) == (0, "")
    else:
        assert job.code == 74
        assert machine.is_one_line(job, "cannot write to stdout")


@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(4)
@each_command
def test_a_command_ends_quietly_when_its_reader_has_gone(ready, words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert ready.oarlock(*words, stdout=pipe, code=141).err == ""


@pytest.mark.heavy
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&- 2>&-"])
def test_a_failing_stderr_does_not_change_the_exit_code(sandbox, redirection):
    condition = machine.shell(f"exec {redirection}")
    assert machine.start(sandbox, condition, "env", "-n", "none").finish(2).out == ""
    assert "RANK" in machine.start(sandbox, condition, "env").finish(0).out


@pytest.mark.heavy
def test_text_that_the_locale_lacks_is_escaped(sandbox):
    job = sandbox.oarlock("env", "--env=NAME=é", env={"PYTHONIOENCODING": "ascii"})
    assert "\\xe9" in job.out
