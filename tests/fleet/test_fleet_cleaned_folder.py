"""A job with parameter servers does not depend on the temporary folder."""

import shutil

import pytest


@pytest.mark.heavy
def test_a_trainer_finds_a_server_that_starts_after_the_folder_is_cleaned(sandbox, job):
    source = """
        if fleet.is_server():
            await_gate("a")
        Model().start().train([0])
        print("trained")
    """
    running = job(source, 1, 1)
    sandbox.status(running, until=lambda ranks: any(r["state"] == "waiting" for r in ranks))
    (folder,) = sandbox.sockets.glob("oarlock-*")
    shutil.rmtree(folder)
    sandbox.open_gate("a")
    assert running.finish(0).lines(0) == ["trained"]
