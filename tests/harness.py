'''The test harness runs real jobs, and finds whatever they leave behind.

A test asks for the `sandbox` fixture, which is a `Sandbox`: an empty folder and a clean
environment in which to start jobs. The simplest test gives `sandbox.run` the source of a script.
That method writes the script to `job.py`, runs `oarlock launch -n 2 job.py`, waits for the end,
checks that the exit code is 0, and returns a `Job` that holds the output:

    def test_each_rank_knows_its_number(sandbox):
        job = sandbox.run("print('I am', rank)")
        assert job.lines(1) == ["I am 1"]

Further positional arguments are flags for `oarlock launch`. `n=3` sets the number of ranks,
`code=1` expects that exit code, and `env={...}` changes variables. Every script starts with
`PRELUDE`, so it can use `os`, `select`, `signal`, `sys` and `rank` without importing them.

Tests never sleep to put events in order. They use `Job.expect`, `Sandbox.status` and gates. A
*gate* is an event that the test and all of its processes share: `await_gate("a")` blocks until
anyone has called `open_gate("a")`, and the gate then stays open. There are four gates, "a" to "d".
To act while a job runs, use `sandbox.start`, which does not wait for the end:

    def test_a_barrier_waits_for_a_late_rank(sandbox):
        source = """
            import oarlock
            group = oarlock.init()
            if rank == 1:
                await_gate("a")
            group.barrier()
            print("done")
        """
        job = sandbox.start(source)
        sandbox.status(job, until=lambda ranks: ranks[0]["state"] == "waiting")
        sandbox.open_gate("a")
        assert job.finish(0).lines(0) == ["done"]

No test may depend on beating a deadline, because the machine may be busy. Each deadline in a test
is therefore of one of two kinds:

- It must fire: the job can end in no other way, and the assertions hold whenever it fires. Such a
  deadline can be very short.
- It cannot fire: it is `NEVER`, or `ENDLESS_GRACE`. For a deadline that has no flag, pass
  `setup=set_constant(...)`.

A rule about what happens just before a deadline is tested in-process, with a fake clock.

When a test ends, the fixture fails it if its jobs left a process or a socket file behind.
'''

import contextlib
import io
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pexpect
import psutil
import pyte

from oarlock import cli
from oarlock.env.kinds import ACCELERATORS
from oarlock.errors import UsageError
from oarlock.launcher.jobs import control
from oarlock.launcher.jobs.listing import Lister

ROOT = Path(__file__).parent.parent
OARLOCK = [sys.executable, "-m", "oarlock"]

# A test fails if it waits for this many seconds for an event. That is less than pytest's own
# timeout, so that the failure can still show what the job has printed.
PATIENCE = 45

# No test runs for this many seconds, so a deadline of this length cannot fire.
NEVER = 10 * 3600
# With this flag, a rank that handles or ignores its stop signal is never killed for being slow.
ENDLESS_GRACE = f"--grace={NEVER}"

# These are the names of the gates. Each gate is a FIFO in the sandbox's folder. Opening the gate
# writes a byte that nobody ever reads, so the FIFO stays readable for everyone who waits on it.
GATES = "abcd"

# Every script starts with these lines. `forever()` keeps a rank alive until it is stopped.
PRELUDE = """\
import os, select, signal, sys
rank = int(os.environ.get("RANK", 0))
def await_gate(name): select.select([os.open(f"gate-{name}", os.O_RDWR)], [], [])
def open_gate(name): os.write(os.open(f"gate-{name}", os.O_RDWR), b".")
def forever():
    while True: select.select([], [], [], 1)
"""
# In `job.py`, the first line of the test's own source has this line number.
FIRST_LINE = PRELUDE.count("\n") + 1

# Jobs do not inherit the variables whose names start like this, because they change what jobs do.
_UNWANTED = (
    "PYTHON",
    "PYTEST_ADDOPTS",
    "OARLOCK_",
    "PADDLE_",
    "PET_",
    "OMP_",
    "TORCHELASTIC",
    "NO_COLOR",
    "RANK",
    "COLUMNS",
    "LINES",
)

