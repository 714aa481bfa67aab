"""Checks large plain values, and that a file which cannot be loaded gets the true reason."""

import json
import os
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import oarlock
from oarlock import train
from oarlock.train import safetensors_io


def format_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()["oarlock_format"]


def write_by_hand(path, dtype, metadata):
    entry = {"dtype": dtype, "shape": [4], "data_offsets": [0, 4]}
    header = json.dumps({"__metadata__": metadata, "w": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def test_format_2_is_written_only_for_what_format_1_cannot_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_io, "HEADER_LIMIT", 1000)
    # Quotes are escaped twice in a header, so the last text is too long only by then.
    for text, expected in ("a" * 100, "1"), ("é" * 1000, "2"), ('"' * 300, "2"):
        state = {"text": text, "__tree__": np.ones(2)}
        train.save(state, tmp_path / "state")
        assert format_of(tmp_path / "state") == expected
        assert repr(train.load(tmp_path / "state", return_numpy=True)) == repr(state)
    with pytest.raises(ValueError, match="cannot save 100 arrays in one file"):
        train.save(list(np.ones((100, 1))), tmp_path / "state")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("letter", "count"), [('"', 26_000_000), pytest.param("a", 101_000_000, marks=pytest.mark.slow)]
)
def test_text_beyond_the_real_limit_of_a_header_is_saved(tmp_path, letter, count):
    train.save([letter * count], tmp_path / "state")
    is_same = train.load(tmp_path / "state") == [letter * count]
    assert is_same


def test_a_value_that_contains_itself_is_refused(tmp_path):
    circle = []
    circle.append(circle)
    with pytest.raises(ValueError, match="contains itself"):
        train.save(circle, tmp_path / "state")


@pytest.mark.heavy
def test_a_new_process_loads_bfloat16_and_names_the_limits_that_it_meets(tmp_path):
    safetensors.numpy.save_file({"w": np.full(2, 1.5, ml_dtypes.bfloat16)}, tmp_path / "half")
    source = """if True:
        import os, resource, numpy, psutil
        from oarlock import train
        train.save(train.load("half"), "half")
        print(train.load("half")["w"].tolist())

        def attempt(call, limit, value):
            before = resource.getrlimit(limit)
            resource.setrlimit(limit, (value, before[1]))
            try:
                call()
            except Exception as error:
                print(type(error).__name__, getattr(error, "errno", ""))
            resource.setrlimit(limit, before)

        large = numpy.zeros(40 << 20, "uint8")
        train.save(large, "large")
        for call in lambda: train.load("large"), lambda: train.save(large, "large"):
            for room in 20 << 20, 60 << 20:
                attempt(call, resource.RLIMIT_AS, psutil.Process().memory_info().vms + room)
        lowest_free = os.dup(0)
        os.close(lowest_free)
        for room in 0, 1:
            attempt(lambda: train.load("half"), resource.RLIMIT_NOFILE, lowest_free + room)
    """
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["[1.5, 1.5]", *["MemoryError "] * 4, *["OSError 24"] * 2]


@pytest.mark.parametrize(
    ("dtype", "metadata", "reason"),
    [
        ("F8_E4M3", {}, "has 'w' as F8_E4M3, which oarlock's tensors cannot hold"),
        ("Q3", {}, "has 'w' as Q3"),
        ("Q3", {"oarlock_format": "3"}, "format 3, from a later release"),
    ],
)
def test_an_unknown_dtype_or_format_is_named(tmp_path, dtype, metadata, reason):
    write_by_hand(tmp_path / "state", dtype, metadata)
    with pytest.raises(oarlock.Error, match=reason):
        train.load(tmp_path / "state")


def test_another_programs_metadata_may_have_a_tree(tmp_path):
    write_by_hand(tmp_path / "state", "U8", {"tree": "oak"})
    assert train.load(tmp_path / "state")["w"].tolist() == [0, 0, 0, 0]


def test_a_file_of_another_kind_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2))
    np.save(tmp_path / "a.npy", np.ones(2))
    for name, kind in ("a.npz", "zip"), ("a.npy", "numpy.save"):
        with pytest.raises(oarlock.Error, match=f"{kind}.*loads only safetensors"):
            train.load(tmp_path / name)


def test_a_state_passes_through_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=train.save, args=([np.arange(3), "a"], tmp_path / "pipe"))
    writer.start()
    assert repr(train.load(tmp_path / "pipe", return_numpy=True)) == "[array([0, 1, 2]), 'a']"
    writer.join()


def test_only_a_missing_checkpoint_counts_as_none(tmp_path):
    (tmp_path / "first run").symlink_to("state")
    assert train.Checkpoint(tmp_path / "first run").restore() == {}
    (tmp_path / "unmounted").symlink_to("disk/state")
    (tmp_path / "circle").symlink_to("circle")
    for name in "unmounted", "circle/state":
        with pytest.raises(OSError, match=name):
            train.Checkpoint(tmp_path / name).restore()
