"""A failed write leaves the old file whole."""

import errno
import os

import pytest

from virreq_sdk import InputError
from virreq_sdk.files import new_folder, write_file


def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_file(tmp_path / "tree.json", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*/tree\.json'"):
        write_file(tmp_path / "tree.json", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"tree.json": b"old"}


def test_a_replaced_file_stays_private(tmp_path):
    (tmp_path / "tree.json").touch(0o600)
    write_file(tmp_path / "tree.json", b"new")
    assert (tmp_path / "tree.json").stat().st_mode & 0o777 == 0o600


def test_only_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(InputError, match="folder or a device"):
            write_file(path, b"new")


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "bundle") as draft:
        (draft / "graph").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with new_folder(tmp_path / "bundle") as draft:
        (draft / "graph").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["bundle", "graph"]


def test_a_folder_in_use_is_never_replaced(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for path, cause in [(tmp_path, "already exists"), (".", "current folder")]:
        with pytest.raises(InputError, match=cause), new_folder(path):
            pass
