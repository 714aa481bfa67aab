"""Starts oarlock on a machine that is hard to work on.

A *condition* is a list of words that go before a command, and change only that command's world.
"""

import os
import sys

import pytest
from harness import OARLOCK

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

SUM = """
    import numpy as np, oarlock
    print("sum", oarlock.init().all_reduce(np.array(rank + 1)))
"""


def shell(code):
    """Return the condition that some Bash code sets up, such as `ulimit -n 20`."""
    return ["bash", "-c", f'{code}\nexec "$@"', "-"]


def python(code):
    """Return the condition that some Python code sets up."""
    source = f"import os, signal, sys\n{code}\nos.execvp(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", source]


def mounts(code):
    """Return the condition that some Bash code sets up in a mount namespace of its own."""
    return ["unshare", "--mount", *shell(f"set -e; {code}")]


def stranger():
    """Return the condition of a user who has no processes, no passwd entry and no home.

    Root is exempt from the limit on processes. The capability lets this user reach the test's
    files, and lifts no limit.
    """
    user = 3_000_000 + os.getpid()
    identity = f"--reuid={user}", f"--regid={user}", "--clear-groups"
    capability = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    return ["env", "--unset=HOME", "--unset=XDG_CONFIG_HOME", "setpriv", *identity, *capability]


def start(sandbox, condition, *args, **options):
    """Start `oarlock ARGS` under a condition, and return the `Job`."""
    return sandbox.popen([*condition, *OARLOCK, *args], **options)


def two_hosts(sandbox):
    """Return the flags for a job on two hosts, whose ssh only runs a shell on this machine."""
    ssh = sandbox.folder / sandbox.shell('exec bash -c "${@: -1}"', "ssh")
    return "--master=127.0.0.1", f"--ssh={ssh}", "--hosts=a:1,b:1"


def complaints(job):
    """Return the lines of stderr, less those that only say that hosts were slow to start."""
    return [line for line in job.err.splitlines() if not line.startswith("oarlock: waiting for")]


def is_one_line(job, *phrases):
    """Say whether a command's stderr is a single error that has all of these phrases."""
    first, *others = job.err.splitlines()
    is_error = first.startswith("oarlock: error: ") and not others
    return is_error and all(phrase in first for phrase in phrases)
