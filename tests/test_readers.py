import base64
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy.io import savemat

from tests.labelled import SHAPE, SIZE, box, outline, random_tree, save_ids, save_photo, save_trees, stuff, thing, tree
from tests.shapes import encoded, noise
from virreq_sdk import InputError, Knowledge
from virreq_sdk.cli import run
from virreq_sdk.formats.annotations import fully_split, settled_labels
from virreq_sdk.formats.id_maps import masks_of
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.masks import Mask


def painted(base, dtype, *boxes):
    ids = np.full(SHAPE, base, dtype)
    for value, corners in boxes:
        ids[box(*corners)] = value
    return ids


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return path


# Each function writes a dataset of one image, and returns the tree that it stands for.


def cityscapes(folder, split="val", odd=2400005):
    ids = painted(7, np.int32, (2400002, (0, 0, 4, 4)), (24000, (0, 4, 4, 6)), (odd, (0, 6, 4, 8)))
    ids[box(10, 0, 14, 4)], ids[box(14, 0, 18, 4)], ids[box(20, 0, 24, 4)], ids[box(30, 0, 34, 4)] = (
        2600202,
        26,
        29001,
        0,
    )
    save_ids(folder / f"gtFinePanopticParts/{split}/ulm/ulm_0_19_gtFinePanopticParts.tif", ids)
    save_photo(folder / f"leftImg8bit/{split}/ulm/ulm_0_19_leftImg8bit.png")
    return tree(
        stuff("road", ids == 7),
        thing("person", box(0, 0, 4, 8), stuff("head", box(0, 0, 4, 4))),
        thing("car", box(10, 0, 14, 4), stuff("wheel", box(10, 0, 14, 4))),
        thing("car", box(14, 0, 18, 4), role="crowd"),
    )


def ade20k(folder):
    objects = [  # a part before its parent, a parent with id 0, a gap in the ids
        (7, "wheel", 3035, 1, 0, (2, 8, 8, 14)),
        (0, "car, auto, automobile", 401, 0, [], (0, 0, 20, 12)),
        (3, "rim", 2122, 2, 7, (4, 9, 6, 11)),
        (4, "building, edifice", 312, 0, [], (24, 0, 40, 12)),
        (5, "window", 3050, 1, 4, (26, 2, 30, 6)),
        (6, "umbrella", 2901, 0, [], (0, 20, 8, 28)),
        (8, "antenna", 30, 1, 0, (10, 0, 12, 2)),
        (9, "wheel", 3035, 1, 0, (12, 8, 16, 12)),
    ]
    place, entries = folder / "images/ADE/validation/urban/street", []
    for id, name, index, level, parent, corners in objects:
        save_ids(place / f"ADE_val_1/instance_{id}.png", painted(0, np.uint8, (128, (0, 0, 48, 16)), (255, corners)))
        entry = {"id": id, "name": name, "name_ndx": index, "instance_mask": f"ADE_val_1/instance_{id}.png"}
        entries.append(entry | {"raw_name": "café", "parts": {"part_level": level, "ispartof": parent}})
    data = {"annotation": {"imsize": [*SHAPE, 3], "object": entries}}
    (place / "ADE_val_1.json").write_bytes(json.dumps(data, ensure_ascii=False).encode("latin-1"))
    save_photo(place / "ADE_val_1.jpg")
    wheels = thing("wheel", box(2, 8, 8, 12), stuff("rim", box(4, 9, 6, 11))), thing("wheel", box(12, 8, 16, 12))
    return tree(thing("car", box(0, 0, 20, 12), *wheels), stuff("building", box(24, 0, 40, 12)))


