"""Finds the devices that this host offers, and picks those that a job asked for.

A mask is a variable that limits which devices a process sees, such as CUDA_VISIBLE_DEVICES.
"""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oarlock.env import nvidia
from oarlock.env.kinds import ACCELERATORS, CPU, GPU, Kind
from oarlock.env.nvidia import Gpu
from oarlock.env.source import Source
from oarlock.errors import SettingError
from oarlock.text import counted

# These are the device files of accelerators that oarlock cannot list, such as AMD's.
_UNLISTED = ("kfd", "accel", "accel0", "cambricon_ctl", "davinci_manager", "neuron0", "nvhost-gpu")
_INTEL = "0x8086"
_INTEGRATED_GPU = "0000:00:02.0"  # the PCI address of the graphics in Intel's processors
_UUID_PREFIXES = ("GPU-", "MIG-")


class Device(NamedTuple):
    """One accelerator, or one MIG instance of a GPU."""

    label: str  # as it is written in a mask
    uuid: str = ""
    parent: str = ""  # for a MIG instance, the UUID of the GPU that it is a part of


class Inventory(NamedTuple):
    """The devices of one kind that a job may use on this host. For the CPU there are none."""

    kind: Kind
    devices: tuple[Device, ...]
    why: str  # how this list came about, for messages

    def select(self, labels: Sequence[str], source: Source) -> "Inventory":
        """Narrow the inventory to the devices that `source` names, in the order given."""
        chosen: list[Device] = []
        for label in labels:
            device = self._find(label, source)
            if device in chosen:
                raise source.error(
                    f"device {label} is listed twice",
                    "list it once, and pass --share-devices to put several ranks on it",
                    flags=("--share-devices",),
                )
            chosen.append(device)
        if len({label.isdigit() for label in labels}) > 1:
            raise source.error("CUDA cannot mix numbers and UUIDs", "use one or the other")
        as_named = [
            Device(label, parent=device.parent)
            for label, device in zip(labels, chosen, strict=True)
        ]
        return Inventory(self.kind, tuple(as_named), str(source))

    def _find(self, label: str, source: Source) -> Device:
        matches = [
            device
            for device in self.devices
            if label == device.label or _abbreviates(label, device.uuid)
        ]
        if len(matches) == 1:
            return matches[0]
        known = ",".join(device.label for device in self.devices)
        fix = f"choose from {known} ({self.why})"
        if matches:
            raise source.error(f"{label} matches several devices", fix)
        raise source.error(f"{label} is not a visible device", fix)


def find(kind: Kind | None, environ: Mapping[str, str], assume_gpus: int | None) -> Inventory:
    """List the visible devices of one kind, or with None, of the first kind that has any.

    With `assume_gpus`, the host is taken to have that many GPUs and the driver is not asked.
    """
    if kind is None:
        return _find_any(environ, assume_gpus)
    if kind == CPU:
        return Inventory(CPU, (), "the job runs on CPU")

    mask = environ.get(kind.mask)
    if kind == GPU:
        devices, remark = _visible_gpus(mask, assume_gpus)
    else:
        devices, remark = _read_numbers(kind, mask or "")
    state = f"{kind.mask}={mask!r}"
    if mask is None:
        state = f"{kind.mask} is unset"
    found = counted(len(devices), kind.name.upper())
    return Inventory(kind, tuple(devices), f"{state}: {found}{remark}")


def _find_any(environ: Mapping[str, str], assume_gpus: int | None) -> Inventory:
    reasons = ["no accelerator is visible"]
    for kind in ACCELERATORS:
        inventory = find(kind, environ, assume_gpus)
        if inventory.devices:
            return inventory
        if kind.mask in environ:
            reasons.append(inventory.why)
    return Inventory(CPU, (), "; ".join(reasons))


def _visible_gpus(mask: str | None, assume_gpus: int | None) -> tuple[list[Device], str]:
    if mask is not None and not mask.strip():
        return [], ""  # The driver can take a second to answer, so do not ask it in vain.
    if assume_gpus is None:
        return read_cuda_mask(mask, nvidia.installed_gpus())
    devices, remark = read_cuda_mask(mask, [Gpu("")] * assume_gpus)
    return devices, f"{remark}, assuming that the host has {assume_gpus}"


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
    """Read CUDA_VISIBLE_DEVICES as the driver does.

    The first entry decides whether the list holds numbers or UUIDs. The list ends before the first
    entry that is no GPU, and a GPU that is listed twice empties it. Return the visible devices,
    and a remark for messages that says what cut the list short.
    """
    numbered = [Device(str(index), gpu.uuid) for index, gpu in enumerate(gpus)]
    if mask is None:
        return numbered, ""
    entries = [entry.strip() for entry in mask.split(",")]
    devices: list[Device] = []
    seen = set()
    for entry in entries:
        if entries[0].startswith(_UUID_PREFIXES):
            device = _gpu_by_uuid(entry, gpus)
        else:
            device = _gpu_by_number(entry, numbered)
        if not entry:
            break
        if device is None:
            return devices, f", as the list ends at {entry!r}, which is no GPU here"
        identity = device.uuid or device.label  # An assumed GPU has no UUID.
        if identity in seen:
            return [], f", as {entry!r} is listed twice"
        seen.add(identity)
        devices.append(device)
    return devices, ""


def _gpu_by_uuid(entry: str, gpus: Sequence[Gpu]) -> Device | None:
    """Return the GPU or MIG instance whose UUID starts with `entry`, if there is exactly one."""
    matches = []
    for gpu in gpus:
        if _abbreviates(entry, gpu.uuid):
            matches.append(Device(entry, gpu.uuid))
        for instance in gpu.instances:
            if _abbreviates(entry, instance):
                matches.append(Device(entry, instance, parent=gpu.uuid))
    if len(matches) != 1:
        return None
    return matches[0]


def _gpu_by_number(entry: str, numbered: Sequence[Device]) -> Device | None:
    # Like strtol, the driver reads a leading number and ignores what follows it.
    match = re.match(r"\+?0*([0-9]{1,9})", entry)
    if not match or int(match[1]) >= len(numbered):
        return None
    return numbered[int(match[1])]


def _read_numbers(kind: Kind, mask: str) -> tuple[list[Device], str]:
    """Read the mask of an accelerator other than a GPU. No driver is asked, so it is trusted."""
    devices: list[Device] = []
    seen = set()
    for entry in map(str.strip, mask.split(",")):
        if not entry:
            break
        if not entry.isdigit():
            return devices, f", as the list ends at {entry!r}"
        number = entry.lstrip("0")  # "01" and "1" are the same device.
        if number in seen:
            raise SettingError(f"{kind.mask}={mask!r} lists device {entry} twice", "list it once")
        seen.add(number)
        devices.append(Device(entry))
    return devices, ""


def _abbreviates(label: str, uuid: str) -> bool:
    return label.startswith(_UUID_PREFIXES) and uuid.startswith(label)
