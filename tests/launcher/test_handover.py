"""What the keeper hands to the agent, and what each host of a real job is left to say."""

import os
import signal

import psutil
import pytest


def test_arguments_reach_the_ranks_in_a_locale_that_cannot_decode_them(sandbox):
    script = sandbox.script("print(os.fsencode(sys.argv[1]), os.environb[b'A'])")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    job = sandbox.launch("--env=A=café", script, "café", env=ascii_only).finish(0)
    assert job.lines(0) == [f"{'café'.encode()} {'café'.encode()}"]


@pytest.mark.heavy
def test_an_agent_that_outlives_its_leader_blames_no_rank_from_its_own_evidence_alone(sandbox):
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"
    script = sandbox.script(
        """
        print(os.getpid())
        await_gate("ab"[rank])
        raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
        """
    )
    meet = "--nnodes=2", f"--master=127.0.0.1:{sandbox.port()}"
    leader, other = (sandbox.launch(*meet, f"--node-rank={node}", script) for node in (0, 1))
    leader.expect("[0] ")
    victim = psutil.Process(int(other.expect("[1] ").lines(1)[0]))
    leader_agent = leader.agent()
    leader_agent.suspend()
    sandbox.open_gate("b")
    victim.wait()
    os.kill(other.agent().pid, signal.SIGTERM)
    leader_agent.kill()
    leader.finish()
    assert "rank 1 raised" not in other.finish().err


@pytest.mark.heavy
def test_the_culprits_traceback_is_not_repeated_by_a_host_that_had_the_same_error(sandbox):
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"
    script = sandbox.script(
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open_gate("ab"[rank])
        await_gate("ba"[rank])
        raise KeyError("the same everywhere")
        """
    )
    meet = "--nnodes=2", f"--master=127.0.0.1:{sandbox.port()}", "--grace=1h"
    jobs = [sandbox.launch(*meet, f"--node-rank={node}", script) for node in (0, 1)]
    assert [job.finish(1).err.count("Traceback") for job in jobs] == [1, 1]