def pascal_part(folder, extra="llarm"):
    def records(fields, rows):
        return np.array([rows], [(field, object) for field in fields]) if rows else np.zeros((0, 0))

    named = {"head": (2, 2, 8, 8), "hair": (2, 0, 8, 3), "leye": (3, 4, 4, 5), "reye": (6, 4, 7, 5)}
    named |= {"torso": (0, 8, 10, 20), extra: (0, 10, 2, 14), "ruarm": (8, 8, 10, 12)}
    parts = records(["part_name", "mask"], [(name, box(*at).astype(np.uint8)) for name, at in named.items()])
    rows = [("person", box(0, 0, 10, 20), parts), ("table", box(20, 0, 30, 9), records([], []))]
    objects = records(["class", "mask", "parts"], [(name, mask.astype(np.uint8), parts) for name, mask, parts in rows])
    save_photo(folder / "JPEGImages/a.jpg")
    (folder / "Annotations_Part").mkdir()
    savemat(folder / "Annotations_Part/a.mat", {"anno": {"imname": "a", "objects": objects}})
    arms = box(0, 10, 2, 14) | box(8, 8, 10, 12)
    face = stuff("hair", box(2, 0, 8, 3)), stuff("eye", box(3, 4, 4, 5) | box(6, 4, 7, 5))
    body = thing("head", box(2, 0, 8, 8), *face), stuff("arm", arms), stuff("torso", box(0, 8, 10, 20) & ~arms)
    return tree(thing("person", box(0, 0, 10, 20), *body), thing("dining table", box(20, 0, 30, 9)))


def coco(folder, image=(), **changes):
    save_photo(folder / "val2017/a.jpg")
    save_photo(folder / "train2017/a.jpg", (8, 8))
    annotations = [
        {"category_id": 3, "segmentation": [[1, 1, 4, 1, 4, 3, 1, 3], [8, 8, 9, 8, 9, 9, 8, 9]], **changes},
        {"category_id": 3, "iscrowd": 1, "segmentation": {"size": SHAPE, "counts": [320, 64, 1152]}},
        {"category_id": 90, "segmentation": [[20, 0, 24, 0, 24, 4, 20, 4]]},
    ]
    data = {
        "images": [{"id": 5, "file_name": "a.jpg", "width": 48, "height": 32, **dict(image)}],
        "categories": [{"id": 3, "name": "car"}, {"id": 90, "name": "Monitor/TV"}],
        "annotations": [{"id": n, "image_id": 5, **entry} for n, entry in enumerate(annotations)],
    }
    write_json(folder / "annotations/instances_val2017.json", data)
    cars = thing("car", box(1, 1, 4, 3) | box(8, 8, 9, 9)), thing("car", box(10, 0, 12, 32), role="crowd")
    return tree(*cars, thing("Monitor/TV", box(20, 0, 24, 4)))


def coco_panoptic(folder, listed=65537):
    ids = np.zeros((*SHAPE, 3), np.uint8)
    ids[box(0, 0, 8, 8)], ids[box(0, 8, 48, 16)] = (1, 0, 1), (0, 2, 0)
    save_ids(folder / "panoptic/a.png", ids)
    save_photo(folder / "photos/a.jpg")
    infos = [{"id": listed, "category_id": 1, "iscrowd": 0}, {"id": 512, "category_id": 2, "iscrowd": 0}]
    data = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 48, "height": 32}],
        "categories": [{"id": 1, "name": "car", "isthing": 1}, {"id": 2, "name": "road", "isthing": 0}],
        "annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": infos}],
    }
    write_json(folder / "panoptic.json", data)
    return tree(thing("car", box(0, 0, 8, 8)), stuff("road", box(0, 8, 48, 16)))


def label_images(folder, ids, name="a.png"):
    save_ids(folder / "annotations" / name, ids)
    save_photo((folder / "images" / name).with_suffix(".jpg"))


def labels(folder, other=846):
    label_images(folder, painted(65535, np.uint16, (0, (0, 0, 8, 8)), (other, (8, 0, 16, 8))), "a.tif")
    (folder / "classes.txt").write_text("".join(f"class {n}\r\n" for n in range(847)), "utf-8-sig")
    return tree(stuff("class 0", box(0, 0, 8, 8)), stuff("class 846", box(8, 0, 16, 8)))


