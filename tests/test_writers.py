import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from pycocotools.coco import COCO

from tests.labelled import SIZE, STREET, box, by_name, outline, random_tree, save_photo, save_trees, stuff, thing, tree
from tests.shapes import bitmaps, disc
from virreq_sdk import InputError, Knowledge, rle
from virreq_sdk.cli import run
from virreq_sdk.formats import polygons, tree_file
from virreq_sdk.formats.annotations import settled_labels
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.writers import WRITERS, Choice, write_dataset
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Request

COCO_FILE = "annotations/instances_default.json"
STANDARD = {"id", "name", "file_name", "width", "height", "image_id", "category_id", "segmentation", "iscrowd"}


def filled(outlines, size):
    return rle.decode(polygons.run_lengths(outlines, size), size)


def awkward():
    """Overlapping parents, a part that spills out, a part without a parent, and a door that is no car's."""
    near = thing("car", box(4, 4, 16, 16), thing("wheel", box(6, 12, 10, 22)))
    far = thing("car", box(0, 0, 30, 16), thing("door", box(5, 5, 10, 10), stuff("handle", box(6, 6, 8, 7))))
    crowd = thing("person", box(34, 0, 44, 10), stuff("head", box(34, 0, 44, 3)), role="crowd")
    return tree(near, far, crowd, thing("door", box(20, 2, 26, 12)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    scenes = [*(random_tree(seed, exhaustive=seed % 2 == 0) for seed in range(14)), awkward(), tree()]
    return open_dataset(save_trees(tmp_path_factory.mktemp("trees"), scenes))


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def strip(data):
    for key in ("images", "categories", "annotations"):
        data[key] = [{field: value for field, value in entry.items() if field in STANDARD} for entry in data[key]]


@pytest.mark.parametrize("format", ["trees", "coco", "coco-polygons", "labelme"])
def test_a_round_trip_loses_no_pixel_and_no_parent(format, source, tmp_path):
    write_dataset(source, format, tmp_path)
    back = open_dataset(tmp_path)
    assert by_name(back) == by_name(source)
    assert by_name(back, settled_labels) == by_name(source, settled_labels)


@pytest.mark.parametrize("format", ["coco", "coco-polygons"])
def test_nor_does_it_without_the_custom_fields(format, source, tmp_path):
    write_dataset(source, format, tmp_path)
    edit(tmp_path / COCO_FILE, strip)
    assert by_name(open_dataset(tmp_path, knowledge=STREET)) == by_name(source)


def test_parent_ids_decide_when_the_order_is_lost(source, tmp_path):
    write_dataset(source, "coco", tmp_path)
    edit(tmp_path / COCO_FILE, lambda data: data["annotations"].reverse())
    assert by_name(open_dataset(tmp_path)) == by_name(source)


def test_plain_names_find_their_level_by_containment(tmp_path):
    door = thing("door", box(0, 0, 10, 10), stuff("window", box(1, 1, 9, 4)))
    car = thing("car", box(0, 0, 20, 10), door, stuff("window", box(12, 1, 18, 4)))
    expected = tree(car, thing("door", box(30, 0, 40, 20)), stuff("road", box(0, 24, 48, 32)))
    write_dataset(open_dataset(save_trees(tmp_path / "trees", [expected])), "coco", tmp_path / "coco")

    def rename(data):
        strip(data)
        data["annotations"].reverse()
        for category in data["categories"]:
            category["name"] = category["name"].split("/")[-1].title()

    edit(tmp_path / "coco" / COCO_FILE, rename)
    assert outline(open_dataset(tmp_path / "coco", knowledge=STREET)[0]) == outline(expected)


def test_masks_from_cvat_are_not_crowds(tmp_path):
    expected = tree(thing("car", box(0, 0, 8, 8)))
    write_dataset(open_dataset(save_trees(tmp_path / "trees", [expected])), "coco", tmp_path / "coco")
    as_cvat = {"iscrowd": 1, "attributes": {"occluded": False}}
    edit(tmp_path / "coco" / COCO_FILE, lambda data: data["annotations"][0].update(as_cvat))
    assert outline(open_dataset(tmp_path / "coco")[0]) == outline(expected)


@pytest.mark.parametrize("format", ["coco", "coco-polygons"])
@pytest.mark.parametrize("kind", [None, "region", "instance"])
@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.filterwarnings("ignore:__array__")
def test_pycocotools_finds_each_pixel_of_a_level_once(format, kind, level, source, tmp_path):
    write_dataset(source, format, tmp_path, Choice(level, kind), copy_images=False)
    file = COCO(tmp_path / COCO_FILE)
    for image, scene in zip(file.imgs.values(), source, strict=True):
        if image["file_name"] == "14.jpg":  # its cars overlap
            continue
        found, expected = {}, {}
        for entry in file.imgToAnns[image["id"]]:
            name, pixels = file.cats[entry["category_id"]]["name"], file.annToMask(entry)
            found[name] = found.get(name, 0) + pixels
            assert pixels.sum() == entry["area"]
        for node in scene.walk():
            if len(node.path) == level and (kind != "instance" or source.vocabulary.countable[node.path]):
                expected["/".join(node.path)] = expected.get("/".join(node.path), False) | node.mask
        np.testing.assert_equal(found, expected)


def test_the_rest_of_a_models_region_is_kept_unless_only_instances_are_wanted(tmp_path):
    scene = tree()
    region = scene.add(Mask.of(box(0, 0, 10, 10)), "car", "region", 0.5)
    region.add(Mask.of(box(0, 0, 10, 8)), "car", "instance", 0.75)
    region.requests.append(Request("instances", ("car",), exhaustive=True))
    dataset = open_dataset(save_trees(tmp_path / "trees", [scene]))
    assert write_dataset(dataset, "coco", tmp_path / "some", Choice(kind="instance")).masks == 1
    write_dataset(dataset, "coco", tmp_path / "all")
    back = open_dataset(tmp_path / "all")[0]
    assert outline(back) == outline(scene) and back.find("car")[0].score == 0.75


@pytest.mark.parametrize("format", ["coco-panoptic", "labels"])
@pytest.mark.parametrize("level", [1, 2, 3])
def test_maps_hold_one_level(format, level, source, tmp_path):
    def pixels(scene):
        kinds = ["region", "instance"] if format == "coco-panoptic" and level == 1 else ["region"]
        masks = {}
        for node in scene.walk():
            if len(node.path) == level and node.kind in kinds:
                masks.setdefault((node.path, node.kind, node.kind == "instance" and node.box), []).append(node.shape)
        return {key: Mask.union(group) for key, group in masks.items()}

    written = write_dataset(source, format, tmp_path, Choice(level))
    back = open_dataset(tmp_path, knowledge=STREET)
    found, expected = by_name(back, pixels), by_name(source, pixels)
    del found["14"], expected["14"]
    assert back.format == format and found == expected and any(expected.values())
    assert bool(written.losses) == (level == 1)


def test_label_images_keep_not_labelled_apart_from_not_there(source, tmp_path):
    write_dataset(source, "labels", tmp_path)
    assert by_name(open_dataset(tmp_path), settled_labels) == by_name(source, settled_labels)


def test_more_than_255_classes(tmp_path):
    many = Knowledge(stuff=[f"class {n}" for n in range(300)])
    scene = tree(stuff("class 254", box(0, 0, 4, 4)), stuff("class 299", box(4, 0, 8, 4)), knowledge=many)
    write_dataset(open_dataset(save_trees(tmp_path / "trees", [scene])), "labels", tmp_path / "labels")
    assert outline(open_dataset(tmp_path / "labels")[0]) == outline(scene)


def test_yolo_has_one_polygon_for_each_mask(tmp_path, capsys):
    pieces = (box(0, 0, 10, 10) & ~box(3, 3, 6, 6)) | box(20, 20, 24, 30)
    scene = tree(thing("door", pieces), thing("person", box(30, 0, 40, 9), role="crowd"))
    out = tmp_path / "yolo"
    assert run(["convert", str(save_trees(tmp_path / "trees", [scene])), "--to", "yolo", "--out", str(out)]) == 0
    printed = capsys.readouterr().out
    assert "cannot hold parents, crowds" in printed and "1 crowds" in printed
    ((number, *values),) = (line.split() for line in (out / "labels/0.txt").read_text().splitlines())
    assert yaml.safe_load((out / "data.yaml").read_text())["names"][int(number)] == "door"
    assert filled([np.array(values, float).reshape(-1, 2) * SIZE], SIZE) == Mask.of(pieces)
    assert (out / "images/0.jpg").read_bytes() == (tmp_path / "trees/0.jpg").read_bytes()


@given(bitmaps().filter(np.any))
def test_polygons_are_exact(pixels):
    mask, size = Mask.of(pixels), pixels.shape[::-1]
    outlines = polygons.trace(mask)
    assert filled(outlines, size) == mask and filled([polygons.join(outlines)], size) == mask


def test_simplified_polygons_are_short_and_close():
    mask = Mask.of(disc((100, 100), 50, 50, 40))
    (exact,), (simple,) = polygons.trace(mask), polygons.trace(mask, tolerance=1.5)
    assert len(simple) < len(exact) / 4 and filled([simple], (100, 100)).overlap(mask) > 0.96 * mask.area


@pytest.mark.parametrize("format", sorted(set(WRITERS) - {"yolo"}))
def test_namesakes_stay_apart(format, tmp_path):
    for width, name in enumerate(["a.jpg", "a.png", "sub/a.jpg"], 10):
        scene = tree(stuff("road", np.ones((8, width), bool)), size=(width, 8))
        save_photo(tmp_path / "trees" / name, (width, 8))
        scene.image_record = tree_file.ImageRecord(name=name.removeprefix("sub/"), width=width, height=8)
        scene.save(tmp_path / "trees" / f"{name}.json")
    write_dataset(open_dataset(tmp_path / "trees"), format, tmp_path / "out")
    assert sorted(scene.photo.box.width for scene in open_dataset(tmp_path / "out")) == [10, 11, 12]


def test_converted_trees_find_their_image(source, tmp_path):
    write_dataset(source, "coco", tmp_path / "coco")
    write_dataset(open_dataset(tmp_path / "coco"), "trees", tmp_path / "trees")
    assert tree_file.restore(tmp_path / "trees/3.json").photo


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    folder = save_trees(tmp_path / "trees", [random_tree(0), random_tree(1)])
    dataset = open_dataset(folder)
    for arguments, message in [
        (("coco", folder), "already exists"),
        (("voc", tmp_path / "out"), "one of"),
        (("coco", tmp_path / "out", Choice(level=9)), "no class of that level"),
        (("trees", tmp_path / "out", Choice(level=1)), "every level"),
    ]:
        with pytest.raises(InputError, match=message):
            write_dataset(dataset, *arguments)
    save_photo(folder / "1.jpg", (5, 5))
    with pytest.raises(InputError, match=r"1.jpg"):
        write_dataset(dataset, "coco", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]
