"""Faults that recur when segmentation models are deployed, tried on the default bundle.

test_images.py holds each mode, depth and orientation to the exact pixels, and test_masks.py the run lengths.
"""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.shapes import disc, encoded, iou, rectangle, snapshot
from virreq_sdk import Knowledge, memory
from virreq_sdk.demo import installed_photo

RED, BLUE, PAPER = (220, 30, 30), (30, 60, 220), (235, 235, 230)
ABSENT = ["giraffe", "bus", "pizza"]


def drawing(*shapes):
    pixels = np.full((*shapes[0][0].shape, 3), PAPER, np.uint8)
    for mask, colour in shapes:
        pixels[mask] = colour
    return pixels


def photograph(name, size):
    return Image.open(installed_photo(name)).resize(size)


@pytest.fixture(scope="module")
def astronaut(recognizer):
    return recognizer.open(installed_photo("astronaut.png"))


def test_a_click_is_x_then_y(recognizer):
    ball, block = disc((300, 420), 230, 60, 40), rectangle((300, 420), 25, 195, 95, 265)
    scene = recognizer.open(drawing((ball, RED), (block, BLUE)))
    assert iou(scene.probe((230, 60)).mask, ball) > 0.9
    assert iou(scene.probe((60, 230)).mask, block) > 0.9


@pytest.mark.parametrize("shape", [(241, 903), (903, 241)], ids=["wide", "tall"])
def test_clicks_near_the_corners_hit_their_objects(recognizer, shape):
    balls = {(x, y): disc(shape, x, y, 30) for x in (40, shape[1] - 40) for y in (40, shape[0] - 40)}
    scene = recognizer.open(drawing(*((ball, RED) for ball in balls.values())))
    assert min(iou(scene.probe(point).mask, ball) for point, ball in balls.items()) > 0.85


def test_red_and_blue_are_named_from_a_file_and_from_a_bgr_array(recognizer):
    red, blue = disc((240, 480), 120, 120, 90), disc((240, 480), 360, 120, 90)
    pixels = drawing((red, RED), (blue, BLUE))
    for scene in (recognizer.open(encoded(Image.fromarray(pixels), "PNG")), recognizer.open(pixels[..., ::-1], "bgr")):
        regions = scene.decompose(["blue circle", "red circle"], others=False)
        assert regions["red circle"].mask[red].mean() > 0.8
        assert regions["blue circle"].mask[blue].mean() > 0.8


def test_a_turned_jpeg_gives_the_upright_masks(recognizer):
    upright, exif = photograph("coffee.png", (360, 240)), Image.Exif()
    exif[274] = 6
    turned = encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=98)
    first, second = (recognizer.open(image).decompose(["cup", "table"], False)["cup"] for image in (upright, turned))
    assert second.mask.shape == (240, 360)
    assert iou(first.mask, second.mask) > 0.85


@pytest.mark.parametrize("size", [(1, 1), (3000, 7), (5, 900)], ids=str)
def test_tiny_and_narrow_images_are_answered(recognizer, size):
    scene = recognizer.open(photograph("coffee.png", size))
    assert sum(region.area for region in scene.decompose(["cup", "table"], others=False).values()) == scene.area
    instance = scene.probe((size[0] - 1, size[1] - 1), "table")
    assert instance is None or instance.mask.shape == size[::-1]


def test_scenes_and_threads_do_not_mix_their_features(recognizer):
    def answers(scene):
        regions = scene.decompose(["cat", "cup", "table"], others=False)
        return {label: region.shape for label, region in regions.items()}, scene.probe((130, 60), "cup").shape

    images = [photograph(name, (270, 180)) for name in ("coffee.png", "chelsea.png")]
    scenes = [recognizer.open(image) for image in images]
    first = answers(scenes[0])
    before = snapshot(scenes[0])
    second = answers(scenes[1])
    assert first != second
    assert snapshot(scenes[0]) == before

    # Two scenes load afresh, while the first is clicked from two more threads.
    jobs = [recognizer.open(images[1]), recognizer.open(images[0]), *[scenes[0]] * 20]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answers, jobs)) == [second, *[first] * 21]
    ids = [node.id for node in scenes[0].walk()]
    assert len(set(ids)) == len(ids) == len(before) + 20


def test_the_features_of_an_abandoned_scene_are_freed(recognizer, monkeypatch):
    monkeypatch.setattr(memory, "SLACK", 1 << 20)
    gc.collect()
    gc.disable()
    try:
        scene = recognizer.open(np.zeros((9, 9, 3), np.uint8))
        scene.decompose(["cat"])
        features = weakref.ref(scene.responder)
        del scene
        recognizer.open(np.zeros((9, 9, 3), np.uint8))
        assert features() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shade", [0, 255], ids=["black", "white"])
def test_a_blank_image_gives_an_empty_result_that_works(recognizer, tmp_path, shade):
    blank = np.full((120, 160, 3), shade, np.uint8)
    scene = recognizer.parse(blank, Knowledge("person[head], car, dog"))
    assert (scene.children, scene.find("car"), scene.label_map().any(), scene.others.all()) == ([], [], False, True)
    assert scene.render().width > 0
    scene.save(tmp_path / "blank.json")
    restored = recognizer.restore(tmp_path / "blank.json", blank)
    assert snapshot(restored) == snapshot(scene)
    assert restored.attach(disc((120, 160), 80, 60, 30), "car").decompose(["door"], others=False)["door"].area


@pytest.mark.parametrize("present", [[], ["person", "flag"]], ids=["alone", "among present ones"])
@pytest.mark.parametrize("label", ABSENT)
def test_an_absent_label_claims_next_to_nothing(astronaut, label, present):
    regions = astronaut.decompose([label, *present])
    assert label not in regions or regions[label].area < 0.01 * astronaut.area
    assert set(present) <= set(regions)


def test_an_absent_part_claims_next_to_nothing(astronaut):
    person = astronaut.decompose(["person"])["person"]
    assert 0.1 < person.area / astronaut.area < 0.8
    for present in ([], ["head", "torso"]):
        parts = person.decompose(["wheel", *present])
        assert "wheel" not in parts or parts["wheel"].area < 0.05 * person.area
        assert set(present) <= set(parts)
