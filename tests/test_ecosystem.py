"""supervision's Detections, and bundles from a stand-in for the Hugging Face Hub."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
from huggingface_hub import constants
from PIL import Image

from tests.bundles import load_untrained
from tests.pages import blocks
from tests.shapes import disc, iou, noise, scene_of
from virreq_sdk import BundleError, InputError, Recognizer
from virreq_sdk.detections import attach_detections, to_detections
from virreq_sdk.files import sha256

SHAPE = 120, 200


def frame(shift=0):
    scene = scene_of(noise(200, 120))
    car = scene.attach(disc(SHAPE, 50 + shift, 60, 30), "car", "instance")
    car.attach(disc(SHAPE, 50 + shift, 75, 10), "wheel", "instance")
    scene.attach(disc(SHAPE, 160, 30 + shift, 20), "dog", "instance")
    scene.attach(disc(SHAPE, 160, 110, 9), "grass")
    return scene


def test_detections_hold_the_instances_and_come_back():
    scene, other = frame(), scene_of(noise(200, 120))
    detections = to_detections(scene)
    assert list(detections["class_name"]) == ["car", "car/wheel", "dog"]
    assert list(detections.area) == [node.area for node in scene.walk() if node.kind == "instance"]
    assert np.abs(detections.xyxy - sv.mask_to_xyxy(detections.mask)).max() <= 1
    attached = attach_detections(other, detections)
    assert [(n.label, n.shape) for n in attached] == [(p, scene.find(p)[0].shape) for p in detections["class_name"]]
    assert list(to_detections(scene, ["cat", "dog"]).class_id) == [1]
    assert list(to_detections(scene.find("grass"), masks=False)["class_name"]) == ["grass"]


@pytest.mark.parametrize("scene", [frame(), scene_of(noise(200, 120))], ids=["three", "none"])
def test_annotators_draw_on_exactly_the_instances(scene):
    detections, black = to_detections(scene), np.zeros((*SHAPE, 3), np.uint8)
    painted = sv.MaskAnnotator().annotate(black.copy(), detections).any(axis=2)
    covered = np.any([black[..., 0], *(node.mask for node in scene.walk() if node.kind == "instance")], axis=0)
    assert np.array_equal(painted, covered)
    assert sv.LabelAnnotator().annotate(black.copy(), detections).any() == bool(scene.children)


def test_a_tracker_follows_moving_instances():
    # It would bring a second OpenCV wheel, so the dev extra leaves it out.
    trackers = pytest.importorskip("trackers", reason="pip install --no-deps trackers")
    tracker, tracks = trackers.ByteTrackTracker(), set()
    for shift in range(0, 15, 3):
        tracked = tracker.update(to_detections(frame(shift), ["car", "dog"]))
        tracks |= {pair for pair in zip(tracked["class_name"], tracked.tracker_id, strict=True) if pair[1] >= 0}
    assert sorted(name for name, _ in tracks) == ["car", "dog"]


def test_bad_detections_attach_nothing():
    scene, detections = scene_of(noise(200, 120)), to_detections(frame())
    detections.mask[2] = False
    for classes, cause in [(None, "empty"), (["car"], "class_id")]:
        with pytest.raises(InputError, match=cause):
            attach_detections(scene, detections, classes)
    assert scene.children == []


def test_a_detectors_box_gets_the_mask_of_what_is_in_it(recognizer):
    ball = disc(SHAPE, 130, 50, 30)
    scene = recognizer.open(np.where(ball[..., None], (220, 30, 30), (240, 240, 240)).astype(np.uint8))
    boxes = sv.Detections(xyxy=np.array([[97.5, 18, 163, 83.2]]), class_id=np.array([1]))
    [found] = attach_detections(scene, boxes, ["cat", "ball"])
    assert (found.label, found.kind) == ("ball", "instance")
    assert iou(found.mask, ball) > 0.9


def test_the_manuals_example(tiny_recognizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Recognizer, "load", lambda: tiny_recognizer)
    Image.fromarray(noise(90, 60)).save("photo.jpg")
    exec(blocks("ecosystem", "python")[0], {})
    assert not np.array_equal(Image.open("annotated.png"), Image.open("photo.jpg"))


@pytest.fixture
def hub(tiny_bundle, tmp_path, monkeypatch):
    """Serves the tiny bundle as the repository acme/tiny, and lists the files that were downloaded."""
    downloads, repository = [], tmp_path / "hub/acme/tiny/resolve/main"
    shutil.copytree(tiny_bundle, repository, copy_function=lambda source, copy: Path(copy).symlink_to(source))
    (repository / "train.py").write_text("not part of the bundle")

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            if (path := Path(self.translate_path(self.path))).is_file():
                self.send_header("X-Repo-Commit", "0" * 40)
                self.send_header("ETag", sha256(path))
                downloads.extend([path.name] * (self.command == "GET"))
            super().end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "hub")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("VIRREQ_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        yield repository, downloads
        server.shutdown()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def test_a_repository_is_downloaded_once_and_then_works_offline(hub, tiny_recognizer, monkeypatch):
    _, downloads = hub
    loaded = load_untrained("acme/tiny")
    assert loaded.bundle.identity == tiny_recognizer.bundle.identity
    assert list(loaded.open(noise(60, 40)).decompose(["road"], others=False)) == ["road"]
    assert load_untrained("hf://acme/tiny@main").bundle.folder == loaded.bundle.folder
    assert sorted(downloads) == sorted(["manifest.json", *loaded.bundle.manifest.files])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_untrained("acme/tiny").bundle.folder == loaded.bundle.folder


def test_wrong_names_and_hostile_manifests_are_refused(hub):
    repository, downloads = hub
    for name, cause in [("acme/absent", "could not be fetched"), ("hub/mistyped", "not a bundle")]:
        with pytest.raises(BundleError, match=cause):
            load_untrained(name)
    manifest = json.loads((repository / "manifest.json").read_text())
    (repository / "manifest.json").unlink()
    (repository / "manifest.json").write_text(json.dumps(manifest | {"files": {"../train.py": ""}}))
    with pytest.raises(BundleError, match="outside its folder"):
        load_untrained("acme/tiny")
    assert downloads == ["manifest.json"]
