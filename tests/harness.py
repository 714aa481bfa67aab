"""Runs real jobs for the tests, and finds whatever they leave behind."""

import contextlib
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

import pexpect
import psutil
import pyte

from oarlock.env.kinds import ACCELERATORS

ROOT = Path(__file__).parent.parent
OARLOCK = [sys.executable, "-m", "oarlock"]
PATIENCE = 45
GATES = "abcd"

# Every script gets these. A gate is a FIFO that stays readable once someone has opened it.
PRELUDE = """\
import os, select, signal, sys
rank = int(os.environ.get("RANK", 0))
def await_gate(name): select.select([os.open(f"gate-{name}", os.O_RDWR)], [], [])
def open_gate(name): os.write(os.open(f"gate-{name}", os.O_RDWR), b".")
def forever():
    while True: select.select([], [], [], 1)
"""
FIRST_LINE = PRELUDE.count("\n") + 1

_UNWANTED = ("PYTHON", "OARLOCK_", "PADDLE_", "PET_", "OMP_", "TORCHELASTIC", "NO_COLOR", "RANK")


def clean_environment():
    masks = {kind.mask for kind in ACCELERATORS}
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_UNWANTED) and k not in masks}
    return kept | {"CUDA_VISIBLE_DEVICES": ""}


def usual_signals():
    """Whatever the test runner's own caller ignored."""
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP:
        signal.signal(number, signal.SIG_DFL)


class Job:
    def __init__(self, command, patience, **options):
        self.patience = patience
        streams = {"stdin": subprocess.DEVNULL, "stdout": -1, "stderr": -1}
        self.process = subprocess.Popen(
            command, **streams | {"preexec_fn": usual_signals} | options
        )
        self.pid = self.process.pid
        self.raw = {"out": bytearray(), "err": bytearray()}
        pipes = {self.process.stdout: "out", self.process.stderr: "err"}
        self.pipes = {pipe: name for pipe, name in pipes.items() if pipe}

    out = property(lambda self: self.raw["out"].decode(errors="replace"))
    err = property(lambda self: self.raw["err"].decode(errors="replace"))
    code = property(lambda self: self.process.returncode)
    report = property(lambda self: self.err.rpartition("── oarlock: job")[2])

    def read(self):
        ready = select.select(list(self.pipes), [], [], self.patience)[0]
        assert ready, f"the job went quiet:\n{self.out[-2000:]}\n{self.err[-2000:]}"
        for pipe in ready:
            data = os.read(pipe.fileno(), 1 << 20)
            self.raw[self.pipes[pipe]] += data
            if not data:
                pipe.close()
                del self.pipes[pipe]

    def expect(self, text, times=1):
        while (self.out + self.err).count(text) < times:
            assert self.pipes, f"the job ended without {text!r}:\n{self.out}\n{self.err}"
            self.read()
        return self

    def finish(self, code=None):
        while self.pipes:
            self.read()
        self.process.wait(self.patience)
        assert code in (None, self.code), f"exit code {self.code}:\n{self.out[-3000:]}\n{self.err}"
        return self

    def signal(self, number):
        self.process.send_signal(number)
        return self

    def lines(self, rank):
        return re.findall(rf"^(?:[\w.-]+ )?\[{rank}\] (.*)$", self.out, re.MULTILINE)

    def agent(self):
        (agent,) = psutil.Process(self.pid).children()
        return agent


class Terminal:
    """A command on a real pty, and the screen that a person would see."""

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
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip()

    def read(self):
        self.stream.feed(self.child.read_nonblocking(1 << 16, PATIENCE))

    def expect(self, text, times=1):
        try:
            while self.text.count(text) < times:
                self.read()
        except (pexpect.EOF, pexpect.TIMEOUT):
            raise AssertionError(f"no {text!r} on the screen:\n{self.text}") from None
        return self

    def type(self, keys):
        self.child.send(keys)
        return self

    def finish(self, code):
        with contextlib.suppress(pexpect.EOF):
            while True:
                self.read()
        self.child.wait()
        assert self.child.exitstatus == code, self.text
        return self


