"""Batches: what they read, when they skip, and what they leave after a kill."""

import csv
import json
import os
import shlex
import shutil
import struct
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.bundles import load_untrained
from tests.pages import blocks
from tests.shapes import noise, rectangle, scene_of, snapshot
from tests.test_cli import files
from virreq_sdk import DeviceError, InputError, Knowledge, Recognizer
from virreq_sdk.batch import cluster
from virreq_sdk.batch.cluster import _plan
from virreq_sdk.batch.sources import frames, image_files
from virreq_sdk.batch.summary import SUMMARY, Findings, Row, write_summary
from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import run
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask

KNOWLEDGE = Knowledge("car", "road, sky")
NAMES = ["a.jpg", "a.png", "sub/a.jpg", "sub/b [1].png"]
PATIENCE = 900  # seconds, for a machine that is slow or busy


def write_photos(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(60, 40, seed)).save(folder / name)


def write_video(path, count, codec="MJPG"):
    """The brightness of a frame's corner tells its number, and its red half tells red from blue."""
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, (64, 48))
    for number in range(count):
        pixels = noise(64, 48, number)
        pixels[:16], pixels[32:] = 10 * number, (0, 0, 255)
        video.write(pixels)
    video.release()


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos", NAMES)


@pytest.fixture
def statuses(photos, tiny_recognizer):
    def statuses(knowledge=KNOWLEDGE, recognizer=tiny_recognizer, **options):
        return [outcome.status for outcome in recognizer.parse_many("photos", knowledge, "out", **options)]

    return statuses


def summary(folder="out"):
    with Path(folder, SUMMARY).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("photos/*.jpg", ["a.jpg"]),
        ("photos/**/*.jpg", ["a.jpg", "sub/a.jpg"]),
        ("photos/*/a.*", ["sub/a.jpg"]),
        ("photos/*", NAMES),
        ("photos/sub/b [1].png", ["b [1].png"]),
        ("photos/s*/../../photos/a.png", ["photos/a.png"]),
    ],
)
def test_globs_name_files_from_their_fixed_part(photos, source, names):
    Path("photos/notes.txt").write_text("not an image")
    found = [name.as_posix() for name in image_files([source])]
    assert len(found) == len(names)
    assert all(name.endswith(wanted) and ".." not in name for name, wanted in zip(found, names, strict=True))
    assert found == names or ".." in source


def test_scenes_equal_those_of_single_calls_and_come_in_order(photos, tiny_recognizer):
    before = files()
    outcomes = list(tiny_recognizer.parse_many("photos", KNOWLEDGE, min_score=0))
    assert ([outcome.name for outcome in outcomes], files()) == (NAMES, before)
    for outcome in outcomes:
        assert outcome.scene.children
        assert snapshot(outcome.scene) == snapshot(tiny_recognizer.parse(outcome.files.source, KNOWLEDGE, min_score=0))


def test_decoding_and_writing_go_on_during_inference(statuses, tiny_recognizer, monkeypatch):
    """The second image to reach the models stays there until a tree is written and a third image decoded."""
    decoded, entered = threading.Semaphore(0), []
    open_photo, parse = Photo.open, tiny_recognizer.parse

    def counting_open(source, *rest):
        if isinstance(source, Path):
            decoded.release()
        return open_photo(source, *rest)

    def waiting_parse(*arguments, **options):
        entered.append(True)
        if len(entered) == 2:
            assert all(decoded.acquire(timeout=60) for _ in range(3))
            wait_until(lambda: any(Path("out").rglob("*.json")), 60)
        return parse(*arguments, **options)

    monkeypatch.setattr(Photo, "open", counting_open)
    monkeypatch.setattr(tiny_recognizer, "parse", waiting_parse)
    assert statuses(workers=1) == ["parsed"] * 4


def test_only_stale_results_are_made_again(statuses, tiny_recognizer, tiny_bundle):
    assert statuses() == ["parsed"] * 4
    first = files("out")
    assert (statuses(), files("out")) == (["current"] * 4, first)

    Image.fromarray(noise(60, 40, 9)).save("photos/a.png")
    scene = tree_file.load("out/a.jpg.json")
    scene.attach(scene.mask, "fog")
    scene.save("out/a.jpg.json")
    edited = Path("out/a.jpg.json").read_bytes()
    assert statuses() == ["kept", "parsed", "current", "current"]

    shutil.copytree(tiny_bundle, "other", copy_function=lambda source, copy: Path(copy).hardlink_to(source))
    manifest = Bundle("other").manifest
    manifest.type1.capabilities.append("another")
    manifest.save(Path("other"))
    changes = {}
    for change in [{"picture": True}, {"min_area": 5}, {"knowledge": Knowledge("car")}]:
        changes |= change
        assert statuses(**changes) == ["kept", *["parsed"] * 3]
    for recognizer in (load_untrained("other"), load_untrained("other", effort="fast")):
        assert statuses(Knowledge("car"), recognizer, min_area=5) == ["kept", *["parsed"] * 3]
    assert not list(Path("out").rglob("*.virreq.png"))  # they showed the old trees
    assert Path("out/a.jpg.json").read_bytes() == edited
    assert [row["status"] for row in summary()] == ["ok", "ok", "ok", "edited"]


