"""Writes the manifest with which Kubernetes starts an agent in each pod of a job.

The manifest has an Indexed Job, which numbers its pods, and a headless Service, which gives pod 0
a name that the other pods can reach.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import yaml

from oarlock.env.cluster import DEFAULT_PORT
from oarlock.env.command import require_target
from oarlock.env.inherited import TOKEN_VARIABLE
from oarlock.env.settings import FLAGS, Settings
from oarlock.errors import SettingError

_DECIDED_BY_KUBERNETES = (
    "hosts",
    "hostfile",
    "master_addr",
    "node_rank",
    "address",
    "ips",
    "servers",
    "trainers",
)
_GIVEN_AS_VARIABLES = ("nnodes", "master-port")
_STOPPED = 143  # the exit code of every pod of a job that an eviction has ended
_KILLED = 137  # that of a pod whose processes the kernel has all killed for lack of memory
_LARGEST_INT32 = 2**31 - 1


def render(
    flags: Sequence[tuple[str, str]],
    words: Sequence[str],
    *,
    image: str,
    name: str,
    secret: str,
    gpus: int,
) -> str:
    """Return the YAML that runs `oarlock launch` with these flags and words in every pod.

    `name` names both the Job and the Service, and `secret` the Secret that holds the token.
    """
    settings = Settings(flags, {})
    secret = secret or f"{name}-token"
    _check_job(settings, words)
    _check_names(image, name, secret)
    port = settings.get("master_port") or DEFAULT_PORT
    container = {
        "name": "ranks",
        "image": image,
        "command": _command(flags, words),
        "env": _variables(settings, name, port, secret),
        # NCCL and data loaders need more shared memory than a container has by default.
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    documents = [_service(name, port), _job(settings, name, _pod(settings, name, container, gpus))]
    manifest = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False)
    advice = f"kubectl create secret generic {secret} --from-file=token=<(openssl rand -hex 32)"
    return f"# First, once:\n# {advice}\n{manifest}"


def _command(flags: Sequence[tuple[str, str]], words: Sequence[str]) -> list[str]:
    command = ["oarlock", "launch"]
    for flag, text in flags:
        if flag in _GIVEN_AS_VARIABLES:
            continue
        option = FLAGS[flag]
        if option.metavar is None:
            command.append(option.flag)
        elif option.flag.startswith("--"):
            command.append(f"{option.flag}={text}")
        else:  # This is one of mpirun's, such as -np.
            command += [option.flag, text]
    command += words
    # Kubernetes would take $(NAME) for a variable.
    return [word.replace("$", "$$") for word in command]


def _variables(settings: Settings, name: str, port: int, secret: str) -> list[dict[str, Any]]:
    least, most = settings.get("nnodes", (1, 1))
    variables: list[dict[str, Any]] = [
        {"name": "OARLOCK_NNODES", "value": f"{least}:{most}"},
        {"name": "OARLOCK_JOB_ID", "value": name},
    ]
    if most > 1:
        variables.append({"name": "OARLOCK_MASTER", "value": f"{name}-0.{name}:{port}"})
    token = {"secretKeyRef": {"name": secret, "key": "token"}}
    variables.append({"name": TOKEN_VARIABLE, "valueFrom": token})
    return variables


def _pod(settings: Settings, name: str, container: dict[str, Any], gpus: int) -> dict[str, Any]:
    if gpus:
        container = container | {"resources": {"limits": {"nvidia.com/gpu": gpus}}}
    return {
        "subdomain": name,
        "restartPolicy": "Never",
        "enableServiceLinks": False,  # A Service's variables could be taken for settings.
        "terminationGracePeriodSeconds": math.ceil(settings.get("grace", 10)) + 5,
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }


def _job(settings: Settings, name: str, pod: dict[str, Any]) -> dict[str, Any]:
    least, most = settings.get("nnodes", (1, 1))
    is_elastic = least < most
    # Pods that were evicted or killed are replaced, if the job may restart. Any other failure is
    # final.
    restarts = settings.get("max_restarts", 0)
    if is_elastic:
        restarts += 1
    evicted = {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget"}]}
    replaced = [_STOPPED]
    if restarts:
        replaced = [_KILLED, _STOPPED]
    final = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": replaced}}
    spec = {
        "completionMode": "Indexed",
        "completions": most,
        "parallelism": most,
        "backoffLimit": min(most * restarts, _LARGEST_INT32),
        "podFailurePolicy": {"rules": [evicted, final]},
    }
    if is_elastic:
        # A pod that gets a node only after the others have finished must not fail the Job.
        spec["successPolicy"] = {"rules": [{"succeededIndexes": "0"}]}
    spec["template"] = {"metadata": {"labels": _labels(name)}, "spec": pod}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def _service(name: str, port: int) -> dict[str, Any]:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(name),
        "ports": [{"name": "rendezvous", "port": port}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def _labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": name}


class _Dumper(yaml.SafeDumper):
    """Quotes every string that Kubernetes might read as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave 1e-3, 0o7 and y bare, and Go's parser reads those as numbers or true.
        style = None
        if not re.fullmatch(r"[A-Za-z/][\w./-]+|-[A-Za-z-][\w=./-]*", text, re.ASCII):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _check_job(settings: Settings, words: Sequence[str]) -> None:
    require_target(words)
    for setting in _DECIDED_BY_KUBERNETES:
        if setting in settings.sources:
            source = settings.sources[setting]
            raise source.error("Kubernetes chooses the hosts", "use --nnodes", ("--nnodes",))
    if TOKEN_VARIABLE in settings.env:
        problem = f"--env would write {TOKEN_VARIABLE} into the manifest"
        raise SettingError(problem, "use --secret", "env", ("--env",))
    for word in (*words, *settings.env.values()):
        # Python turns the bytes of an argument that are not UTF-8 into surrogates.
        if any("\ud800" <= character <= "\udfff" for character in word):
            raise SettingError(f"{word!r} is not UTF-8, which a manifest must be")


def _check_names(image: str, name: str, secret: str) -> None:
    if not re.fullmatch(r"[!-~]+", image):
        problem = f"--image {image!r}: expected a name such as example/train:1"
        raise SettingError(problem, option="image")
    # A pod's name adds its index to the Job's name, and may have 63 characters.
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,55}[a-z0-9])?", name):
        problem = f"--name {name!r}: expected a letter, and up to 56 more of a-z, 0-9 and dashes"
        raise SettingError(problem, option="name")
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", secret):
        problem = f"--secret {secret!r}: expected lower-case letters, digits, dots and dashes"
        raise SettingError(problem, option="secret")