_TERMINAL_SIGNALS = signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP

# `Sandbox.status` reads the status this often, in seconds. `cpu_percent` is measured from one
# reading to the next, so a much shorter interval would make it meaningless.
_STATUS_INTERVAL = 0.2


def clean_environment():
    """Return this process's variables, without those that affect a job, and with GPUs hidden."""
    device_masks = {kind.mask for kind in ACCELERATORS}
    environ = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_UNWANTED) and name not in device_masks
    }
    environ["CUDA_VISIBLE_DEVICES"] = ""
    # The records of a test's jobs must not push out the developer's own. See conftest.py.
    environ["OARLOCK_STATE_DIR"] = os.environ.get("OARLOCK_STATE_DIR", "")
    # When NumPy is imported, OpenBLAS starts threads that spin for 50 ms of CPU time each before
    # they sleep. With this setting the threads still exist, but they sleep at once.
    environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
    return environ


def set_constant(path, value):
    """Return source for `Sandbox.launch(setup=...)` that changes one of oarlock's constants.

    `path` is the module and the name, such as "oarlock.launcher.base.tree.PATIENCE". The source
    fails if there is no such constant, so that a rename cannot go unnoticed.
    """
    module, _, name = path.rpartition(".")
    return f"import {module}; assert hasattr({module}, {name!r}); {path} = {value!r}\n"


# However long --grace is, the agent waits only a few seconds for a culprit to show itself, or for
# a failed script to exit. This setup lifts that limit.
NO_HURRY = set_constant("oarlock.launcher.agent.shutdown.LONGEST_WAIT", NEVER)