def test_every_nth_frame_of_a_video(photos, tiny_recognizer):
    write_video("photos/clip.avi", 20)
    assert len(list(tiny_recognizer.parse_many("photos", KNOWLEDGE))) == 4
    outcomes = list(tiny_recognizer.parse_many("photos/clip.avi", KNOWLEDGE, "photos", every=7))
    assert [outcome.frame for outcome in outcomes] == [0, 7, 14]
    for outcome in outcomes:
        assert outcome.files.tree == Path(f"photos/clip.avi.frames/{outcome.frame:06}.json")
        assert np.allclose(outcome.scene.photo.pixels[[4, 44], 4], [[10 * outcome.frame] * 3, [255, 0, 0]], atol=4)
    again = tiny_recognizer.parse_many("photos", KNOWLEDGE, "photos", every=7)
    assert [outcome.status for outcome in again if outcome.frame is not None] == ["current"] * 3


def test_a_phones_video_comes_out_upright(tmp_path):
    write_video(path := tmp_path / "clip.mp4", 3, "mp4v")
    stored, data = dict(frames(path, 3))[0], bytearray(path.read_bytes())
    # The track's matrix, in 16.16 fixed point: a quarter turn clockwise.
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(data)
    assert np.array_equal(dict(frames(path, 3))[0], np.rot90(stored, -1))


