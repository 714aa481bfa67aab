"""This module builds a small cluster on this machine, out of Linux namespaces.

The cluster has the hosts `login`, `node1`, `node2` and `node3`. Each has its own network, host
name, /dev/shm and /run, and no route to the outside. All other files are shared, as home folders
are on a real cluster. The nodes are connected through a bridge on `login`.

A test can start real SSH servers, SLURM or a Kubernetes API server there. All this needs root.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import simulated_gpu
from harness import OARLOCK, PATIENCE

NODES = "node1", "node2", "node3"
ADDRESSES = {name: f"10.77.0.{n}" for n, name in enumerate([*NODES, "login"], 1)}
PATH = f"{Path(sys.prefix) / 'tools' / 'bin'}:{os.environ['PATH']}:/usr/sbin"


def need(*programs):
    """Skip the test unless it runs as root and these programs are installed."""
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    for program in programs:
        if not shutil.which(program, path=PATH):
            pytest.skip(f"needs {program}; .ci/install-hosts installs it")


def eventually(condition, what):
    """Poll until `condition()` is true. This is for daemons, which do not say when they are up."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still not so: {what}"
        time.sleep(0.1)


class Hosts:
    """Hosts is the cluster. Call `open` to create it, and `close` to end all of its processes."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.folder = sandbox.sockets / "hosts"
        # A namespace lasts as long as a process is in it, so each host has one idle process.
        self._holders = {}
        self._daemons = []
        self._environ = {
            "PATH": f"{self.folder}/bin:{PATH}",
            "HOME": str(self.folder),
            "SLURM_CONF": str(self.folder / "slurm.conf"),
        }

    def open(self):
        """Create the hosts, and connect each node to the bridge."""
        (self.folder / "bin").mkdir(parents=True)
        self.write(
            "nsswitch.conf", "passwd: files", "group: files", "shadow: files", "hosts: files"
        )
        for name in "login", *NODES:
            self._boot(name)
        self.run("login", "ip link add br0 up type bridge")
        self.run("login", f"ip addr add {ADDRESSES['login']}/24 dev br0")
        for name in NODES:
            self.run(
                "login",
                f"ip link add {name} type veth peer name eth0 netns {self._holders[name].pid}",
            )
            self.run("login", f"ip link set {name} master br0 up")
            # This interface comes first and leads nowhere, as Docker's does. A job must not use it.
            self.run(
                name, "ip link add decoy up type bridge && ip addr add 172.17.0.1/16 dev decoy"
            )
            self.run(name, f"ip addr add {ADDRESSES[name]}/24 dev eth0 && ip link set eth0 up")

    def write(self, name, *lines):
        """Write a file in the cluster's folder, and return its path."""
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines))
        return self.folder / name

    def enter(self, name, folder):
        """Return the prefix that makes a command run on a host, with this working directory."""
        pid = self._holders[name].pid
        return ["nsenter", f"--target={pid}", "--net", "--uts", "--mount", f"--wdns={folder}"]

    def run(self, name, line, check=True, **options):
        """Run a line of shell code on a host, and wait for it. With `check`, it must succeed."""
        command = [*self.enter(name, self.folder), "sh", "-c", line]
        done = subprocess.run(command, env=self._environ, capture_output=True, text=True, **options)
        if check:
            assert done.returncode == 0, f"{line}: {done.stderr}"
        return done

    def daemon(self, name, line):
        """Start a server on a host. It runs until `close`, and its output goes to HOST.log."""
        command = [*self.enter(name, self.folder), "sh", "-c", f"exec {line} >>{name}.log 2>&1"]
        self._daemons.append(subprocess.Popen(command, env=self._environ, stdin=subprocess.DEVNULL))

    def popen(self, name, *command, env=None):
        """Do what `Sandbox.popen` does, on a host."""
        environ = self._environ | {"XDG_CONFIG_HOME": None} | (env or {})
        return self.sandbox.popen([*self.enter(name, self.sandbox.folder), *command], env=environ)

    def launch(self, name, *words):
        """Start `oarlock launch WORDS` on a host, and return the `Job`."""
        return self.popen(name, *OARLOCK, "launch", *words)

    def processes(self, name):
        """Return all processes on a host, including the idle one that holds its namespaces."""
        network = os.readlink(f"/proc/{self._holders[name].pid}/ns/net")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    found.append(process)
        return found

    def set_link(self, name, state):
        """Set a node's network link "down" or "up", as if its cable were pulled or put back."""
        self.run("login", f"ip link set {name} {state}")

    def kill(self, name):
        """Kill a host's processes as a power cut would, and return them.

        All of them are suspended first, so that no process can report the death of another.
        """
        victims = [each for each in self.processes(name) if each.pid != self._holders[name].pid]
        for action in psutil.Process.suspend, psutil.Process.kill:
            for process in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)
        return victims

    def start_ssh(self):
        """Start an SSH server on each node, so that `ssh NODE` works without a password."""
        need("sshd", "ssh")
        self.run("login", "for key in id host; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
        self.write("known_hosts", f"* {(self.folder / 'host.pub').read_text()}")
        variables = f"HOME={self.folder} TMPDIR={self.sandbox.sockets} CUDA_VISIBLE_DEVICES="
        self.write(
            "sshd_config",
            f"HostKey {self.folder}/host",
            f"AuthorizedKeysFile {self.folder}/id.pub",
            "AuthenticationMethods publickey",
            "StrictModes no",
            "PermitUserRC no",
            "PidFile none",
            f"SetEnv {variables}",
        )
        config = self.write(
            "ssh_config",
            f"IdentityFile {self.folder}/id",
            "IdentitiesOnly yes",
            "IdentityAgent none",
            f"UserKnownHostsFile {self.folder}/known_hosts",
            "ConnectTimeout 15",
        )
        # This wrapper comes first on the hosts' PATH, and makes `ssh` use the settings above.
        ssh = shutil.which("ssh", path=PATH)
        self.write("bin/ssh", "#!/bin/sh", f'exec {ssh} -F {config} "$@"').chmod(0o755)
        for name in NODES:
            self.run(name, f"{shutil.which('sshd', path=PATH)} -f {self.folder}/sshd_config")
        for name in NODES:
            self._await_success(f"ssh {name} true", "sshd is up")

    def start_slurm(self, gpus=False):
        """Start SLURM, with its controller on `login` and two CPUs on each node.

        With `gpus`, each node instead has two sockets of four cores, and four GPUs.
        """
        need("slurmctld", "munged")
        here = self.folder
        settings = f"""
            ClusterName=test SlurmctldHost=login SlurmUser=root StateSaveLocation={here}/state
            SlurmdSpoolDir={here}/spool-%n SlurmctldPidFile=/run/ctld.pid SlurmdPidFile=/run/d.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            SelectType=select/cons_tres MailProg=/bin/true
            SlurmdParameters=config_overrides
            ReturnToService=2 KillWait=10 SchedulerParameters=batch_sched_delay=0,bf_interval=1
        """
        nodes = ["SelectTypeParameters=CR_CPU", "NodeName=node[1-3] CPUs=2"]
        if gpus:
            nodes = self._add_gpus()
        partition = "PartitionName=main Nodes=ALL Default=YES"
        self.write("slurm.conf", *settings.split(), *nodes, partition)
        self.write("cgroup.conf", "CgroupPlugin=cgroup/v1")
        self.run("login", f"mungekey -c -k {here}/munge.key")
        for name in self._holders:
            files = f"--key-file={here}/munge.key --log-file=/run/m.log --seed-file=/run/m.seed"
            self.run(name, f"munged --force {files}")
            if name == "login":
                self.daemon(name, "slurmctld -D -c")
            else:
                self.daemon(name, "slurmd -D")
        self._await_success("sinfo -h -o %D%t | grep -x 3idle", "SLURM is up")

    def start_kubernetes(self):
        """Start a Kubernetes API server, and return the `kubectl` command that reaches it.

        The server can check and store manifests, but no pod can run.
        """
        need("kube-apiserver", "etcd", "kubectl", "openssl")
        token = os.urandom(16).hex()
        self.write("tokens", f"{token},admin,1,system:masters")
        self.run("login", "openssl genrsa -out sa.key 2048")
        self.daemon("login", "etcd --data-dir etcd")
        self.daemon(
            "login",
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs "
            f"--bind-address=127.0.0.1 --advertise-address={ADDRESSES['login']} "
            "--token-auth-file=tokens --service-cluster-ip-range=10.78.0.0/24 "
            "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key "
            "--service-account-issuer=https://localhost",
        )
        trust = "--certificate-authority=certs/apiserver.crt"
        kubectl = f"kubectl --server=https://127.0.0.1:6443 {trust} --token={token}"
        self._await_success(f"{kubectl} get namespace default", "the API is up")
        return kubectl

    def close(self):
        """End every process on the hosts, which also removes their namespaces."""
        for name, holder in self._holders.items():
            # A process may have forked just before it was killed, so repeat until none is left.
            while victims := self.kill(name):
                psutil.wait_procs(victims, timeout=0.1)
            holder.communicate()  # The holder exits when its input is closed.
        for daemon in self._daemons:
            daemon.wait()

    def _add_gpus(self):
        """Give the nodes GPUs, and return the lines of slurm.conf that describe such nodes.

        To SLURM a GPU is only a device file. oarlock sees it through the simulated NVML.
        """
        simulated_gpu.compile_library(
            self.folder / "libnvidia-ml.so.1", simulated_gpu.NATIVE / "nvml.c"
        )
        self._environ["LD_LIBRARY_PATH"] = str(self.folder)
        for index in range(4):
            (self.folder / f"gpu{index}").symlink_to(os.devnull)
        gpu = f"Name=gpu File={self.folder}/gpu"
        self.write(
            "gres.conf",
            f"NodeName=node[1-3] {gpu}[0-1] Type=a100 Cores=0-3",
            f"NodeName=node[1-2] {gpu}[2-3] Type=a100 Cores=4-7",
            f"NodeName=node3 {gpu}[2-3] Type=v100 Cores=4-7",
        )
        return [
            "GresTypes=gpu",
            "SelectTypeParameters=CR_Core_Memory",
            "DefMemPerCPU=100",
            "NodeName=DEFAULT Sockets=2 CoresPerSocket=4 RealMemory=8000",
            "NodeName=node[1-2] Gres=gpu:a100:4",
            "NodeName=node3 Gres=gpu:a100:2,gpu:v100:2",
        ]

    def _await_success(self, line, what):
        """Run a line of shell code on `login` again and again, until it succeeds."""
        eventually(lambda: self.run("login", line, check=False).returncode == 0, what)

    def _boot(self, name):
        """Create a host's namespaces, and start the idle process that holds them."""
        addresses = dict(ADDRESSES)
        if name == "node1":
            # This host resolves its own name to a loopback address, as Debian's hosts do.
            addresses[name] = "127.0.1.1"
        entries = [f"{address} {host}" for host, address in addresses.items()]
        hosts = self.write(f"hosts-{name}", "127.0.0.1 localhost", *entries)
        setup = f"""
            hostname {name}; ip link set lo up
            mount -t tmpfs shm /dev/shm; mount -t tmpfs -o mode=755 run /run
            mkdir /run/sshd /run/munge
            mount --bind {hosts} /etc/hosts
            mount --bind {self.folder}/nsswitch.conf /etc/nsswitch.conf
            echo up; exec cat
        """
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", setup]
        pipe = subprocess.PIPE
        holder = subprocess.Popen(command, env=self._environ, stdin=pipe, stdout=pipe, stderr=pipe)
        if not holder.stdout.readline():
            pytest.skip(f"cannot make a test host: {holder.communicate()[1].decode()}")
        self._holders[name] = holder