def coco_stuff(folder):
    label_images(folder, painted(255, np.uint8, (0, (0, 0, 8, 8)), (181, (8, 0, 16, 8))))
    names = ["unlabeled", "person", *(f"class {n}" for n in range(2, 182)), "wood"]
    (folder / "labels.txt").write_text("".join(f"{n}: {name}\n" for n, name in enumerate(names)))
    return tree(stuff("person", box(0, 0, 8, 8)), stuff("wood", box(8, 0, 16, 8)))


def sceneparse150(folder, other=150):
    label_images(folder, painted(0, np.uint8, (1, (0, 0, 8, 8)), (other, (8, 0, 16, 8))), "ADE_val_1.png")
    return tree(stuff("wall", box(0, 0, 8, 8)), stuff("flag", box(8, 0, 16, 8)))


def pairs(folder, other=1):
    write_json(folder / "task.json", {"parent": "car", "labels": ["door", "wheel"]})
    save_ids(folder / "teach/a.png", painted(255, np.uint8, (254, (0, 0, 16, 8)), (other, (0, 4, 4, 8))))
    save_photo(folder / "teach/a.jpg")
    return tree(stuff("car", box(0, 0, 16, 8), stuff("wheel", box(0, 4, 4, 8))))


def labelme(folder, *more):
    patch = base64.b64encode(encoded(Image.fromarray(np.eye(3, dtype=np.uint8)), "PNG")).decode()
    shapes = [
        {"label": "car", "points": [[8, 6], [0, 0]], "shape_type": "rectangle", "group_id": 1},
        {"label": "car", "points": [[10, 0], [12, 0], [12, 6], [10, 6]], "group_id": 1},
        {"label": "car", "points": [[20, 10], [22, 12]], "shape_type": "mask", "mask": patch},
        {"label": "car/wheel", "points": [[0, 4], [2, 6]], "shape_type": "rectangle"},
    ]
    data = {"shapes": [*shapes, *more], "imagePath": "..\\photos\\a.jpg", "imageWidth": 48, "imageHeight": 32}
    write_json(folder / "json/a.json", data)
    save_photo(folder / "photos/a.jpg")
    diagonal = np.pad(np.eye(3, dtype=bool), ((10, 19), (20, 25)))
    split = thing("car", box(0, 0, 8, 6) | box(10, 0, 12, 6), thing("wheel", box(0, 4, 2, 6)))
    return tree(split, thing("car", diagonal))


def trees(folder):
    save_trees(folder, [random_tree(3)])
    return random_tree(3)


FORMATS = {
    "cityscapes-parts": cityscapes, "ade20k": ade20k, "pascal-part": pascal_part, "coco": coco,
    "coco-panoptic": coco_panoptic, "labels": labels, "coco-stuff": coco_stuff, "sceneparse150": sceneparse150,
    "pairs": pairs, "labelme": labelme, "trees": trees,
}  # fmt: skip


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_recognised_and_read(format, tmp_path):
    expected = FORMATS[format](tmp_path)
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    (scene,) = dataset
    assert dataset.format == format and len(open_dataset(tmp_path, format=format)) == 1
    assert outline(scene) == outline(expected) and scene.photo.box.size == SIZE
    assert {node.path for node in scene.walk()} - {()} <= set(dataset.vocabulary.countable)
    # Only these say that what has no mask is not there.
    assert bool(settled_labels(scene)) == (format in ("pascal-part", "coco", "labelme"))
    assert dataset.tree(0).photo is None and all(node.origin == "user" for node in list(scene.walk())[1:])