def wait_until(condition, what):
    """Poll until `condition()` is true. This is for changes that come with no event."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still not so: {what}"
        time.sleep(0.02)


def usual_signals():
    """Restore the default action of the terminal's signals. This runs in a new child process.

    A child inherits ignored signals, and pytest may have been started with some of them ignored,
    for example by `nohup` or in the background of a shell script.
    """
    for number in _TERMINAL_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _ignores_a_terminal_signal():
    return any(signal.getsignal(number) == signal.SIG_IGN for number in _TERMINAL_SIGNALS)


class Job:
    """A Job is a running command, and what it has printed so far.

    Output is collected only while the test is inside `read`, `expect` or `finish`. The methods
    that wait or signal return the job, so they can be chained:

        job.expect("ready", 2).signal(signal.SIGTERM).finish(143)
    """

    def __init__(self, command, patience, **options):
        """Start the command. `options` go to `subprocess.Popen`."""
        self.patience = patience
        defaults = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        # A `preexec_fn` makes Python copy this large process with fork, where it would otherwise
        # use the much faster vfork. So it is passed only when it is needed.
        if _ignores_a_terminal_signal():
            defaults["preexec_fn"] = usual_signals
        self.process = subprocess.Popen(command, **(defaults | options))
        self.pid = self.process.pid
        self.raw = {"out": bytearray(), "err": bytearray()}
        self.pipes = {}  # maps each pipe that is still open to its key in `raw`
        if self.process.stdout:
            self.pipes[self.process.stdout] = "out"
        if self.process.stderr:
            self.pipes[self.process.stderr] = "err"

    @property
    def out(self):
        """Return the text that has been read from standard output."""
        return self.raw["out"].decode(errors="replace")

    @property
    def err(self):
        """Return the text that has been read from standard error."""
        return self.raw["err"].decode(errors="replace")

    @property
    def code(self):
        """Return the exit code, or None before the job has finished."""
        return self.process.returncode

    @property
    def report(self):
        """Return the last failure report, or all of standard error if there is no report."""
        return self.err.rpartition("── oarlock: job")[2]

    def read(self):
        """Wait until the job prints something or closes a pipe, and collect that output."""
        ready, _, _ = select.select(list(self.pipes), [], [], self.patience)
        assert ready, f"the job went quiet:\n{self.out[-2000:]}\n{self.err[-2000:]}"
        for pipe in ready:
            data = os.read(pipe.fileno(), 1 << 20)
            self.raw[self.pipes[pipe]] += data
            if not data:
                pipe.close()
                del self.pipes[pipe]

    def read_waiting(self):
        """Collect the output that has come so far, so that a full pipe cannot hold up the job."""
        while self.pipes and select.select(list(self.pipes), [], [], 0)[0]:
            self.read()

    def expect(self, text, times=1):
        """Wait until `text` has appeared `times` times since the start, on either stream."""
        while (self.out + self.err).count(text) < times:
            assert self.pipes, f"the job ended without {text!r}:\n{self.out}\n{self.err}"
            self.read()
        return self

    def finish(self, code=None):
        """Wait for the job to end. If `code` is given, check that it is the exit code."""
        while self.pipes:
            self.read()
        self.process.wait(self.patience)
        assert code in (None, self.code), f"exit code {self.code}:\n{self.out[-3000:]}\n{self.err}"
        return self

    def signal(self, number):
        """Send a signal to the process that the test started."""
        self.process.send_signal(number)
        return self

    def lines(self, rank):
        """Return the lines that a rank printed to standard output, without their `[0]` tags."""
        return re.findall(rf"^(?:[\w.-]+ )?\[{rank}\] (.*)$", self.out, re.MULTILINE)

    def agent(self):
        """Return the job's agent, which is the keeper's only child, as a `psutil.Process`."""
        (agent,) = psutil.Process(self.pid).children()
        return agent


class _FinishedCall(Job):
    """This has the output of `Sandbox.call`, and no process."""

    def __init__(self, out, err):
        self.raw = {"out": out, "err": err}


class Terminal:
    """A Terminal runs a command on a real pty, and emulates the screen that a person would see."""

    def __init__(self, command, cwd, env, rows=40, columns=100):
        self.screen = pyte.Screen(columns, rows)
        self.stream = pyte.ByteStream(self.screen)
        self.child = pexpect.spawn(
            command[0],
            command[1:],
            cwd=cwd,
            env=env,
            dimensions=(rows, columns),
            preexec_fn=usual_signals,
        )
        self.child.delaybeforesend = None

    @property
    def text(self):
        """Return what is on the screen. Lines that have scrolled away are not included."""
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip()

    def read(self):
        """Wait for more output, and draw it on the screen."""
        self.stream.feed(self.child.read_nonblocking(1 << 16, PATIENCE))

    def expect(self, text, times=1):
        """Wait until the screen shows `text` at least `times` times."""
        try:
            while self.text.count(text) < times:
                self.read()
        except (pexpect.EOF, pexpect.TIMEOUT):
            raise AssertionError(f"no {text!r} on the screen:\n{self.text}") from None
        return self

    def type(self, keys):
        r"""Press these keys. For example, "\x03" is Ctrl-C."""
        self.child.send(keys)
        return self

    def finish(self, code):
        """Wait for the command to end, and check its exit code."""
        with contextlib.suppress(pexpect.EOF):
            while True:
                self.read()
        self.child.wait()
        assert self.child.exitstatus == code, self.text
        return self


class Sandbox:
    """A Sandbox is a folder and an environment in which a test runs its jobs.

    `folder` is the working directory of every job. `sockets` is their TMPDIR, where oarlock puts
    its socket files. All descendants of a job inherit that variable, so it also identifies the
    sandbox's processes. A test may change `environ` to affect the jobs that it starts afterwards.
    """

    def __init__(self, folder, sockets, patience=PATIENCE):
        self.patience = patience
        self.folder = folder
        self.sockets = sockets
        self.environ = clean_environment() | {"TMPDIR": str(sockets), "TERM": "xterm"}
        self.state = folder.with_name(f"{folder.name}-state")  # The jobs' records are below it.
        self.environ["OARLOCK_STATE_DIR"] = str(self.state)
        self._reserved_ports = []
        # The sandbox keeps each FIFO open, because a FIFO that nobody has open loses its bytes.
        self.gates = {}
        for name in GATES:
            os.mkfifo(folder / f"gate-{name}")
            self.gates[name] = os.open(folder / f"gate-{name}", os.O_RDWR)

    def script(self, source, name="job.py"):
        """Write `PRELUDE` and the dedented source to a Python file, and return the file's name."""
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
        return name

    def shell(self, source, name="job.sh"):
        """Write an executable Bash script, in which `$PY` is this Python, and return its name."""
        (self.folder / name).write_text(f"#!/bin/bash\nPY={sys.executable}\n{source}\n")
        (self.folder / name).chmod(0o755)
        return name

    def port(self):
        """Reserve a TCP port until the end of the test, and return its number.

        The sandbox binds the port with SO_REUSEADDR and does not listen on it. A job can therefore
        listen there, but the kernel gives the port to nobody who asks for a free one.
        """
        reservation = socket.socket(socket.AF_INET6)
        self._reserved_ports.append(reservation)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("::", 0))
        return reservation.getsockname()[1]

    def open_gate(self, name):
        """Release everyone who waits at the gate, and everyone who comes to it later."""
        os.write(self.gates[name], b".")

    def await_gate(self, name):
        """Wait until a script has opened the gate."""
        ready, _, _ = select.select([self.gates[name]], [], [], PATIENCE)
        assert ready, f"nobody opened gate {name}"

    def popen(self, command, env=None, **options):
        """Start any command in the sandbox, and return its `Job`.

        `env` adds variables for this command, or removes those whose value is None. `options` go
        to `subprocess.Popen`. The other methods that return a `Job` take the same keywords.
        """
        merged = self.environ | (env or {})
        environ = {name: value for name, value in merged.items() if value is not None}
        words = [str(word) for word in command]
        return Job(words, self.patience, cwd=self.folder, env=environ, **options)

    def oarlock(self, *args, code=0, **options):
        """Run `oarlock ARGS` to its end, check the exit code, and return the `Job`."""
        return self.popen([*OARLOCK, *args], **options).finish(code)

    def call(self, *args, code=0, env=None):
        """Do what `oarlock` does, but in this process, which is many times quicker.

        This is for the commands that only read and print, such as `env`, `logs` and `report`.
        """
        merged = self.environ | (env or {})
        environ = {name: value for name, value in merged.items() if value is not None}
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
        with contextlib.ExitStack() as undo:
            undo.enter_context(mock.patch.dict(os.environ, environ, clear=True))
            undo.enter_context(mock.patch.multiple(sys, stdout=out, stderr=err))
            undo.callback(os.chdir, os.getcwd())
            os.chdir(self.folder)
            try:
                found = cli.main([str(word) for word in args])
            except UsageError as error:
                print(f"oarlock: error: {error}", file=err)
                found = 2
        job = _FinishedCall(out.buffer.getvalue(), err.buffer.getvalue())
        assert found == code, f"exit code {found}:\n{job.out[-3000:]}\n{job.err}"
        return job

    def launch(self, *args, setup=None, **options):
        """Start `oarlock launch ARGS`, and return the `Job` without waiting.

        `setup` is Python source that runs in the launcher first. It affects the keeper and the
        agent, but not the ranks.
        """
        command = OARLOCK
        if setup:
            main = "from oarlock.__main__ import main; main()"
            command = [sys.executable, "-c", f"{textwrap.dedent(setup)}\n{main}"]
        return self.popen([*command, "launch", *args], **options)

    def python(self, source, **options):
        """Start a script in plain Python, without the launcher, and return the `Job`."""
        return self.popen([sys.executable, self.script(source)], **options)

    def start(self, source, *flags, n=2, wrapper=None, **options):
        """Start a script on `n` ranks, and return the `Job` without waiting.

        If `wrapper` is given, each rank runs that shell code instead. The wrapper can then run the
        script as `$PY job.py`.
        """
        program = self.script(source)
        if wrapper:
            program = self.shell(wrapper)
        return self.launch("-n", n, *flags, program, **options)

    def run(self, source, *flags, code=0, **options):
        """Do what `start` does, then wait for the end and check the exit code."""
        return self.start(source, *flags, **options).finish(code)

    def terminal(self, *args, command=OARLOCK, **size):
        """Start `oarlock ARGS`, or another command, on a `Terminal` of `rows` and `columns`."""
        return Terminal([*command, *map(str, args)], self.folder, self.environ, **size)

    def planned(self, *flags, env=None):
        """Return the variables that each rank would get, according to `oarlock env`."""
        run = self.call
        if "LD_LIBRARY_PATH" in self.environ | (env or {}):  # A fake driver needs a new process.
            run = self.oarlock
        plan = json.loads(run("env", "--json", *flags, env=env).out)
        return [rank["env"] for rank in plan["ranks"]]

    def outcome(self, folder="logs"):
        """Return the contents of `outcome.json`, for a job that ran with `--log-dir FOLDER`."""
        return json.loads((self.folder / folder / "outcome.json").read_text())

    def status(self, job, until=lambda ranks: True):
        """Wait until `until` accepts the job's list of ranks, and return the job's status.

        The status is the job's entry in `oarlock ps --json`. This method calls the code behind
        that command directly, which saves starting a process and waiting a second for each line.
        """
        lister = Lister()
        deadline = time.monotonic() + PATIENCE
        while True:
            # Only this sandbox's agents are asked. Another test may have suspended its own agent,
            # and asking that agent would block for seconds.
            with mock.patch.object(control, "find_agents", return_value=self.control_sockets()):
                entries = json.loads(json.dumps(lister.running()))
            for entry in entries:
                if job.pid in entry["pids"] and until(entry["ranks"]):
                    return entry
            assert time.monotonic() < deadline, entries
            time.sleep(_STATUS_INTERVAL)

    def control_sockets(self):
        """Return the paths of the control sockets of this sandbox's running agents."""
        return [path for path in control.find_agents() if path.startswith(f"{self.sockets}/")]

    def processes(self):
        """Return the living processes that this sandbox started, and all of their descendants.

        They are found by their TMPDIR, so orphans and daemons are included. Zombies are not.
        """
        marker = b"TMPDIR=" + os.fsencode(self.sockets)
        found = []
        for pid in psutil.pids():
            # The process may have exited, or may belong to another user.
            with contextlib.suppress(OSError, psutil.Error):
                with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                    variables = file.read().split(b"\0")
                if marker in variables:
                    found.append(psutil.Process(pid))
        return found

    def survivors(self, within=0):
        """Give the sandbox's processes `within` seconds to exit, and return those that remain."""
        deadline = time.monotonic() + within
        while True:
            found = self.processes()
            remaining = deadline - time.monotonic()
            if not found or remaining <= 0:
                return found
            # The processes are not our children, so we must poll. The wait is short because
            # psutil would also wait for a zombie, which counts as gone here.
            psutil.wait_procs(found, timeout=min(remaining, 0.1))

    def kill_keeper_and_agent(self, job):
        """Kill both of the launcher's processes, so that neither can clean up after the other."""
        both = [psutil.Process(job.pid), job.agent()]
        for process in both:
            process.suspend()
        for process in both:
            process.kill()
        job.finish(-signal.SIGKILL)
        # Nobody is left to remove the folder of sockets, which `close` would count as a leak.
        (folder,) = self.sockets.iterdir()
        folder.rename(self.sockets / "expected")

    def close(self):
        """Clean up, and fail the test if a process or a socket file was left behind."""
        survivors = self.survivors(within=PATIENCE)
        commands = [process.cmdline() for process in survivors]
        for process in survivors:
            process.kill()
        for descriptor in self.gates.values():
            os.close(descriptor)
        for reservation in self._reserved_ports:
            reservation.close()
        assert not commands, "processes were left behind"
        assert not list(self.sockets.glob("oarlock-*")), "socket files were left behind"
