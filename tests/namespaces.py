"""Test hosts on this machine. Each has its own network, name, /dev/shm and /run, and no route out.

Other files are shared, like a cluster's homes. `login` also holds the switch.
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
from harness import OARLOCK, PATIENCE

NODES = "node1", "node2", "node3"
ADDRESSES = {name: f"10.77.0.{n}" for n, name in enumerate([*NODES, "login"], 1)}
PATH = f"{Path(sys.prefix) / 'tools' / 'bin'}:{os.environ['PATH']}:/usr/sbin"


def need(*programs):
    if os.geteuid():
        pytest.skip("only root can make network namespaces")
    for program in programs:
        if not shutil.which(program, path=PATH):
            pytest.skip(f"needs {program}; .ci/install-hosts installs it")


def eventually(condition, what):
    """For daemons, which tell nobody when they are ready."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still not so: {what}"
        time.sleep(0.1)


class Hosts:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.folder = sandbox.sockets / "hosts"
        self._holders = {}
        self._daemons = []
        self._environ = {"PATH": f"{self.folder}/bin:{PATH}", "HOME": str(self.folder)}
        self._environ["SLURM_CONF"] = str(self.folder / "slurm.conf")

    def open(self):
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
            # An interface that comes first and leads nowhere, as Docker's does.
            self.run(
                name, "ip link add decoy up type bridge && ip addr add 172.17.0.1/16 dev decoy"
            )
            self.run(name, f"ip addr add {ADDRESSES[name]}/24 dev eth0 && ip link set eth0 up")

    def write(self, name, *lines):
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines))
        return self.folder / name

    def enter(self, name, folder):
        pid = self._holders[name].pid
        return ["nsenter", f"--target={pid}", "--net", "--uts", "--mount", f"--wdns={folder}"]

    def run(self, name, line, check=True, **options):
        command = [*self.enter(name, self.folder), "sh", "-c", line]
        done = subprocess.run(command, env=self._environ, capture_output=True, text=True, **options)
        assert not (check and done.returncode), f"{line}: {done.stderr}"
        return done

    def daemon(self, name, line):
        command = [*self.enter(name, self.folder), "sh", "-c", f"exec {line} >>{name}.log 2>&1"]
        self._daemons.append(subprocess.Popen(command, env=self._environ, stdin=subprocess.DEVNULL))

    def popen(self, name, *command, env=None):
        own = self._environ | {"XDG_CONFIG_HOME": None} | (env or {})
        return self.sandbox.popen([*self.enter(name, self.sandbox.folder), *command], env=own)

    def launch(self, name, *words):
        return self.popen(name, *OARLOCK, "launch", *words)

    def processes(self, name):
        network, found = os.readlink(f"/proc/{self._holders[name].pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    found.append(process)
        return found

    def set_link(self, name, state):
        self.run("login", f"ip link set {name} {state}")

    def kill(self, name):
        """All at once, so that none can report on another."""
        doomed = [each for each in self.processes(name) if each.pid != self._holders[name].pid]
        for act in psutil.Process.suspend, psutil.Process.kill:
            for process in doomed:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(process)
        return doomed

    def start_ssh(self):
        need("sshd", "ssh")
        self.run("login", "for key in id host; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
        self.write("known_hosts", f"* {(self.folder / 'host.pub').read_text()}")
        variables = f"HOME={self.folder} TMPDIR={self.sandbox.sockets} CUDA_VISIBLE_DEVICES="
        self.write(
            "sshd_config",
            *(f"HostKey {self.folder}/host", f"AuthorizedKeysFile {self.folder}/id.pub"),
            *("AuthenticationMethods publickey", "StrictModes no", "PermitUserRC no"),
            *("PidFile none", f"SetEnv {variables}"),
        )
        config = self.write(
            "ssh_config",
            *(f"IdentityFile {self.folder}/id", "IdentitiesOnly yes", "IdentityAgent none"),
            *(f"UserKnownHostsFile {self.folder}/known_hosts", "ConnectTimeout 5"),
        )
        ssh = shutil.which("ssh", path=PATH)
        self.write("bin/ssh", "#!/bin/sh", f'exec {ssh} -F {config} "$@"').chmod(0o755)
        for name in NODES:
            self.run(name, f"{shutil.which('sshd', path=PATH)} -f {self.folder}/sshd_config")
        for name in NODES:
            eventually(lambda n=name: self._works("login", f"ssh {n} true"), "sshd is up")

    def start_slurm(self):
        need("slurmctld", "munged")
        here = self.folder
        settings = f"""
            ClusterName=test SlurmctldHost=login SlurmUser=root StateSaveLocation={here}/state
            SlurmdSpoolDir={here}/spool-%n SlurmctldPidFile=/run/ctld.pid SlurmdPidFile=/run/d.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            SelectType=select/cons_tres SelectTypeParameters=CR_CPU MailProg=/bin/true
            SlurmdParameters=config_overrides
            ReturnToService=2 KillWait=10 SchedulerParameters=batch_sched_delay=0
        """
        nodes = "NodeName=node[1-3] CPUs=2", "PartitionName=main Nodes=ALL Default=YES"
        self.write("slurm.conf", *settings.split(), *nodes)
        self.write("cgroup.conf", "CgroupPlugin=cgroup/v1")
        self.run("login", f"mungekey -c -k {here}/munge.key")
        for name in self._holders:
            files = f"--key-file={here}/munge.key --log-file=/run/m.log --seed-file=/run/m.seed"
            self.run(name, f"munged --force {files}")
            self.daemon(name, "slurmctld -D -c" if name == "login" else "slurmd -D")
        eventually(lambda: self._works("login", "sinfo -h -o %D%t | grep -x 3idle"), "SLURM is up")

    def start_kubernetes(self):
        """Returns the command for kubectl. No pod can run."""
        need("kube-apiserver", "etcd", "kubectl", "openssl")
        self.write("tokens", f"{(token := os.urandom(16).hex())},admin,1,system:masters")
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
        eventually(
            lambda: self._works("login", f"{kubectl} get namespace default"), "the API is up"
        )
        return kubectl

    def close(self):
        for name, holder in self._holders.items():
            while doomed := self.kill(name):
                psutil.wait_procs(doomed, timeout=0.1)
            holder.communicate()
        for daemon in self._daemons:
            daemon.wait()

    def _works(self, name, line):
        return not self.run(name, line, check=False).returncode

    def _boot(self, name):
        # As on Debian, a host knows its own name as a loopback address.
        own = [f"127.0.1.1 {name}"] if name == "node1" else []
        others = (f"{address} {n}" for n, address in ADDRESSES.items() if not (own and n == name))
        hosts = self.write(f"hosts-{name}", "127.0.0.1 localhost", *own, *others)
        setup = f"""
            hostname {name}; ip link set lo up
            mount -t tmpfs shm /dev/shm; mount -t tmpfs -o mode=755 run /run
            mkdir /run/sshd /run/munge
            mount --bind {hosts} /etc/hosts
            mount --bind {self.folder}/nsswitch.conf /etc/nsswitch.conf
            echo up; exec cat
        """
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", setup]
        holder = subprocess.Popen(command, env=self._environ, stdin=-1, stdout=-1, stderr=-1)
        if not holder.stdout.readline():
            pytest.skip(f"cannot make a test host: {holder.communicate()[1].decode()}")
        self._holders[name] = holder
