"""Reading, editing, saving and drawing trees, with no model."""

import gc
import json
import os
import weakref
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from PIL import Image, ImageFont
from pycocotools import mask as coco

from tests.shapes import bitmaps, disc, noise, rectangle, scene_of, snapshot, with_one_change
from virreq_sdk import InputError, Scene, memory, rle
from virreq_sdk.drawing import tag
from virreq_sdk.formats import tree_file
from virreq_sdk.geometry import Box
from virreq_sdk.masks import Mask
from virreq_sdk.render import PALETTE, WARNING
from virreq_sdk.tree import MAX_DEPTH, Prompt, Request

SAMPLE = Path(__file__).with_name("samples") / "street.json"
SHAPE = (30, 50)
CARS = rectangle(SHAPE, 2, 5, 20, 25), rectangle(SHAPE, 25, 10, 45, 25)
WHEEL = disc(SHAPE, 8, 20, 3)
ROAD = rectangle(SHAPE, 0, 25, 50, 30)


def street(image=None):
    scene = scene_of(noise(50, 30) if image is None else image)
    scene.requests.append(Request("regions", ("car", "road", "café"), True, "0123456789abcdef"))
    cars = scene.add(Mask.of(CARS[0] | CARS[1]), "car", "region", 0.75)
    scene.add(Mask.of(ROAD), "road", "region", 0.5)
    first, second = (cars.add(Mask.of(car), "car", "instance", np.float32(0.875)) for car in CARS)
    second.origin, second.prompt = "user", Prompt(((30, 15),), ((1, 1),), Box(25, 10, 45, 25))
    first.attach(WHEEL, "wheel")
    scene.add(Mask.of(rectangle(SHAPE, 0, 0, 9, 2)), "café", "region", 0.25).remove()
    return scene


def test_printing_shows_the_tree():
    assert str(street()).splitlines() == [
        "scene (50x30)",
        "├─ car (region 1, 660 px, score 0.75)",
        "│  ├─ car (instance 3, 360 px, score 0.88)",
        "│  │  └─ wheel (region 5, 29 px)",
        "│  └─ car (instance 4, 300 px, score 0.88)",
        "└─ road (region 2, 250 px, score 0.50)",
    ]


def test_a_label_is_known_by_its_path():
    scene = street()
    scene.attach(CARS[1], "car", "instance").attach(CARS[1], "wheel")
    scene.attach(ROAD, "wheel")
    assert [node.id for node in scene.find("car")] == [3, 4, 7]
    assert [node.id for node in scene.find("car", kind="region")] == [1]
    assert [node.id for node in scene.find("car/wheel")] == [5, 8]
    assert [node.id for node in scene.children[0].find("wheel")] == [5]
    assert scene.find("bus") == []


def test_a_slash_in_a_label_is_text():
    scene = street()
    odd = scene.attach(ROAD, "car/wheel")
    assert scene.find(("car/wheel",)) == [odd]
    assert [node.label for node in scene.find(("car", "wheel"))] == ["wheel"]


def test_others_and_the_label_map():
    scene = street()
    assert np.array_equal(scene.others, ~(CARS[0] | CARS[1] | ROAD))
    assert np.array_equal(scene.label_map(), (CARS[0] | CARS[1]) + 2 * ROAD)
    assert np.array_equal(scene.find("car")[0].others, CARS[0] & ~WHEEL)


def test_a_crop_is_transparent_outside_the_mask():
    crop = np.asarray(street().find("car/wheel")[0].crop())
    assert np.array_equal(crop, (np.dstack([noise(50, 30), np.full(SHAPE, 255)]) * WHEEL[..., None])[17:24, 5:12])


@given(bitmaps().filter(np.any))
def test_polygons_keep_every_piece(pixels):
    polygons = Scene(pixels.shape[::-1]).attach(pixels, "x").polygons()
    count, pieces = cv2.connectedComponents(pixels.astype(np.uint8))
    assert sorted(pieces[y, x] for (x, y), *_ in polygons) == list(range(1, count))


def test_an_island_in_a_hole_has_its_polygon():
    target = disc(SHAPE, 20, 15, 12) & ~disc(SHAPE, 20, 15, 8) | disc(SHAPE, 20, 15, 3)
    assert sorted(np.ptp(polygon[:, 0]) for polygon in Scene((50, 30)).attach(target, "x").polygons()) == [6, 24]


