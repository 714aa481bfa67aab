"""Trainers and a server that no launcher has started.

They use CURVE over TCP, and a closed connection is their only sign of an exit.
"""

import itertools
import re
import signal
import sys

import pytest
from fleet_scripts import IMPORTS, RANKS, assert_alike


@pytest.fixture
def start(sandbox):
    """Start a process of a job with one server and two trainers, and wait for its model."""
    sandbox.environ |= {
        "PYTHONPATH": str(RANKS),
        "HOME": str(sandbox.folder),
        "XDG_CONFIG_HOME": None,
        "PYTHONUNBUFFERED": "1",
    }
    servers = [f"127.0.0.1:{sandbox.port()}"]
    script_numbers = itertools.count()

    def start(role, id, source="", barrier=True, **env):
        arguments = f"role=fleet.Role.{role}, current_id={id}, server_endpoints={servers}"
        lines = [
            IMPORTS,
            f"fleet.init(fleet.UserDefinedRoleMaker({arguments}, worker_num=2))",
            f"model = Model(launch_barrier={barrier})",
            "print('built')",
            "model.start()",
            "print('started')",
            source,
        ]
        script = sandbox.script("\n".join(lines), f"job{next(script_numbers)}.py")
        return sandbox.popen([sys.executable, script], env=env).expect("built")

    return start


def test_processes_may_start_in_any_order(sandbox, start):
    source = "model.train(range(3))\nmodel.store('x')"
    without_barrier = start("WORKER", 1, source, barrier=0).expect("started")
    with_barrier = start("WORKER", 0, source)
    server = start("SERVER", 0)
    assert [each.finish(0).err for each in (without_barrier, with_barrier, server)] == [""] * 3
    assert_alike(sandbox, "x-0", "x-1")
    assert (sandbox.folder / ".config/oarlock/token").stat().st_mode & 0o777 == 0o600


@pytest.mark.heavy
def test_a_wrong_token_and_a_second_id_are_refused(start):
    server = start("SERVER", 0)
    wrong_token = start("WORKER", 1, OARLOCK_TOKEN="another")
    first = start("WORKER", 0, "model.train([0])").expect("started")
    assert "trainer 0 has connected before" in start("WORKER", 0).finish(1).err
    assert "does not accept this job's token" in wrong_token.finish(1).err
    second = start("WORKER", 1, "model.train([0])")
    for each in second, first, server:
        each.finish(0)


@pytest.mark.heavy
def test_deaths_are_noticed(start):
    server = start("SERVER", 0)
    victim = start("WORKER", 0, "forever()").expect("started")
    survivor = start("WORKER", 1, "model.train([0])\nprint('alone')\nmodel.train(range(10**9))")
    victim.signal(signal.SIGKILL).finish()
    survivor.expect("alone")
    server.expect("trainer 0 has died").signal(signal.SIGKILL).finish()
    assert re.search("PeerLost: .* server 0 at 127.0.0.1:.* has died", survivor.finish(1).err)
