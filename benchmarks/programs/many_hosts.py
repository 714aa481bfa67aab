"""many_hosts.py HOSTS [RANKS]: takes a job through its phases, and measures its hub and its leader.

The hub is `oarlock rendezvous`. Node 0, the leader, is a real `oarlock launch` whose ranks call
`oarlock.init()`. This process plays all other hosts, as simulated_host.py describes.
"""

import collections
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
from simulated_host import SimulatedHost, share_among_hosts

from oarlock import linux
from oarlock.env.spec import make_spec
from oarlock.launcher.base.loop import Loop

TOKEN = "a token for the benchmark"
PATIENCE = 300
REAL_RANK = """
import signal, numpy, oarlock
print("has started", flush=True)
group = oarlock.init()
print(f"is one of {group.size} on {group.backend}", flush=True)
oarlock.Store().barrier()
signal.pause()
"""


def cpu_ms(pid):
    """Return the CPU time of all of a process's threads, which is exact to the nanosecond."""
    paths = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e6


def peak_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class Job:
    def __init__(self, hosts, ranks):
        self.results = {}
        self.processes = []
        self._hosts, self._ranks = hosts, ranks
        self._loop = Loop()
        self._tally = collections.Counter()
        self._output = ""
        self._simulated = []

    def run(self):
        self._start_real_processes()
        others = self._hosts - 1
        everyone = self._hosts * self._ranks

        def join():
            for host in self._simulated:
                host.join()
                self._loop.turn(0)
            self._wait(lambda: self._tally["joined"] == others)

        def name_absent_rank():
            self._run_on_all(SimulatedHost.enter_collective)
            self._loop.run_until(lambda: False, 0.5)  # A rank waits so long before it asks.
            self._run_on_all(SimulatedHost.name_absent_rank)
            self._wait(lambda: f"for rank {everyone - 1} in all_reduce" in self._output)

        def restart():
            for host in self._simulated:
                host.run(SimulatedHost.fail)
            self._wait(lambda: self._tally["joined"] == 2 * others)

        self._measure("join", join)
        self._wait(lambda: self._output.count("has started") == self._ranks)
        self._measure("init()", lambda: self._run_on_all(SimulatedHost.init))
        self._wait(lambda: self._output.count(f"is one of {everyone} on") == self._ranks)
        self._measure("first dials", lambda: self._run_on_all(SimulatedHost.find_partners))
        self._measure("barrier", lambda: self._run_on_all(SimulatedHost.barrier))
        self._measure("absent rank", name_absent_rank)
        self._measure("idle 2 s", lambda: self._loop.run_until(lambda: False, 2))
        self._measure("restart", restart)
        self._wait(lambda: f"rank {everyone - 1} raised KeyError" in self._output)

    def _start_real_processes(self):
        hub = self._start("rendezvous", "--listen=127.0.0.1:0")
        master = hub.stdout.readline().split()[-1].decode()
        Path("train.py").write_text(REAL_RANK)
        flags = {
            "master": master,
            "nnodes": self._hosts,
            "nproc-per-node": self._ranks,
            "device": "cpu",
            "job-id": "job",
            "max-restarts": 1,
        }
        spec = make_spec([(name, str(value)) for name, value in flags.items()], ["train.py"], {})
        words = [f"--{name}={value}" for name, value in flags.items()]
        keeper = self._start("launch", *words, "--node-rank=0", "--no-record", "train.py")
        self._loop.watch(keeper.stdout.fileno(), lambda: self._read(keeper.stdout))
        for node in range(1, self._hosts):
            host = SimulatedHost(self._loop, spec, node, TOKEN.encode(), self._tally)
            self._simulated.append(host)
        self._wait(lambda: "hosts are here" in self._output)
        (agent,) = psutil.Process(keeper.pid).children()
        self._pids = {"hub": hub.pid, "leader": agent.pid}

    def _start(self, *words):
        process = subprocess.Popen(
            [sys.executable, "-m", "oarlock", *words],
            env=os.environ | {"OARLOCK_TOKEN": TOKEN},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.processes.append(process)
        return process

    def _read(self, pipe):
        data = os.read(pipe.fileno(), 1 << 16)
        assert data, f"the real host has ended:\n{self._output}"
        self._output += data.decode()

    def _wait(self, done):
        assert self._loop.run_until(done, PATIENCE), f"{self._tally}\n{self._output}"

    def _run_on_all(self, script):
        self._tally["ended"] = 0
        for host in self._simulated:
            host.run(script)
        self._wait(lambda: self._tally["ended"] == len(self._simulated) * self._ranks)

    def _measure(self, phase, run):
        began = time.monotonic()
        before = {name: cpu_ms(pid) for name, pid in self._pids.items()}
        run()
        self.results[phase] = {"seconds": time.monotonic() - began}
        for name, pid in self._pids.items():
            self.results[phase][f"{name}_ms"] = cpu_ms(pid) - before[name]
            self.results[phase][f"{name}_mb"] = peak_mb(pid)
        print(phase, self.results[phase], flush=True)


def main(hosts, ranks=8):
    linux.allow_descriptors(16 * hosts + 256)
    share_among_hosts()
    job = Job(hosts, ranks)
    exit_code = 1
    try:
        job.run()
        Path("result").write_text(json.dumps(job.results))
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    for process in job.processes:  # The hub is first, or the leader would wait for the others.
        process.terminate()
        process.communicate()
    os._exit(exit_code)  # Closing each host's sockets would take longer than the benchmark.


main(*map(int, sys.argv[1:]))
