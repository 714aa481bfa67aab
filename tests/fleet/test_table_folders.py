"""Checks what a save of tables does to the other contents of its folder, and what a failure does."""

import errno
import os
import shutil

import pytest

from oarlock import train
from oarlock.fleet import checkpoint
from oarlock.fleet.model import Model
from oarlock.fleet.shard import Shard
from oarlock.train import static


@pytest.fixture
def shard():
    program = static.Program()
    model = Model()
    with static.program_guard(program, static.Program()):
        static.sparse_embedding(static.data("x", [-1], "int64"), [9, 2], param_attr="t")
        model.add(program, train.optimizer.Adam(), {"t"})
    return Shard(model, 0, 1)


def save(folder, shard):
    checkpoint.save(str(folder), shard.model, True, lambda to: checkpoint.write_shard(shard, to))


def subfolder_in_use(folder, shard):
    return folder / checkpoint.load(str(folder), shard, None, True).save_id


def test_a_save_keeps_the_users_files_and_modes(tmp_path, shard):
    save(tmp_path, shard)
    old = subfolder_in_use(tmp_path, shard)
    shutil.copy(old / "0-0.safetensors", old / "0-0.safetensors.bak")
    assert subfolder_in_use(tmp_path, shard) == old
    for each in old, old / "0-0.safetensors", tmp_path / "tables.json":
        each.chmod(0o710)
    save(tmp_path, shard)
    new = subfolder_in_use(tmp_path, shard)
    assert os.listdir(old) == ["0-0.safetensors.bak"]
    for each in new, new / "0-0.safetensors", tmp_path / "tables.json":
        assert each.stat().st_mode & 0o777 == 0o710


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_failure_at_the_manifest_leaves_a_whole_save(tmp_path, shard, monkeypatch, is_replaced):
    write_file = checkpoint.write_file

    def fail(path, data):
        if is_replaced:
            write_file(path, data)
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, shard)
    old = subfolder_in_use(tmp_path, shard)
    monkeypatch.setattr(checkpoint, "write_file", fail)
    with pytest.raises(OSError, match="No space"):
        save(tmp_path, shard)
    assert (subfolder_in_use(tmp_path, shard) != old) == is_replaced
    assert set(tmp_path.glob("tables-*")) == {old, subfolder_in_use(tmp_path, shard)}


def test_a_manifest_that_cannot_be_opened_is_not_called_damaged_or_missing(tmp_path, shard):
    (tmp_path / "tables.json").symlink_to("tables.json")
    with pytest.raises(OSError, match="symbolic links"):
        subfolder_in_use(tmp_path, shard)
