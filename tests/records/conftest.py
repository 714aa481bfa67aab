import json
import os
from unittest import mock

import pytest

from oarlock.launcher.jobs import control
from oarlock.launcher.jobs.listing import Lister


@pytest.fixture
def report(sandbox):
    """Return a function that gives `oarlock report --json` of a job, by default of the latest."""
    return lambda *job: json.loads(sandbox.call("report", "--json", "--", *job).out)


@pytest.fixture
def listed(sandbox):
    """Return a function that gives the sandbox's jobs, as `ps --all --json` lists them."""

    def list_jobs():
        with (
            mock.patch.dict(os.environ, OARLOCK_STATE_DIR=str(sandbox.state)),
            mock.patch.object(control, "find_agents", return_value=sandbox.control_sockets()),
        ):
            return json.loads(json.dumps(Lister().all()))

    return list_jobs


@pytest.fixture
def job_id(sandbox):
    """Return an id that no other test's job has, as `stop` and `wait` see all of this user's."""
    return sandbox.sockets.name
