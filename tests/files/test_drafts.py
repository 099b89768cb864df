"""Every file appears whole or not at all, and is as private as the one that it replaces."""

import fcntl
import os
import stat
import struct
import sys

import pytest

import farhand as fh
from farhand._profiling import trace
from farhand_core.files.drafts import whole_file
from tests.support import W0


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def profile(path):
    with fh.profile(path):
        fh.ones(1)


WRITERS = {
    "worker": lambda path: fh.io.save(f"{path.parent.name}/{path.name}", fh.ones(3, device=W0)),
    "client": lambda path: fh.io.save(path, fh.ones(3)),
    "profile": profile,
}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o750])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_keeps_the_mode_of_the_one_that_it_replaces(session, folder, writer, mode):
    path = folder / "x.npy"
    path.write_bytes(b"old")
    path.chmod(mode)
    WRITERS[writer](path)
    assert (mode_of(path), os.listdir(folder)) == (mode, ["x.npy"])
    assert path.read_bytes() != b"old"


def test_the_draft_of_a_private_file_is_private_from_the_start(tmp_path):
    (path := tmp_path / "x").touch(0o600)
    with whole_file(path):
        assert [mode_of(each) for each in tmp_path.iterdir()] == [0o600, 0o600]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_file_keeps_its_owner_and_group(tmp_path):
    (path := tmp_path / "x").touch()
    os.chown(path, 12, 34)
    with whole_file(path):
        pass
    assert (path.stat().st_uid, path.stat().st_gid) == (12, 34)


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's access control lists")
def test_a_file_keeps_its_access_control_list(session, folder):
    """With one, the group's bits of the mode are a mask, and say nothing of the group."""
    name, nobody = "system.posix_acl_access", 2**32 - 1
    entries = [(1, 6, nobody), (2, 4, 12), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    (path := folder / "x.npy").touch()
    try:
        os.setxattr(path, name, acl)
    except OSError:
        pytest.skip("this file system has none")
    WRITERS["worker"](path)
    assert os.getxattr(path, name) == acl


@pytest.mark.parametrize("old", [None, b"old"])
def test_a_profile_that_fails_to_be_written_changes_nothing(tmp_path, monkeypatch, old):
    def fill_the_disk(recording):
        yield {}
        raise OSError(28, "No space left on device")

    path = tmp_path / "trace.json"
    if old:
        path.write_bytes(old)
    monkeypatch.setattr(trace, "_events", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        profile(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == ([old] if old else [])


def test_a_link_is_followed_and_a_pipe_is_written_to(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with whole_file(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"new"

    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with whole_file(pipe) as file:
            file.write(b"new")
        assert reader.read() == b"new"


def test_without_replace_the_first_to_finish_wins(tmp_path):
    path = tmp_path / "token"
    with pytest.raises(FileExistsError), whole_file(path, replace=False) as late:
        late.write(b"late")
        with whole_file(path, mode=0o600, replace=False) as early:
            early.write(b"early")
    assert (path.read_bytes(), mode_of(path), os.listdir(tmp_path)) == (b"early", 0o600, ["token"])


def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch):
    asked = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda file, call: asked.append((os.fstat(file), call)))
        with whole_file(tmp_path / "x"):
            pass
    expected = [(path.stat().st_ino, 51) for path in (tmp_path / "x", tmp_path)]
    assert [(status.st_ino, call) for status, call in asked] == expected