def test_the_stored_sample_opens():
    assert snapshot(tree_file.load(SAMPLE)) == snapshot(street())
    assert not tree_file.changed_outside(SAMPLE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_saved_tree_keeps_everything_and_its_masks_are_coco(tmp_path):
    scene = street()
    scene.save(tmp_path / "new" / "tree.json")
    loaded = tree_file.load(tmp_path / "new" / "tree.json")
    assert snapshot(loaded) == snapshot(scene)
    assert loaded.attach(ROAD, "x").id == 7  # the removed node's id is not used again
    road = json.loads((tmp_path / "new" / "tree.json").read_text())["root"]["children"][1]
    assert np.array_equal(coco.decode(road["mask"]), ROAD)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tree_that_an_editor_saved_opens(tmp_path, encoding):
    text = json.dumps(json.loads(SAMPLE.read_text()), indent="\t", ensure_ascii=False, sort_keys=True)
    (tmp_path / "tree.json").write_text(text, encoding, newline="\r\n")
    assert snapshot(tree_file.load(tmp_path / "tree.json")) == snapshot(street())
    assert not tree_file.changed_outside(tmp_path / "tree.json")


def test_the_deepest_tree_opens_again(tmp_path):
    node = scene = Scene((50, 30))
    for _ in range(MAX_DEPTH):
        node = node.attach(ROAD, "part")
    with pytest.raises(InputError, match="64 nodes deep"):
        node.attach(ROAD, "part")
    scene.save(tmp_path / "deep.json")
    assert snapshot(tree_file.load(tmp_path / "deep.json")) == snapshot(scene)


@pytest.fixture
def saved(tmp_path):
    """A tree in a folder, with its image in a subfolder."""
    image = tmp_path / "trees" / "photos" / "street.png"
    image.parent.mkdir(parents=True)
    Image.fromarray(noise(50, 30)).save(image)
    street(image).save(tmp_path / "trees" / "street.json")
    return tmp_path / "trees" / "street.json", image


def test_the_image_is_found_in_the_folder_and_checked(saved):
    tree, image = saved
    assert np.array_equal(tree_file.restore(tree).photo.pixels, noise(50, 30))
    Image.fromarray(noise(50, 30, seed=1)).save(image)
    with pytest.raises(InputError, match="hash differs"):
        tree_file.restore(tree)
    assert tree_file.restore(tree, noise(50, 30)).photo


@pytest.mark.parametrize(
    "name", ["../street.png", "{outside}", "link.png", "loop.png", "x" * 5000, "a\0b"], ids=range(6)
)
def test_the_image_is_never_taken_from_outside_the_folder(saved, name):
    tree, image = saved
    outside = image.rename(tree.parent.parent / "street.png")
    (tree.parent / "link.png").symlink_to(outside)
    (tree.parent / "loop.png").symlink_to("loop.png")
    data = json.loads(tree.read_text())
    data["image"]["name"] = name.format(outside=outside)
    tree.write_text(json.dumps(data))
    assert tree_file.restore(tree).photo is None


def test_a_tree_is_not_saved_over_its_image(saved):
    tree, image = saved
    with pytest.raises(InputError, match="own image"):
        tree_file.restore(tree).save(image)
    assert np.array_equal(Image.open(image), noise(50, 30))


def test_a_file_name_that_is_not_unicode_does_not_spoil_the_tree(saved):
    tree, image = saved
    street(image.rename(image.with_name(os.fsdecode(b"caf\xe9.png")))).save(tree)
    assert snapshot(tree_file.load(tree)) == snapshot(street())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "newer than this virreq reads"),
        ('"virreq-tree"', '"coco"', "its format is 'coco'"),
        ('"root"', '"trunk"', "root: Field required"),
        ('"width": 50', '"width": 51', "50x30, but the image is 51x30"),
        ('"width": 50', '"width": 50000000', "250 megapixels"),
        ('"id": 2', '"id": 1', "same id"),
        ('"score": 0.5', '"score": 5', "score"),
        ('"label": "road"', '"label": " "', "label is empty"),
        ('"kind": "scene"', '"kind": "region"', "root is not a scene"),
        ("[[30, 15]]", "[[300, 15]]", "outside"),
        ("]}}", "", "Invalid JSON"),
    ],
)
def test_a_damaged_tree_is_refused(tmp_path, old, new, message):
    (tmp_path / "tree.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"tree\.json.*{message}"):
        tree_file.load(tmp_path / "tree.json")


def test_a_small_file_cannot_ask_for_gigabytes(tmp_path, monkeypatch):
    data = tree_file.to_dict(Scene((15_000, 15_000)))
    data["root"]["children"] = [{**data["root"], "id": id, "kind": "region"} for id in range(1, 200)]
    (tmp_path / "tree.json").write_text(json.dumps(data))
    monkeypatch.delattr(rle, "decode")  # the refusal comes first
    with pytest.raises(InputError, match="at most 8,000,000,000 pixels"):
        tree_file.load(tmp_path / "tree.json")


@given(with_one_change(json.loads(SAMPLE.read_text())))
def test_a_tree_with_any_value_changed_works_or_is_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "changed.json"
    path.write_text(json.dumps(data))
    try:
        scene = tree_file.restore(path)
    except InputError:
        return
    scene.save(path)
    assert snapshot(tree_file.load(path)) == snapshot(scene)


def test_abandoned_scenes_are_freed_without_waiting_for_the_collector(monkeypatch):
    monkeypatch.setattr(memory, "SLACK", 3_000_000)
    gc.collect()
    gc.disable()
    try:
        scenes = [weakref.ref(scene_of(np.zeros((1000, 500, 3), np.uint8))) for _ in range(30)]
        assert sum(scene() is not None for scene in scenes) <= 4
    finally:
        gc.enable()


def panels_with(picture, colour):
    """The boxes of the large outlines of one colour."""
    _, _, boxes, _ = cv2.connectedComponentsWithStats((np.asarray(picture) == colour).all(axis=2).astype(np.uint8))
    return [box[:4] for box in boxes[1:] if box[3] > 40]


def test_a_mask_is_drawn_where_it_lies():
    scene = scene_of(np.full((300, 400, 3), 200, np.uint8))  # a panel is twice this size
    scene.attach(rectangle((300, 400), 100, 50, 300, 120), "x")
    picture = scene.render()
    [(left, top, _, _)] = panels_with(picture, (160, 160, 160))
    [(x, y, width, height)] = panels_with(picture, PALETTE[0])
    assert (x - left, y - top, width, height) == (200, 100, 400, 140)


def test_each_level_has_a_panel_and_needs_no_photograph():
    assert len(panels_with(tree_file.load(SAMPLE).render(), PALETTE[0])) == 3 + 1  # the car region has two pieces


@pytest.mark.parametrize("size", [(1, 1), (40_000, 3), (2, 5000), (6000, 4000)], ids=str)
def test_any_scene_gives_a_picture_of_bounded_size(size):
    scene = scene_of(np.zeros((size[1], size[0], 3), np.uint8))
    empty = scene.render()
    region = scene.attach(Mask.full(scene.box), "a very long label " * 10)
    for index in range(200 if size[0] > 1 else 2):
        x, y = size[0] * (index % 20) // 20, size[1] * (index // 20) // 10
        box = Box(x, y, x + size[0] // 25 + 1, y + size[1] // 25 + 1)
        region.attach(Mask.full(box), region.label, "instance").attach(Mask.full(box), f"часть {index}")
    for picture in (empty, scene.render()):
        assert picture.mode == "RGB"
        assert picture.width >= 280
        assert picture.width * picture.height < 3_000_000


def test_an_untrained_scene_says_so(tmp_path):
    scene = street(np.zeros((30, 50, 3), np.uint8))
    assert not (np.asarray(scene.render()) == WARNING).all(axis=2).any()
    scene.untrained = True
    scene.save(tmp_path / "tree.json")
    scene = tree_file.load(tmp_path / "tree.json")
    assert (np.asarray(scene.render()) == WARNING).all(axis=2).sum() > 1000
    assert "UNTRAINED" in str(scene)


@pytest.mark.skipif(cv2.__version__ < "5", reason="OpenCV 4 draws only ASCII")
@pytest.mark.parametrize("letters", ["éè", "жщ", "ßł"])
def test_letters_beyond_ascii_have_their_own_glyphs(letters):
    assert len({tag(letter, (0, 0, 0)).tobytes() for letter in letters + "?"}) == 3


def test_a_font_can_be_chosen(monkeypatch, tmp_path):
    own = tag("car", (0, 0, 0))
    monkeypatch.setenv("VIRREQ_FONT", str(tmp_path / "chosen.ttf"))
    with pytest.raises(InputError, match="VIRREQ_FONT"):
        tag("car", (0, 0, 0))
    (tmp_path / "chosen.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    chosen = tag("car", (0, 0, 0))
    assert chosen.any()
    assert not np.array_equal(chosen, own)
