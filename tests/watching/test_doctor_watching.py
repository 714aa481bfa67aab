"""`oarlock doctor` says whether the frameworks' calls can be seen."""

from importlib.util import find_spec

import pytest

pytestmark = [
    pytest.mark.peers,
    pytest.mark.timeout(400),
    pytest.mark.skipif(
        not (find_spec("torch") and find_spec("paddle")), reason="run make test-all"
    ),
]

WITHOUT_A_NAME_OF_PADDLES = """\
import sys
def remove_name(event, arguments):
    if event == "exec" and "/programs/mismatch.py" in repr(arguments[0]):
        if "paddle" in sys.modules: del sys.modules["paddle"].base.libpaddle.EagerReducer
sys.addaudithook(remove_name)
"""


def doctor(sandbox, **env):
    return " ".join(sandbox.oarlock("doctor", env=env).out.split())


def test_both_frameworks_can_be_watched(sandbox):
    assert "ok watching a mismatch was seen in PyTorch and Paddle" in doctor(sandbox)


def test_each_framework_that_cannot_be_watched_is_named(sandbox):
    site = sandbox.folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(WITHOUT_A_NAME_OF_PADDLES)
    text = doctor(sandbox, PYTHONPATH=str(site), TORCH_FR_BUFFER_SIZE="0")
    assert "warning watching this PyTorch's calls cannot be seen" in text
    assert "this Paddle's calls cannot be seen" in text
