"""Time collectives over TCP against Open MPI and Gloo: on loopback, and on a slow link."""

import contextlib
import os
import secrets
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.collectives import (
    GLOO,
    OARLOCK_TCP,
    OPEN_MPI_TCP,
    SIZES,
    Times,
    measure,
    measure_in_pairs,
    show_pairs,
    show_table,
)
from benchmarks.harness import run, take_turns
from benchmarks.launchers import ENVIRON, OARLOCK, OPEN_MPI, Launcher

CALLS = "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"

LINK_RATE = "1gbit"  # in each direction
LINK_SIZES = [64, 4 << 10, 64 << 10, 1 << 20, 4 << 20]
ADDRESSES = "10.78.0.1", "10.78.0.2"  # These exist only inside the benchmark's namespaces.
OARLOCK_AUTO = replace(OARLOCK, library="oarlock-auto")


def loopback() -> None:
    """Time the `tcp` backend on one host, with 2 ranks and then with more ranks than cores."""
    pairs = measure_in_pairs(OARLOCK_TCP, [OPEN_MPI_TCP], CALLS[:1], SIZES)["all_reduce"]
    title = "all_reduce over TCP, 2 ranks (target: at most 1x at each size, and 0.9x in the mean)"
    show_pairs(title, SIZES, pairs)
    sizes = SIZES[:-1:2]
    for call, pairs in measure_in_pairs(OARLOCK_TCP, [OPEN_MPI_TCP], CALLS[1:], sizes).items():
        show_pairs(f"{call} over TCP, 2 ranks", sizes, pairs)
    sizes = sizes[:-1]
    times = measure([OARLOCK_TCP, OPEN_MPI_TCP], CALLS[:1], sizes, ranks=8)["all_reduce"]
    compare = {OARLOCK_TCP.name: [OPEN_MPI_TCP.name]}
    show_table("all_reduce over TCP, 8 ranks", sizes, times, compare)


def slow_link() -> None:
    """Time 4 ranks on 2 hosts, which are network namespaces with a limited link between them."""
    if os.geteuid() != 0:
        print("\nThe benchmark on a slow link is skipped: only root can make network namespaces.")
        return
    with _two_hosts() as hosts:
        launchers = [OARLOCK_AUTO, OPEN_MPI, GLOO]
        samples = take_turns(launchers, lambda launcher: _run_job(launcher, hosts), rounds=3)
    for call in CALLS:
        times = {}
        for launcher, results in samples.items():
            runs = [result[launcher.library][call] for result in results]
            times[launcher.name] = [statistics.median(each) for each in zip(*runs, strict=True)]
        title = f"{call}, 4 ranks on 2 hosts with a link of {LINK_RATE}"
        show_table(title, LINK_SIZES, times, {OARLOCK.name: [OPEN_MPI.name, GLOO.name]})


class _Hosts(NamedTuple):
    enter: Sequence[list[str]]  # for each host, the prefix that makes a command run there
    ssh: Path  # a program that takes a host's address and a command, as ssh does


@contextlib.contextmanager
def _two_hosts() -> Iterator[_Hosts]:
    """Make two hosts that can reach each other and nothing else."""
    with contextlib.ExitStack() as stack:
        # A namespace lasts as long as a process is in it. These end when their input is closed.
        pids = []
        for address in ADDRESSES:
            # A host's name is its address, so that no name has to be looked up.
            setup = f"hostname {address}; echo up; exec cat"
            command = ["unshare", "--net", "--uts", "sh", "-ec", setup]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            if not holder.stdout or not holder.stdout.readline():
                raise RuntimeError("cannot make a network namespace")
            pids.append(holder.pid)
        enter = [["nsenter", f"--target={pid}", "--net", "--uts"] for pid in pids]

        def configure(host: int, line: str) -> None:
            subprocess.run([*enter[host], "sh", "-ec", f"PATH=$PATH:/usr/sbin; {line}"], check=True)

        configure(0, f"ip link add eth0 type veth peer name eth0 netns {pids[1]}")
        for host, address in enumerate(ADDRESSES):
            configure(host, f"ip addr add {address}/24 dev eth0; ip link set eth0 up")
            configure(host, "ip link set lo up")
            configure(host, f"tc qdisc add dev eth0 root tbf rate {LINK_RATE} burst 96k limit 8m")

        # Open MPI runs on the first host, and logs in only to the second. Its options come first.
        ssh = Path(stack.enter_context(tempfile.TemporaryDirectory()), "enter")
        skip_to_host = f'while [ "$1" != {ADDRESSES[1]} ]; do shift; done; shift'
        ssh.write_text(f'#!/bin/sh -e\n{skip_to_host}\nexec {" ".join(enter[1])} sh -c "$*"\n')
        ssh.chmod(0o755)
        yield _Hosts(enter, ssh)


def _run_job(launcher: Launcher, hosts: _Hosts) -> dict[str, Times]:
    """Run programs/collectives.py with 2 ranks on each host, and return its result."""
    args = "collectives.py", launcher.library, ",".join(CALLS), ",".join(map(str, LINK_SIZES))
    if launcher is OPEN_MPI:
        # It cannot see that the hosts share their cores, so it is told to yield when it waits.
        flags = (
            f"--host {ADDRESSES[0]}:2,{ADDRESSES[1]}:2 --prtemca plm_ssh_agent {hosts.ssh} "
            "--bind-to none --mca pml ob1 --mca btl self,sm,tcp --mca mpi_yield_when_idle 1"
        )
        mpiexec, *rest = launcher.command(4, *args)
        path = f"PATH={Path(mpiexec).parent}:{ENVIRON['PATH']}"
        return run([*hosts.enter[0], "env", path, mpiexec, *flags.split(), *rest]).result

    variables = f"OARLOCK_TOKEN={secrets.token_hex()}", "GLOO_SOCKET_IFNAME=eth0"
    commands = []
    for host, enter in enumerate(hosts.enter):
        flags = f"--nnodes 2 --node-rank {host} --master-addr {ADDRESSES[0]} --master-port 29500"
        commands.append([*enter, "env", *variables, *launcher.command(2, *args, flags=flags)])
    quiet = subprocess.DEVNULL
    with subprocess.Popen(commands[1], env=ENVIRON, stdout=quiet, stderr=quiet) as second:
        try:
            return run(commands[0]).result
        except BaseException:
            second.terminate()
            raise