def test_bad_files_are_reported_and_the_rest_go_on(statuses):
    write_video("photos/cut.avi", 20)
    os.truncate("photos/cut.avi", Path("photos/cut.avi").stat().st_size // 2)
    Path("photos/text.mp4").write_text("not a video")
    # As an old camera's card may name it. OpenCV 4.10 opens no such name, and gets a message of its own.
    name = os.fsdecode(b"cut\xe9.avi") if cv2.__version__ >= "5" else "cut.avi"
    Path("photos/cut.avi").rename(f"photos/{name}")
    Path("photos/=1+1.jpg").touch()
    assert sorted(statuses(every=100)) == ["failed"] * 3 + ["parsed"] * 5
    rows = summary()[:3]
    assert [row["image"] for row in rows] == ["'=1+1.jpg", ascii(name)[1:-1], "text.mp4"]
    assert all(cause in row["error"] for row, cause in zip(rows, ["empty", "truncated", "not a video"], strict=True))


def test_the_summary_counts_and_puts_the_doubtful_first(tmp_path):
    vocabulary, mask = Vocabulary(Knowledge("car[wheel*, door]", "road")), Mask.of(rectangle((9, 9), 0, 0, 5, 5))

    def row(name, score, wheels_of_each_car):
        scene = scene_of(noise(9, 9))
        scene.add(mask, "road", "region", score)
        region = scene.add(mask, "car", "region", 0.9)
        for wheels in wheels_of_each_car:
            car = region.add(mask, "car", "instance", 0.9)
            car.add(mask, "door", "region", 0.9)
            for parent in [car.add(mask, "wheel", "region", 0.9)] * wheels if wheels else []:
                parent.add(mask, "wheel", "instance", 0.9)
        return Row(name, "ok", Findings.of(scene, vocabulary), "")

    write_summary(tmp_path / SUMMARY, [row("é", 0.8, [4]), row("b", 0.4, [2, 1]), row("c", 0.7, [0, 0, 2])], vocabulary)
    assert [list(row.values()) for row in summary(tmp_path)] == [
        ["c", "ok", "0.700", "2", "car/wheel x2", "3", "1", "2", "3", ""],
        ["b", "ok", "0.400", "0", "", "2", "1", "3", "2", ""],
        ["é", "ok", "0.800", "0", "", "1", "1", "4", "1", ""],
    ]
    assert list(summary(tmp_path)[0])[5:9] == ["count car", "count road", "count car/wheel", "count car/door"]


def test_the_manuals_examples(photos, tiny_recognizer, monkeypatch, capsys):
    monkeypatch.setattr(Recognizer, "load", lambda *_: tiny_recognizer)
    write_video("clip.avi", 12)
    Path("street.yaml").write_text("stuff: [road, sky]")
    for line in blocks("batch", "bash")[0].splitlines():
        assert run(shlex.split(line)[1:]) == 0
    assert [len(summary(folder)) for folder in ("results", "cars", "people")] == [4, 2, 2]
    exec(blocks("batch", "python")[0], {})
    assert capsys.readouterr().out.count(" current ") == 4


def test_actors_fit_the_cluster():
    assert _plan({"CPU": 16}, "auto", None, None) == (8, 2, 0)
    assert _plan({"CPU": 16, "GPU": 2}, "auto", None, None) == (2, 2, 1)
    assert _plan({"CPU": 2, "GPU": 1}, "cpu", None, 2) == (2, 1, 0)
    with pytest.raises(InputError, match="room for 2"):
        _plan({"CPU": 2}, "cpu", None, 3)
    with pytest.raises(DeviceError, match="no GPU"):
        _plan({"CPU": 2}, "cuda", None, None)


# Kills


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def long_job(tiny_bundle, tmp_path_factory):
    """Starts the command on 24 photographs, a video and a bad file. Also gives the files of an unbroken run."""
    folder = tmp_path_factory.mktemp("long-job")
    write_photos(folder / "photos", [f"{number % 3}/{number}.png" for number in range(24)])
    write_video(folder / "photos/clip.avi", 8)
    (folder / "photos/bad.jpg").write_text("not an image")

    @contextmanager
    def running(out, *options):
        command = [sys.executable, "-m", "virreq_sdk.cli", "parse", "photos", "--things", "car", "--stuff", "road"]
        command += ["--every", "2", "--bundle", tiny_bundle, "--device", "cpu", "--threads", "1", "--out", out]
        with (folder / f"{out}.lines").open("w") as lines, (folder / f"{out}.log").open("w") as log:
            process = psutil.Popen([*command, *options], cwd=folder, stdout=lines, stderr=log)
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()
            process.wait()

    with running("unbroken") as process:
        assert process.wait(PATIENCE) == 1
    assert len(files(folder / "unbroken")) == 2 * (24 + 4) + 1
    return folder, running, files(folder / "unbroken")


def trees_in(folder):
    return list(folder.rglob("*.json"))


@pytest.mark.parametrize("address", ["local", ""])
def test_a_new_cluster_is_kept_local_however_it_is_asked_for(address, tmp_path, monkeypatch):
    def connected(address):
        raise InputError(f"joining {address}")

    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(cluster, "_connected", connected)
    with pytest.raises(InputError, match="joining None"):
        next(cluster.run_on_ray(None, [], tmp_path, "cpu", 1, "fast", 1, None))


def test_a_killed_batch_resumes_to_the_same_files(long_job):
    folder, running, unbroken = long_job
    with running("killed") as process:
        wait_until(lambda: len(trees_in(folder / "killed")) >= 12 or process.poll() is not None)
        process.kill()
    done = {path: path.stat().st_mtime_ns for path in trees_in(folder / "killed")}
    assert 12 <= len(done) < 28
    done = {path: written for path, written in done.items() if path.with_suffix(".virreq.png").exists()}
    (folder / "killed/0/.3.png.json.0123456789ab.draft").write_text('{"format": "virr')  # as a kill in mid-write leaves
    with running("killed") as process:
        assert process.wait(PATIENCE) == 1
    assert files(folder / "killed") == unbroken
    assert done
    assert all(path.stat().st_mtime_ns == written for path, written in done.items())


def test_a_run_on_ray_that_loses_a_worker_gives_the_same_files(long_job):
    folder, running, unbroken = long_job

    def actors(process):
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                if "MapWorker" in "".join(child.cmdline()[:1]):
                    yield child

    with running("ray", "--ray", "--json", "--workers", "2") as process:
        wait_until(lambda: len(trees_in(folder / "ray")) >= 4 or process.poll() is not None)
        assert process.poll() is None, (folder / "ray.log").read_text()
        next(actors(process)).kill()
        assert len(trees_in(folder / "ray")) < 28
        assert process.wait(PATIENCE) == 1
    reported = [json.loads(line) for line in (folder / "ray.lines").read_text().splitlines()]
    assert len(reported) == len({line["files"]["tree"] for line in reported}) == 29
    assert files(folder / "ray") == unbroken
