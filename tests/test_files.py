"""A failed write leaves the old file whole."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.labelled import STREET, random_tree, save_trees
from virreq_sdk import InputError
from virreq_sdk.batch import Batch
from virreq_sdk.batch.results import Files
from virreq_sdk.batch.summary import SUMMARY, write_summary
from virreq_sdk.cli import run
from virreq_sdk.files import new_folder, write_file
from virreq_sdk.formats.vocabulary import Vocabulary


def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_file(tmp_path / "tree.json", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*/tree\.json'"):
        write_file(tmp_path / "tree.json", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"tree.json": b"old"}


@contextmanager
def room_for(size):
    """Past this many bytes the system refuses a write, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


WRITES = {
    "tree": lambda path, _: random_tree(1).save(path),
    "knowledge": lambda path, _: STREET.save(path),
    "picture": lambda path, _: Files(path, None, path).draw(random_tree(1)),
    "summary": lambda path, _: write_summary(path, [], Vocabulary(STREET)),
    "bundle": lambda path, fixture: fixture("tiny_recognizer").save(path.with_name("new")),
}


@pytest.mark.parametrize("kind", WRITES)
def test_every_kind_of_write_that_runs_out_of_room_changes_nothing(kind, tmp_path, request):
    if kind == "bundle":
        request.getfixturevalue("tiny_recognizer")
    (tmp_path / "old").write_text("old")
    with pytest.raises(OSError, match="too large"), room_for(20):
        WRITES[kind](tmp_path / "old", request.getfixturevalue)
    assert contents(tmp_path) == {tmp_path / "old": b"old"}


def test_embedding_that_runs_out_of_room_leaves_the_bundle_whole(tiny_bundle, tmp_path):
    folder = shutil.copytree(tiny_bundle, tmp_path / "bundle", copy_function=os.link)
    before = {path: path.stat().st_size for path in folder.iterdir()}, (folder / "manifest.json").read_bytes()
    with room_for(100_000):
        assert run(["embed", "--things", "okapi", "--bundle", str(folder), "--device", "cpu"]) == 1
    assert ({path: path.stat().st_size for path in folder.iterdir()}, (folder / "manifest.json").read_bytes()) == before


def test_a_kill_in_the_middle_of_a_write_leaves_the_old_file(tmp_path):
    program = """
import resource, signal, sys
from virreq_sdk.files import write_file
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system then ends the process at the 101st byte
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
write_file(sys.argv[1], bytes(1000))
"""
    (tmp_path / "tree.json").write_text("old")
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "tree.json"]).returncode == -signal.SIGXFSZ
    assert sorted(contents(tmp_path).values()) == [bytes(100), b"old"]


@pytest.mark.parametrize(
    "line",
    [
        "parse 0.jpg --knowledge street.json --out street.json",
        "decompose 0.json car --out 0.json",
        "decompose 0.jpg --label-file labels.json --out labels.json",
        "probe 0.json 3,3 --out .",
        "convert . --to trees --out .",
        "convert 0.json --to coco --out 0.json",
        "knowledge . --out 0.json",
        "knowledge . --knowledge street.json --out street.json",
        "eval . --predictions . --html 0.jpg",
        "teach . --out .",
        "profile nowhere --image 0.jpg --knowledge street.json --trace street.json",
    ],
)
def test_no_command_overwrites_its_input(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(save_trees(tmp_path, [random_tree(1)]))
    monkeypatch.delattr("virreq_sdk.Recognizer.load")  # the refusal comes first
    STREET.save("street.json")
    write_file("labels.json", b"car")
    before = contents(tmp_path)
    assert run(line.split()) == 1
    assert contents(tmp_path) == before and capsys.readouterr().err.count("\n") == 1


def test_a_summary_is_not_written_through_a_link(tmp_path):
    save_trees(tmp_path, [random_tree(1)])
    (tmp_path / SUMMARY).symlink_to("0.jpg")
    with pytest.raises(InputError, match="is a link"):
        Batch(tmp_path, STREET, tmp_path)


def test_an_empty_private_folder_stays_private(tmp_path):
    (tmp_path / "bundle").mkdir(0o700)
    with new_folder(tmp_path / "bundle"):
        pass
    assert (tmp_path / "bundle").stat().st_mode & 0o777 == 0o700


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