class Sandbox:
    """A folder to run jobs in. Its name marks every process that they start."""

    def __init__(self, folder, sockets, patience=PATIENCE):
        self.patience = patience
        self.folder = folder
        self.sockets = sockets
        self.environ = clean_environment() | {"TMPDIR": str(sockets), "TERM": "xterm"}
        self._holders = []
        self.gates = {}
        for name in GATES:
            os.mkfifo(folder / f"gate-{name}")
            self.gates[name] = os.open(folder / f"gate-{name}", os.O_RDWR)

    def script(self, source, name="job.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
        return name

    def shell(self, source, name="job.sh"):
        (self.folder / name).write_text(f"#!/bin/bash\nPY={sys.executable}\n{source}\n")
        (self.folder / name).chmod(0o755)
        return name

    def port(self):
        """One that a job may listen on, and that the kernel gives to nobody else meanwhile."""
        self._holders.append(holder := socket.socket(socket.AF_INET6))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("::", 0))
        return holder.getsockname()[1]

    def open_gate(self, name):
        os.write(self.gates[name], b".")

    def await_gate(self, name):
        assert select.select([self.gates[name]], [], [], PATIENCE)[0]

    def popen(self, command, env=None, **options):
        environ = {k: v for k, v in (self.environ | (env or {})).items() if v is not None}
        words = [str(word) for word in command]
        return Job(words, self.patience, cwd=self.folder, env=environ, **options)

    def oarlock(self, *args, code=0, **options):
        return self.popen([*OARLOCK, *args], **options).finish(code)

    def launch(self, *args, **options):
        return self.popen([*OARLOCK, "launch", *args], **options)

    def start(self, source, *flags, n=2, wrapper=None, **options):
        """`wrapper` is shell code around the script, which it runs as `$PY job.py`."""
        program = self.script(source)
        return self.launch("-n", n, *flags, self.shell(wrapper) if wrapper else program, **options)

    def run(self, source, *flags, code=0, **options):
        return self.start(source, *flags, **options).finish(code)

    def terminal(self, *args, command=OARLOCK, **size):
        return Terminal([*command, *map(str, args)], self.folder, self.environ, **size)

    def planned(self, *flags, **options):
        ranks = json.loads(self.oarlock("env", "--json", *flags, **options).out)["ranks"]
        return [rank["env"] for rank in ranks]

    def outcome(self, folder="logs"):
        return json.loads((self.folder / folder / "outcome.json").read_text())

    def status(self, job, until=lambda ranks: True):
        """The job's entry in `oarlock ps`, once its ranks satisfy `until`."""
        watcher = self.popen([*OARLOCK, "ps", "--watch", "--json"])
        try:
            for lines in range(1, PATIENCE):
                latest = json.loads(watcher.expect("\n", lines).out.splitlines()[lines - 1])
                for entry in latest["jobs"]:
                    if job.pid in entry["pids"] and until(entry["ranks"]):
                        return entry
            raise AssertionError(latest)
        finally:
            watcher.signal(signal.SIGINT).finish()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.sockets):
                    found.append(process)
        return found

    def survivors(self, within=0):
        """Waits for the exit of each process, and returns those that stay."""
        deadline = time.monotonic() + within
        while (found := self.processes()) and (left := deadline - time.monotonic()) > 0:
            # Polled, because they are not our children, and a zombie counts as gone.
            psutil.wait_procs(found, timeout=min(left, 0.1))
        return found

    def close(self):
        left = self.survivors(within=5)
        names = [process.cmdline() for process in left]
        for process in left:
            process.kill()
        for descriptor in self.gates.values():
            os.close(descriptor)
        for holder in self._holders:
            holder.close()
        assert not names, "processes were left behind"
        assert not list(self.sockets.glob("oarlock-*")), "socket files were left behind"
