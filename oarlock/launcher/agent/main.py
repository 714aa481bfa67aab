"""Where the agent's process begins: it checks the job, builds the agent, and runs it."""

import contextlib
import os
import time
from collections.abc import Collection

from oarlock.errors import UsageError
from oarlock.launcher.agent import roles
from oarlock.launcher.base import program, sockets
from oarlock.launcher.description import JobDescription
from oarlock.launcher.events import Event, JobRefused
from oarlock.rendezvous import protocol


def serve(description: bytes, keeper_pipe: int, relayed: Collection[int]) -> int:
    """Run a job and return its exit code.

    The keeper passes the `relayed` signals on through its pipe, as requests.
    """
    job = protocol.decode(description, JobDescription)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(sockets.remove_folder, job.folder)  # The keeper may have been killed.
        try:
            agent = roles.build_agent(job, cleanup)
        except Exception as error:
            cause = program.cause_of(error)
            if cause is None:
                raise
            _refuse(job, cause)
            return program.REFUSED
        try:
            return agent.run(keeper_pipe, relayed)
        except Exception as error:
            return program.report(error, os.EX_OSERR)


def _refuse(job: JobDescription, error: UsageError) -> None:
    if job.caller and job.caller.channel is not None:
        refused = JobRefused(error.problem, error.fix, error.option, error.flags)
        os.write(job.caller.channel, protocol.frame(Event(time.time(), refused)))
    else:
        program.say(f"error: {error}")