@pytest.mark.parametrize("format", FORMATS)
def test_a_missing_or_resized_image_and_a_damaged_annotation_are_named(format, tmp_path):
    FORMATS[format](tmp_path)
    (sample,) = open_dataset(tmp_path).samples
    save_photo(sample.image, (24, 16))
    with pytest.raises(InputError, match=r"48x32.*24x16") as error:
        open_dataset(tmp_path).tree(0)
    assert str(sample.annotation) in str(error.value) and str(sample.image) in str(error.value)

    for path in tmp_path.rglob(sample.image.name):
        path.unlink()
    with pytest.raises(InputError, match=f"{sample.image.stem}.*is missing"):
        open_dataset(tmp_path)[0]

    data = sample.annotation.read_bytes()
    sample.annotation.write_bytes(data[: -20 if sample.annotation.suffix == ".json" else len(data) // 2])
    with pytest.raises(InputError, match=sample.annotation.name):
        open_dataset(tmp_path).tree(0)


@pytest.mark.parametrize(
    ("write", "change", "message"),
    [
        (cityscapes, {"odd": 2400007}, "Parts.tif: the uid 2400007"),
        (cityscapes, {"odd": 255}, "Parts.tif: the uid 255"),
        (labels, {"other": 847}, "a.tif: the label id 847"),
        (sceneparse150, {"other": 255}, "ADE_val_1.png: the label id 255"),
        (pairs, {"other": 2}, "a.png: the label id 2"),
        (pascal_part, {"extra": "fin"}, "a.mat: the part 'fin'"),
        (coco_panoptic, {"listed": 9}, "only one of .*a.png"),
        (coco, {"category_id": 4}, "val2017.json: annotation 0 of a.jpg: the category id 4"),
        (coco, {"image_id": 4}, "val2017.json: .* image 4"),
        (coco, {"segmentation": []}, "val2017.json: .* no segmentation"),
        (coco, {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "val2017.json: .* far outside"),
        (coco, {"segmentation": {"size": [2, 2], "counts": [4]}}, "val2017.json: .* mask is 2x2"),
    ],
)
def test_bad_annotations_name_their_file(write, change, message, tmp_path):
    write(tmp_path, **change)
    with pytest.raises(InputError, match=message):
        list(open_dataset(tmp_path))


def test_a_crowd_leaves_its_region_not_fully_split(tmp_path):
    cityscapes(tmp_path)
    regions = {region.label: fully_split(region) for region in open_dataset(tmp_path).tree(0).children}
    assert regions == {"road": False, "person": True, "car": False}


def test_splits_are_never_mixed_unasked(tmp_path):
    for split in ("train", "val"):
        cityscapes(tmp_path, split)
    with pytest.raises(InputError, match=r"--split .train, val or all"):
        open_dataset(tmp_path)
    with pytest.raises(InputError, match="no split 'test'"):
        open_dataset(tmp_path, split="test")
    assert [s.image.parts[-3] for s in open_dataset(tmp_path, split="validation").samples] == ["val"]
    assert [s.image.parts[-3] for s in open_dataset(tmp_path, split="all").samples] == ["train", "val"]


@pytest.mark.parametrize(("format", "split"), [("ade20k", "val"), ("coco", "val2017"), ("pairs", "teach")])
def test_a_split_is_chosen_in_any_format(format, split, tmp_path):
    FORMATS[format](tmp_path)
    assert open_dataset(tmp_path, split=split).format == format


def test_a_split_or_one_file_can_be_the_source(tmp_path):
    expected = pairs(tmp_path / "pairs"), coco(tmp_path / "coco")
    sources = tmp_path / "pairs/teach", tmp_path / "coco/annotations/instances_val2017.json"
    assert [outline(open_dataset(source)[0]) for source in sources] == list(map(outline, expected))


def test_an_image_without_an_annotation_is_reported(tmp_path):
    pairs(tmp_path)
    save_photo(tmp_path / "teach/b.jpg")
    with pytest.warns(UserWarning, match=r"1 image.*b.jpg"):
        assert len(open_dataset(tmp_path)) == 1


def test_a_stored_name_does_not_lead_out_of_the_dataset(tmp_path):
    save_photo(tmp_path / "private.jpg")
    coco(tmp_path / "set", image={"file_name": "../private.jpg"})
    with pytest.raises(InputError, match="missing"):
        open_dataset(tmp_path / "set")[0]
    assert open_dataset(tmp_path / "set", images=tmp_path)[0].photo


@pytest.mark.parametrize(("orientation", "stored", "turns"), [(3, SIZE, 0), (6, SIZE, 0), (6, SIZE[::-1], -1)])
def test_coco_masks_lie_on_the_stored_pixels_unless_only_the_turned_image_fits(orientation, stored, turns, tmp_path):
    coco(tmp_path / "set", image={"file_name": "b.png"})
    exif = Image.Exif()
    exif[274] = orientation
    save_photo(tmp_path / "set/b.png", stored, exif=exif)
    assert run(["convert", str(tmp_path / "set"), "--to", "trees", "--out", str(tmp_path / "out")]) == 0
    for folder in ("set", "out"):
        assert np.array_equal(open_dataset(tmp_path / folder)[0].photo.pixels, np.rot90(noise(*stored), turns))


def test_background_is_not_there_and_void_is_not_labelled(tmp_path):
    (tmp_path / "classes.txt").write_text("_background_\ncat\n")
    label_images(tmp_path, painted(0, np.uint8, (1, (0, 0, 8, 8))), "a.png")
    label_images(tmp_path, painted(0, np.uint8, (1, (0, 0, 8, 8)), (255, (8, 0, 9, 8))), "b.png")
    dataset = open_dataset(tmp_path)
    whole, partly = dataset
    assert dataset.knowledge == Knowledge(stuff="cat") and settled_labels(whole) == {"cat"}
    assert not settled_labels(partly) and np.array_equal(partly.others, box(8, 0, 9, 8))


def test_labelme_circles_lines_and_embedded_images(tmp_path):
    ball = {"label": "ball", "points": [[30, 20], [38, 20]], "shape_type": "circle"}
    labelme(tmp_path, ball, {"label": "edge", "points": [[0, 0], [5, 5]], "shape_type": "line"})
    file, photo = tmp_path / "json/a.json", tmp_path / "photos/a.jpg"
    write_json(file, json.loads(file.read_text()) | {"imageData": base64.b64encode(photo.read_bytes()).decode()})
    photo.unlink()
    with pytest.warns(UserWarning, match="1 points and lines"):
        (scene,) = open_dataset(tmp_path)
    assert scene.find("ball")[0].area == pytest.approx(np.pi * 64, rel=0.05) and scene.photo.box.size == SIZE


def test_a_tree_refuses_another_image(tmp_path):
    trees(tmp_path / "set")
    save_photo(tmp_path / "set/0.jpg", quality=20)
    with pytest.raises(InputError, match=r"0.jpg is not the image"):
        open_dataset(tmp_path / "set")[0]
    assert run(["convert", str(tmp_path / "set"), "--to", "trees", "--out", str(tmp_path / "out")]) == 1


def test_unknown_sources(tmp_path):
    for options, message in [({}, "no annotations"), ({"format": "voc"}, "one of"), ({"images": "nowhere"}, "exist")]:
        with pytest.raises(InputError, match=message):
            open_dataset(tmp_path, **options)


def test_knowledge_keeps_the_parts_that_are_seen_often_enough(tmp_path, capsys):
    ade20k(tmp_path / "set")
    out = tmp_path / "derived.yaml"
    assert run(["knowledge", str(tmp_path / "set"), "--min-count", "2", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["things"], printed["stuff"], printed["counts"]["car/wheel"]) == (
        [{"car": ["wheel"]}],
        ["building"],
        2,
    )

    assert run(["knowledge", str(tmp_path / "set"), "--out", str(out)]) == 0
    assert Knowledge.load(out) == Knowledge("car[wheel[rim], antenna]", "building")
    assert open_dataset(tmp_path / "set", knowledge=out).tree(0).find("car/antenna")
    chosen = open_dataset(tmp_path / "set", knowledge=Knowledge("umbrella")).tree(0)
    assert {node.label for node in chosen.walk()} == {"scene", "umbrella", "car", "building"}


def test_knowledge_does_not_overwrite_an_annotation(tmp_path, capsys):
    coco(tmp_path)
    file = tmp_path / "annotations/instances_val2017.json"
    before = file.read_bytes()
    assert run(["knowledge", str(tmp_path), "--out", str(file)]) == 1
    assert "is an input" in capsys.readouterr().err and file.read_bytes() == before


@given(arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(-1, 4)))
def test_masks_of_ids(ids):
    assert masks_of(ids) == {value: Mask.of(ids == value) for value in np.unique(ids).tolist()}
