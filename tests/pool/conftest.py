import os

import pytest


@pytest.fixture
def inside(sandbox, monkeypatch):
    """Give this process the sandbox's folder and variables, which its pools then inherit."""
    monkeypatch.chdir(sandbox.folder)
    for name in os.environ.keys() - sandbox.environ.keys():
        monkeypatch.delenv(name)
    for name, value in sandbox.environ.items():
        monkeypatch.setenv(name, value)
    return sandbox
