"""PyTorch's waits can be freed from another thread, and its groups made again."""

import importlib.util
from pathlib import Path

import pytest

RENEWAL = Path(__file__).parent.parent / "ranks/renewal.py"


@pytest.mark.peers
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="run make test-all")
@pytest.mark.timeout(240)
@pytest.mark.parametrize("backend", ["gloo", "oarlock"])
def test_every_wait_is_freed_and_nothing_leaks(sandbox, backend):
    job = sandbox.launch("-n", "3", "--preload", "torch", RENEWAL, backend, "20").finish(0)
    assert job.out.count("done") == 3
    assert "oarlock: warning" not in job.err
    assert "frame #" not in job.err
