"""Runs a job apart from its terminal, for `oarlock launch --detach`.

The command forks a keeper into a session of its own, and stays until the ranks have started. Until
then it prints what the job writes to stderr, and the job ends if the command does. From then on
the job has no standard streams. `agent/detaching.py` is the agent's side.
"""

import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn

from oarlock.launcher.base import program
from oarlock.launcher.keeper import Keeper


def start(flags: Sequence[tuple[str, str]], words: Sequence[str]) -> tuple[str | None, int]:
    """Return the job's id and 0, or else None and the exit code of a job that did not start."""
    messages, their_stderr = os.pipe()
    channel, their_channel = socket.socketpair()
    keeper = os.fork()
    if keeper == 0:
        os.close(messages)
        channel.close()
        _become_keeper(flags, words, their_stderr, their_channel.detach())
    os.close(their_stderr)
    their_channel.close()
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: os.kill(keeper, number))
    while text := os.read(messages, 1 << 16):
        sys.stderr.buffer.write(text)
        sys.stderr.flush()
    with channel, channel.makefile("rb") as reply:
        job_id = os.fsdecode(reply.read())
    if job_id:
        return job_id, 0
    returncode = os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
    if returncode < 0:
        return None, 128 - returncode
    return None, returncode


def _become_keeper(
    flags: Sequence[tuple[str, str]], words: Sequence[str], stderr: int, channel: int
) -> NoReturn:
    code = os.EX_SOFTWARE
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for source, target in (null, 0), (null, 1), (stderr, 2):
            os.dup2(source, target)
        os.close(stderr)
        keeper = Keeper()
        # The command waits until nobody has these open. Now only the agent has.
        os.dup2(null, 2)
        os.close(null)
        os.close(channel)
        code = keeper.run(flags, words, detach_channel=channel)
    except BaseException as error:
        code = program.report(error)
    finally:
        os._exit(code)
