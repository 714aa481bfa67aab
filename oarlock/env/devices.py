"""Which devices this host offers, and which of them a job asked for."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oarlock.env import nvidia
from oarlock.env.kinds import ACCELERATORS, CPU, GPU, Kind
from oarlock.env.nvidia import Gpu
from oarlock.text import counted

# These are the device files of accelerators that oarlock cannot list, such as AMD's.
_UNLISTED = ("kfd", "accel", "accel0", "cambricon_ctl", "davinci_manager", "neuron0", "nvhost-gpu")
_INTEL = "0x8086"
_INTEGRATED_GPU = "0000:00:02.0"  # the PCI address of the graphics in Intel's processors


class Device(NamedTuple):
    label: str  # as it is written in the kind's mask
    uuid: str = ""
    parent: str = ""  # for a MIG instance, the UUID of the GPU that it is a part of


class Inventory(NamedTuple):
    kind: Kind
    devices: tuple[Device, ...]
    why: str  # how this list came about, for messages

    def select(self, labels: Sequence[str], source: str) -> "Inventory":
        """Narrow down to the named devices, in the order given."""
        chosen: list[Device] = []
        for label in labels:
            matches = [d for d in self.devices if label == d.label or _abbreviates(label, d.uuid)]
            if len(matches) != 1:
                known = ",".join(device.label for device in self.devices)
                problem = "matches several devices" if matches else "is not a visible device"
                raise ValueError(f"{source}: {label} {problem}; choose from {known} ({self.why})")
            if matches[0] in chosen:
                raise ValueError(
                    f"{source}: device {label} is listed twice; "
                    "list it once, and pass --share-devices to put several ranks on it"
                )
            chosen.append(matches[0])
        if len({label.isdigit() for label in labels}) > 1:
            raise ValueError(f"{source}: CUDA cannot mix numbers and UUIDs; use one or the other")
        renamed = (Device(n, parent=old.parent) for n, old in zip(labels, chosen, strict=True))
        return Inventory(self.kind, tuple(renamed), source)


def find(kind: Kind | None, environ: Mapping[str, str], assume_gpus: int | None) -> Inventory:
    """The visible devices of one kind; by default, of the first accelerator that has any."""
    if kind is None:
        absent = []
        for accelerator in ACCELERATORS:
            inventory = find(accelerator, environ, assume_gpus)
            if inventory.devices:
                return inventory
            if accelerator.mask in environ:
                absent.append(inventory.why)
        return Inventory(CPU, (), "; ".join(["no accelerator is visible", *absent]))
    if kind == CPU:
        return Inventory(CPU, (), "the job runs on CPU")

    mask = environ.get(kind.mask)
    if kind != GPU:
        devices, remark = _read_numbers(kind, mask or "")
    elif mask is not None and not mask.strip():
        devices, remark = [], ""  # worth a shortcut: the driver can take a second to answer
    elif assume_gpus is not None:
        devices, remark = read_cuda_mask(mask, [Gpu("")] * assume_gpus)
        remark += f", assuming that the host has {assume_gpus}"
    else:
        devices, remark = read_cuda_mask(mask, nvidia.installed_gpus())
    state = f"{kind.mask} is unset" if mask is None else f"{kind.mask}={mask!r}"
    found = counted(len(devices), kind.name.upper())
    return Inventory(kind, tuple(devices), f"{state}: {found}{remark}")


def unlisted_accelerator(root: str = "") -> str | None:
    """Return the device file of an accelerator that `find` cannot count, if this host has one."""
    for name in _UNLISTED:
        if os.path.exists(f"{root}/dev/{name}"):
            return f"/dev/{name}"
    # Intel's GPUs have no file of their own, only the one that every display adapter has.
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(f"{root}/dev/dri")):
            pci = os.path.realpath(f"{root}/sys/class/drm/{name}/device")
            with contextlib.suppress(OSError), open(f"{pci}/vendor") as vendor:
                if vendor.read().strip() == _INTEL and not pci.endswith(_INTEGRATED_GPU):
                    return f"/dev/dri/{name}"
    return None


def read_cuda_mask(mask: str | None, gpus: Sequence[Gpu]) -> tuple[list[Device], str]:
    """Read CUDA_VISIBLE_DEVICES as the driver does. Also says what cut the list short."""
    numbered = [Device(str(index), gpu.uuid) for index, gpu in enumerate(gpus)]
    if mask is None:
        return numbered, ""
    entries = [entry.strip() for entry in mask.split(",")]
    named = [Device(gpu.uuid, gpu.uuid) for gpu in gpus]
    named += [Device(name, name, gpu.uuid) for gpu in gpus for name in gpu.instances]
    by_name = entries[0].startswith(("GPU-", "MIG-"))
    devices: list[Device] = []
    for entry in entries:
        if by_name:
            matches = [
                each._replace(label=entry) for each in named if _abbreviates(entry, each.uuid)
            ]
        else:  # like strtol, the driver reads a leading number and ignores what follows it
            number = re.match(r"\+?0*([0-9]{1,9})", entry)
            matches = numbered[int(number[1]) :][:1] if number else []
        if len(matches) != 1:
            return (
                devices,
                f", as the list ends at {entry!r}, which is no GPU here" if entry else "",
            )
        if any((d.uuid or d.label) == (matches[0].uuid or matches[0].label) for d in devices):
            return [], f", as {entry!r} is listed twice"
        devices += matches
    return devices, ""


def _read_numbers(kind: Kind, mask: str) -> tuple[list[Device], str]:
    devices: list[Device] = []
    for entry in map(str.strip, mask.split(",")):
        if not entry.isdigit():
            return devices, f", as the list ends at {entry!r}" if entry else ""
        if Device(entry) in devices:
            raise ValueError(f"{kind.mask}={mask!r} lists device {entry} twice; list it once")
        devices.append(Device(entry))
    return devices, ""


def _abbreviates(label: str, uuid: str) -> bool:
    return label.startswith(("GPU-", "MIG-")) and uuid.startswith(label)
