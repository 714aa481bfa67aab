"""Checks which devices are found, and how they are given to ranks.

The `four_gpus` fixture stands in for NVIDIA's driver. Its last GPU has MIG instances.
"""

import pytest

from oarlock.env.devices import find, read_cuda_mask, unlisted_accelerator
from oarlock.env.nvidia import Gpu
from oarlock.errors import SettingError

GPUS = [
    Gpu("GPU-aa11"),
    Gpu("GPU-aa22"),
    Gpu("GPU-bb33"),
    Gpu("GPU-cc44", ("MIG-dd55", "MIG-GPU-cc44/1/0")),
]


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        (None, "0 1 2 3"),
        ("", ""),
        (" ", ""),
        ("-1", ""),
        ("3,1", "3 1"),
        ("0,2,-1,1", "0 2"),
        ("0, 1", "0 1"),
        ("0,1,", "0 1"),
        ("1,7,0", "1"),
        ("1,none,0", "1"),
        ("0,1,0", ""),
        ("1gpu2, +2", "1 2"),
        ("9" * 5000, ""),
        ("GPU-bb33,GPU-aa1", "GPU-bb33 GPU-aa1"),
        ("GPU-bb,GPU-aa", "GPU-bb"),
        ("GPU-bb,GPU-bb33", ""),
        ("GPU-zz,GPU-bb", ""),
        ("GPU-bb,0", "GPU-bb"),
        ("0,GPU-bb", "0"),
        ("MIG-dd55", "MIG-dd55"),
        ("MIG-GPU-cc44/1/0", "MIG-GPU-cc44/1/0"),
        ("MIG-unknown", ""),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_mask_is_read_as_the_driver_reads_it(mask, visible):
    devices, _ = read_cuda_mask(mask, GPUS)
    assert [device.label for device in devices] == visible.split()


@pytest.mark.parametrize("mask", ["1,1", "1,01", "0,00"])
def test_another_accelerators_mask_cannot_list_a_device_twice(mask):
    with pytest.raises(SettingError, match="twice"):
        find(None, {"MLU_VISIBLE_DEVICES": mask}, assume_gpus=0)


def column(ranks, name):
    """Return each rank's value of one variable."""
    return [rank.get(name) for rank in ranks]


def test_the_default_is_one_rank_for_each_gpu(sandbox, four_gpus):
    ranks = sandbox.planned(env=four_gpus)
    assert column(ranks, "FLAGS_selected_gpus") == ["0", "1", "2", "3"]
    assert column(ranks, "JAX_LOCAL_DEVICE_IDS") == ["0", "1", "2", "3"]
    assert ranks[0]["PADDLE_DISTRI_BACKEND"] == "nccl"
    assert "ACCELERATE_USE_CPU" not in ranks[0]


def test_chosen_devices_keep_their_names_and_order(sandbox, four_gpus):
    ranks = sandbox.planned("--devices", "GPU-a2,GPU-a0-ffff", env=four_gpus)
    assert column(ranks, "CUDA_VISIBLE_DEVICES") == ["GPU-a2,GPU-a0-ffff"] * 2
    assert column(ranks, "FLAGS_selected_gpus") == column(ranks, "LOCAL_RANK") == ["0", "1"]


def test_each_rank_sees_only_its_own_mig_instance(sandbox, four_gpus):
    ranks = sandbox.planned(env=four_gpus | {"CUDA_VISIBLE_DEVICES": "MIG-11,MIG-GPU-a3-ffff/1/0"})
    assert column(ranks, "CUDA_VISIBLE_DEVICES") == ["MIG-11", "MIG-GPU-a3-ffff/1/0"]
    assert column(ranks, "FLAGS_selected_gpus") == ["0", "0"]


@pytest.mark.parametrize(
    ("mask", "flags", "apart"),
    [
        ("MIG-00,MIG-11,GPU-a0", [], [True, True, False]),
        ("MIG-00,MIG-11", ["--devices", "MIG-11,MIG-00"], [True, True]),
        ("MIG-00,GPU-a0,MIG-11", ["-n", 2], [False, False]),
    ],
)
@pytest.mark.heavy_after(1)
def test_instances_of_one_gpu_look_like_separate_hosts_to_nccl(
    sandbox, four_gpus, mask, flags, apart
):
    ranks = sandbox.planned(*flags, env=four_gpus | {"CUDA_VISIBLE_DEVICES": mask})
    names = column(ranks, "NCCL_HOSTID")
    assert [name is not None for name in names] == apart
    assert len(set(names) - {None}) == sum(apart)


def test_the_table_shows_a_variable_that_only_some_ranks_have(sandbox, four_gpus):
    environ = four_gpus | {"CUDA_VISIBLE_DEVICES": "MIG-00,MIG-11,GPU-a0"}
    lines = sandbox.oarlock("env", env=environ).out.splitlines()
    (row,) = [line for line in lines if "NCCL_HOSTID" in line]
    assert row.rstrip().endswith("-1, (unset)")


@pytest.mark.parametrize(
    ("vendor", "address", "found"),
    [
        ("0x8086", "0000:3a:00.0", "/dev/dri/renderD128"),
        ("0x8086", "0000:00:02.0", None),
        ("0x1a03", "0000:3a:00.0", None),
    ],
)
def test_an_intel_gpu_is_told_from_a_display_adapter(tmp_path, vendor, address, found):
    for folder in "dev/dri/by-path", "sys/class/drm/renderD128", address:
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    (tmp_path / address / "vendor").write_text(f"{vendor}\n")
    (tmp_path / "sys/class/drm/renderD128/device").symlink_to(tmp_path / address)
    assert unlisted_accelerator(str(tmp_path)) == found
    (tmp_path / "dev/kfd").touch()
    assert unlisted_accelerator(str(tmp_path)) == "/dev/kfd"


def test_counting_gpus_does_not_load_cuda(sandbox, four_gpus):
    source = "print('libcuda' in open(f'/proc/{os.getppid()}/maps').read(), os.environ['FLAGS_selected_gpus'])"
    assert sandbox.run(source, env=four_gpus).lines(1) == ["False 1"]


def test_a_host_with_the_library_but_no_driver_is_a_cpu_host(sandbox, four_gpus):
    (rank,) = sandbox.planned(env=four_gpus | {"FAKE_NVML_ERROR": "9"})
    assert rank["PADDLE_DISTRI_BACKEND"] == "gloo"


def test_a_broken_driver_is_not_taken_for_a_cpu_host(sandbox, four_gpus):
    broken = four_gpus | {"FAKE_NVML_ERROR": "18"}
    assert "version mismatch" in sandbox.oarlock("env", env=broken, code=2).err
    assert sandbox.planned("--device", "cpu", env=broken)[0]["CUDA_VISIBLE_DEVICES"] == ""
