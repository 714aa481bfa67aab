"""Fixtures that run a fleet script as a real job, or in the test's own process."""

import os
import textwrap

import pytest
from fleet_scripts import IMPORTS, RANKS

from oarlock.graph.program import unique_name_guard
from oarlock.train import static


@pytest.fixture
def job(sandbox):
    """Start a script on so many servers and trainers. With no servers, the job is collective.

    By default oarlock is imported once for all processes, which halves the cost of a short job.
    """
    sandbox.environ["PYTHONPATH"] = str(RANKS)

    def start(source, servers, trainers, *flags, name="job.py", preload=True):
        if preload:
            flags = "--preload=oarlock.fleet", *flags
        init = f"fleet.init(is_collective={not servers})\n"
        script = sandbox.script(IMPORTS + init + textwrap.dedent(source), name)
        if servers:
            return sandbox.launch(
                "--server_num", servers, "--trainer_num", trainers, *flags, script
            )
        return sandbox.launch("-n", trainers, *flags, script)

    return start


@pytest.fixture
def fresh_programs(tmp_path, monkeypatch):
    """Give the test its own folder, variables, default programs and scope."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ""})
    programs = static.program_guard(static.Program(), static.Program())
    with programs, static.scope_guard(static.Scope()), unique_name_guard():
        yield


@pytest.fixture
def run_alone(sandbox, fresh_programs, monkeypatch):
    """Run a script in this process, as a lone trainer. Jobs are compared with its results."""
    monkeypatch.syspath_prepend(RANKS)

    def run(source):
        exec(IMPORTS + "fleet.init()\n" + textwrap.dedent(source), {"rank": 0})

    return run
