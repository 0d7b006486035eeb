"""Whole requests on the emulated GPU, and warming up."""

import importlib.util
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.bundles import load_untrained
from virreq_sdk import InputError, Knowledge, Recognizer
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.backends.engines import Engine
from virreq_sdk.demo import installed_photo
from virreq_sdk.images import Photo
from virreq_sdk.warmup import warmup

KNOWLEDGE = Knowledge(things="car[wheel*, door], person[head], dog", stuff="road, sky")
SIZE = 120, 90


@pytest.fixture(scope="module")
def frame():
    return Photo.open(installed_photo("astronaut.png")).resized(SIZE)


def requests(recognizer, frame):
    scene = recognizer.parse(frame, KNOWLEDGE, min_score=0, stride=32)
    scene.probe((60, 40), "car")
    return list(scene.walk())


def assert_alike(found, expected):
    assert {node.kind for node in expected} == {"scene", "region", "instance"}
    assert [node.path for node in found] == [node.path for node in expected]
    assert all((one.mask != other.mask).sum() <= 2 for one, other in zip(found, expected, strict=True))


def test_the_papers_networks_give_the_cpus_tree(tiny_bundle, gpu_device, driver, frame):
    recognizer = load_untrained(tiny_bundle, device=gpu_device)
    assert recognizer.device == f"{gpu_device}:0"
    assert_alike(requests(recognizer, frame), requests(Recognizer(CpuBackend(recognizer.bundle, 1, "fp16")), frame))
    assert driver.calls["suppress"] > 1 and driver.calls["find_winners"] > 1


def test_the_default_families_take_tensors_on_a_device(recognizer, provider, frame):
    def answers(some):
        scene = some.open(frame)
        scene.decompose(["person", "wall"])
        scene.probe((55, 50), "person")
        return list(scene.walk())

    on_device = Recognizer.load(recognizer.bundle.folder, "cuda")
    assert_alike(answers(on_device), answers(Recognizer(CpuBackend(recognizer.bundle, precision="fp16"))))


def test_a_click_leaves_the_features_on_the_device(tiny_bundle, provider, driver, frame):
    scene = load_untrained(tiny_bundle, device="cuda").open(frame)
    driver.calls.clear()
    assert scene.probe((60, 40), "car")
    assert driver.calls["downloaded bytes"] < 2000 + SIZE[0] * SIZE[1] // 8


def test_after_warmup_a_frame_builds_embeds_and_allocates_nothing(tiny_bundle, trt, driver, frame, monkeypatch):
    recognizer = load_untrained(tiny_bundle, device="tensorrt")
    warmup(recognizer, SIZE, KNOWLEDGE)
    driver.calls.clear()
    monkeypatch.setattr(Engine, "__init__", None)
    for family in (recognizer.type1, recognizer.type2):
        monkeypatch.setattr(family.texts, "_encode", None)
    for pixels in (frame, frame[::-1], 255 - frame):
        with recognizer.parse(pixels, KNOWLEDGE, min_score=0) as scene:
            scene.probe((10, 10), "dog")
    assert driver.calls["execute"] and driver.calls["draw_masks"]
    assert not {"mem_alloc", "pagelocked_empty", "Stream", "create_execution_context"} & set(driver.calls)


@pytest.mark.parametrize("size", [(1, 1), (3, 200)])
def test_warmup_takes_any_frame_and_stuff_alone(tiny_bundle, size):
    recognizer = load_untrained(tiny_bundle)
    warmup(recognizer, size, Knowledge(stuff="road"))
    assert {"segformer.image", "condinst.image"} <= recognizer.backend._graphs.keys()


@pytest.mark.parametrize("size", [(0, 5), (480, 640, 3), 512, (64.5, 64), "64"])
def test_warmup_refuses_what_is_no_size(tiny_recognizer, size):
    with pytest.raises(InputError, match=r"\(width, height\)"):
        warmup(tiny_recognizer, size, KNOWLEDGE)


@pytest.mark.filterwarnings("ignore:.*UNTRAINED")
def test_the_camera_example_parses_a_video(tiny_bundle, frame, tmp_path, monkeypatch, capsys):
    spec = importlib.util.spec_from_file_location("camera", Path(__file__).parents[2] / "examples" / "camera.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    video = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, SIZE)
    for shift in range(3):
        video.write(np.roll(frame, shift, axis=1))
    video.release()

    options = ["--bundle", str(tiny_bundle), "--device", "cpu", "--things", "car"]
    monkeypatch.setattr(sys, "argv", ["camera.py", str(tmp_path / "clip.avi"), *options])
    example.main()
    assert [line.split(",")[0] for line in capsys.readouterr().out.splitlines()] == ["frame 0", "frame 1", "frame 2"]
    monkeypatch.setattr(sys, "argv", ["camera.py", str(tmp_path / "none.avi"), *options])
    with pytest.raises(SystemExit, match="reads no frame"):
        example.main()
