"""Checks that writing a file changes its content and nothing else, and that failing loses nothing."""

import errno
import os
import shutil
import stat
import struct
import subprocess
import sys
import textwrap
import threading

import pytest

from oarlock import writing

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
NOBODY = 65534


def access_list(user):
    """Return the ACL "owner rw, `user` r, group none, mask r, others none" as Linux stores it."""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError:
        pytest.skip(f"this file system has no {name}")


def run_in(folder, source, mounts="true"):
    """Run a script with mounts of its own, and return its lines. `attempt` writes a file there."""
    prelude = """
        import os
        from oarlock import writing
        def attempt(path, data):
            try:
                writing.write_file(path, data)
            except OSError as error:
                print(error)
    """
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    script = textwrap.dedent(prelude) + textwrap.dedent(source)
    shell = ["unshare", "-m", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    done = subprocess.run(
        [*shell, sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    return path


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_file_keeps_its_mode_and_is_replaced_in_one_step(file, mode):
    file.chmod(mode)
    with open(file, "rb") as reader:
        writing.write_file(str(file), b"newer")
        assert reader.read() == b"old"
    assert file.read_bytes() == b"newer"
    assert stat.S_IMODE(file.stat().st_mode) == mode
    assert os.listdir(file.parent) == ["file"]


@needs_root
def test_a_file_keeps_its_owner_and_group(file):
    os.chown(file, 1234, 5678)
    writing.write_file(str(file), b"new")
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize(
    ("name", "value"), [("user.run", b"7"), ("system.posix_acl_access", access_list(1234))]
)
def test_a_file_keeps_its_extended_attributes(file, name, value):
    set_attribute(file, name, value)
    writing.write_file(str(file), b"new")
    assert os.getxattr(file, name) == value


def test_a_file_does_not_gain_the_folders_default_access_list(file):
    set_attribute(file.parent, "system.posix_acl_default", access_list(1234))
    writing.write_file(str(file), b"new")
    assert "system.posix_acl_access" not in os.listxattr(file)


@pytest.mark.parametrize("data", [b"", b"n", b"much longer"])
def test_hard_links_stay_one_file(file, data):
    os.link(file, file.parent / "other")
    writing.write_file(str(file), data)
    assert file.samefile(file.parent / "other")
    assert file.read_bytes() == data
    assert sorted(os.listdir(file.parent)) == ["file", "other"]


def test_an_overwrite_that_fails_halfway_leaves_a_whole_copy(file, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    os.link(file, file.parent / "other")
    monkeypatch.setattr(os, "ftruncate", fail)
    with pytest.raises(OSError, match="the data is in") as caught:
        writing.write_file(str(file), b"n")
    (copy,) = file.parent.glob(".file.*")
    assert str(copy) in str(caught.value)
    assert copy.read_bytes() == b"n"


@pytest.mark.parametrize("target", ["file", "missing"])
def test_a_symbolic_link_is_followed(file, target):
    link = file.parent / "link"
    link.symlink_to(target)
    writing.write_file(str(link), b"new")
    assert os.readlink(link) == target
    assert (file.parent / target).read_bytes() == b"new"


def test_a_named_pipe_is_written_to(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="pipe"):
        writing.write_file(str(pipe), b"new", wait_for_reader=False)
    data = bytes(300_000)
    writer = threading.Thread(target=writing.write_file, args=(str(pipe), data))
    writer.start()
    assert pipe.read_bytes() == data
    writer.join()
    assert pipe.is_fifo()


@needs_root
def test_a_device_is_written_to(tmp_path):
    for name, minor in ("null", 3), ("full", 7):
        os.mknod(tmp_path / name, 0o666 | stat.S_IFCHR, os.makedev(1, minor))
    writing.write_file(str(tmp_path / "null"), b"new")
    with pytest.raises(OSError, match=r"No space left.*full"):
        writing.write_file(str(tmp_path / "full"), b"new")
    assert all(each.is_char_device() for each in tmp_path.iterdir())


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        writing.write_file(str(tmp_path), b"new")


@needs_root
def test_a_user_can_write_what_open_could_and_no_more(tmp_path):
    source = f"""
        os.chmod(".", 0o777)
        os.mkdir("closed", 0o755)
        modes = {{"read-only": 0o444, "roots": 0o666, "closed/file": 0o666}}
        for name, mode in modes.items():
            with open(name, "w") as file:
                file.write("old")
            os.chmod(name, mode)
        os.chown("read-only", {NOBODY}, -1)
        os.chroot(".")
        os.setuid({NOBODY})
        for name in modes:
            attempt(name, b"new")
            print(name, open(name).read(), os.stat(name).st_uid)
        print(sorted(os.listdir()))
    """
    assert run_in(tmp_path, source) == [
        "[Errno 13] Permission denied: 'read-only'",
        f"read-only old {NOBODY}",
        "roots new 0",
        "closed/file new 0",
        "['closed', 'read-only', 'roots']",
    ]


@needs_root
def test_a_full_disk_loses_nothing_however_the_file_is_written(tmp_path):
    mounts = (
        "mkdir disk && mount -t tmpfs -o size=64k x disk && "
        "for name in plain linked bound; do printf old > disk/$name; done && "
        "ln disk/linked disk/other && touch mounted && mount --bind disk/bound mounted"
    )
    source = """
        for path in "disk/plain", "disk/linked", "mounted":
            attempt(path, bytes(100_000))
            assert open(path).read() == "old"
            attempt(path, b"new")
        print([open(f"disk/{name}").read() for name in sorted(os.listdir("disk"))])
        print(sorted(os.listdir()))
    """
    assert run_in(tmp_path, source, mounts) == [
        "[Errno 28] No space left on device: 'disk/plain'",
        "[Errno 28] No space left on device: 'disk/linked'",
        "[Errno 28] No space left on device: 'mounted'",
        "['new', 'new', 'new', 'new']",
        "['disk', 'mounted']",
    ]


def test_clearing_removes_a_file_only_if_nothing_was_set_up(file):
    writing.clear_file(str(file))
    assert os.listdir(file.parent) == []
    file.write_bytes(b"old")
    file.chmod(0o710)
    writing.clear_file(str(file))
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"", 0o710)


def test_clearing_a_file_that_another_process_has_just_removed(file, monkeypatch):
    status = file.stat()
    file.unlink()
    monkeypatch.setattr(writing, "_status", lambda path: status)
    writing.clear_file(str(file))
    assert os.listdir(file.parent) == []


def test_a_job_keeps_what_is_set_up_at_its_outcome(sandbox):
    kept = sandbox.folder / "kept.json"
    kept.write_text("an earlier job's")
    kept.chmod(0o710)
    (sandbox.folder / "logs").mkdir()
    (sandbox.folder / "logs" / "outcome.json").symlink_to(kept)
    job = sandbox.run("print(len(open('kept.json').read()))", "--log-dir", "logs", n=1)
    assert job.lines(0) == ["0"]
    assert "succeeded" in kept.read_text()
    assert stat.S_IMODE(kept.stat().st_mode) == 0o710


def test_every_write_through_a_descriptors_path_reaches_its_file(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        for data in b"first", b"next":
            writing.write_file(f"/dev/fd/{file.fileno()}", data)
            assert (tmp_path / "file").read_bytes() == data
    assert os.listdir(tmp_path) == ["file"]
