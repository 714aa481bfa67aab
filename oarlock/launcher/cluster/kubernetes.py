"""A manifest with which Kubernetes starts an agent in each pod."""

import math
import re
from collections.abc import Sequence
from typing import Any

import yaml

from oarlock.env.cluster import DEFAULT_PORT
from oarlock.env.inherited import TOKEN_VARIABLE
from oarlock.env.settings import FLAGS, Settings

_DECIDED = (
    "hosts",
    "hostfile",
    "master_addr",
    "node_rank",
    "address",
    "ips",
    "servers",
    "trainers",
)
_STOPPED = 143  # the exit code of every pod of a job that an eviction has ended


def render(
    flags: Sequence[tuple[str, str]],
    words: Sequence[str],
    *,
    image: str,
    name: str,
    secret: str,
    gpus: int,
) -> str:
    settings = Settings(flags, {})
    least, most = settings.get("nnodes", (1, 1))
    _check(settings, words, image, name, secret or name)
    secret, labels = secret or f"{name}-token", {"app.kubernetes.io/name": name}
    port = settings.get("master_port") or DEFAULT_PORT
    variables = {"OARLOCK_NNODES": f"{least}:{most}", "OARLOCK_JOB_ID": name}
    variables |= {"OARLOCK_MASTER": f"{name}-0.{name}:{port}"} if most > 1 else {}
    options = [
        f"--{flag}={text}" if FLAGS[flag].metavar else f"--{flag}"
        for flag, text in flags
        if flag not in ("nnodes", "master-port")
    ]
    container = {
        "name": "ranks",
        "image": image,
        # Kubernetes would take $(NAME) for a variable.
        "command": [word.replace("$", "$$") for word in ("oarlock", "launch", *options, *words)],
        "env": [
            *({"name": key, "value": value} for key, value in variables.items()),
            {
                "name": TOKEN_VARIABLE,
                "valueFrom": {"secretKeyRef": {"name": secret, "key": "token"}},
            },
        ],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],  # for NCCL and data loaders
        **({"resources": {"limits": {"nvidia.com/gpu": gpus}}} if gpus else {}),
    }
    pod = {
        "subdomain": name,
        "restartPolicy": "Never",
        "enableServiceLinks": False,  # a Service's variables could be taken for settings
        "terminationGracePeriodSeconds": math.ceil(settings.get("grace", 10)) + 5,
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    # Pods that were evicted are replaced, if the job may restart. Any other failure is final.
    restarts = settings.get("max_restarts", 0) + (least < most)
    final = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [_STOPPED]}}
    evicted = {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget"}]}
    job = {
        "completionMode": "Indexed",
        "completions": most,
        "parallelism": most,
        "backoffLimit": min(most * restarts, 2**31 - 1),
        "podFailurePolicy": {"rules": [evicted, final]},
        # A pod that gets a node only after the others have finished must not fail the Job.
        **({"successPolicy": {"rules": [{"succeededIndexes": "0"}]}} if least < most else {}),
        "template": {"metadata": {"labels": dict(labels)}, "spec": pod},
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": dict(labels),
        "ports": [{"name": "rendezvous", "port": port}],
    }
    documents: list[dict[str, Any]] = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for version, kind, spec in [("v1", "Service", service), ("batch/v1", "Job", job)]
    ]
    advice = f"kubectl create secret generic {secret} --from-file=token=<(openssl rand -hex 32)"
    return (
        f"# First, once:\n# {advice}\n{yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False)}"
    )


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Go reads 1e-3, 0o7 and y as no text, where PyYAML would leave them bare."""
        plain = re.fullmatch(r"[A-Za-z/][\w./-]+|-[A-Za-z-][\w=./-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _check(settings: Settings, words: Sequence[str], image: str, name: str, secret: str) -> None:
    if not words:
        raise ValueError("nothing to run; name a script, a program, or a module after -m")
    for setting in settings.sources.keys() & _DECIDED:
        raise ValueError(f"{settings.sources[setting]}: Kubernetes chooses the hosts; use --nnodes")
    if TOKEN_VARIABLE in settings.env:
        raise ValueError(f"--env would write {TOKEN_VARIABLE} into the manifest; use --secret")
    if not re.fullmatch(r"[!-~]+", image):
        raise ValueError(f"--image {image!r}: expected a name such as example/train:1")
    # A pod's name adds its index to the Job's, and may have 63 characters.
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,55}[a-z0-9])?", name):
        raise ValueError(
            f"--name {name!r}: expected a letter, and up to 56 more of a-z, 0-9 and dashes"
        )
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", secret):
        raise ValueError(
            f"--secret {secret!r}: expected lower-case letters, digits, dots and dashes"
        )
    for word in *words, *settings.env.values():
        if any("\ud800" <= character <= "\udfff" for character in word):
            raise ValueError(f"{word!r} is not UTF-8, which a manifest must be")
