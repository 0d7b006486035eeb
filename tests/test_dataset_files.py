"""Datasets as tools and people leave them give the clean dataset's trees, or an error that names the cause."""

import base64
import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from PIL import EpsImagePlugin, Image

from tests.labelled import box, outline, save_photo, stuff, thing, tree
from tests.shapes import encoded, with_one_change
from tests.test_readers import FORMATS, ade20k, coco, label_images, labelme, painted
from virreq_sdk import InputError, VirreqError
from virreq_sdk.formats.readers import open_dataset

IDS = painted(0, np.uint8, (1, (0, 0, 8, 8)), (2, (8, 0, 16, 8)))


def read(folder, **options):
    (scene,) = open_dataset(folder, **options)
    return outline(scene)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("format", ["coco", "coco-panoptic", "labelme", "pairs", "trees"])
def test_json_that_an_editor_saved(format, encoding, tmp_path):
    expected = FORMATS[format](tmp_path)
    for path in list(tmp_path.rglob("*.json")):
        text = json.dumps(json.loads(path.read_text()), indent="\t")
        path.unlink()
        path.with_suffix(".JSON").write_text(text, encoding, newline="\r\n")
    assert read(tmp_path) == outline(expected)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffbackground\r\n\r\n no \r\n3\r\n\r\n",
        "# Our classes\nbackground,\nno,\n3,\n",
        "2, 3,\n0, background,\n1, no,\n",
        "0\tbackground\n1\tno\n2\t3",
        "__ignore__\n_background_\nno\n3\n",
    ],
)
def test_class_lists_as_people_write_them(text, tmp_path):
    label_images(tmp_path, IDS)
    (tmp_path / "Classes.TXT").write_bytes(text.encode())
    assert read(tmp_path) == outline(tree(stuff("no", IDS == 1), stuff("3", IDS == 2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,name\n0,background\n1,road\n2,sky\n", "line 1 has no id"),
        ("0: background\n1: road\n\nsky\n", "line 4 has no id"),
        ("sky: 2\nroad: 1\nbackground: 0\n", "line 1: the id comes before the name"),
        ("0: background\n1: road\n1: sky\n", "line 3: two classes have the same id"),
        ("background\nroad\tgrey\nsky\n", "line 2: .* control character"),
    ],
)
def test_a_class_list_that_would_shift_its_classes_is_refused_with_the_line(text, message, tmp_path):
    label_images(tmp_path, IDS)
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(InputError, match=rf"classes\.txt: {message}"):
        open_dataset(tmp_path)


def test_black_and_white_masks_are_not_dropped_in_silence(tmp_path):
    label_images(tmp_path, painted(0, np.uint8, (255, (0, 0, 8, 8))))
    (tmp_path / "classes.txt").write_text("background\ncrack\n")
    with pytest.warns(UserWarning, match="list it as `255: name`"):
        read(tmp_path)
    (tmp_path / "classes.txt").write_text("0: background\n255: crack\n")
    assert read(tmp_path) == outline(tree(stuff("crack", box(0, 0, 8, 8))))


def test_an_image_is_found_under_the_name_that_windows_or_macos_gave_it(tmp_path):
    expected = coco(tmp_path, image={"file_name": "café.jpg"})
    (tmp_path / "val2017/a.jpg").rename(tmp_path / "val2017" / unicodedata.normalize("NFD", "Café.JPG"))
    assert read(tmp_path) == outline(expected)
    save_photo(tmp_path / "val2017/café.jpg")
    assert open_dataset(tmp_path).samples[0].image.name == "café.jpg"


def test_ids_that_pandas_wrote_as_floats(tmp_path):
    assert outline(coco(tmp_path, image_id=5.0, category_id=3.0)) == read(tmp_path)


def test_the_index_of_ade20k_is_not_taken_for_pascal_part(tmp_path):
    expected = ade20k(tmp_path)
    (tmp_path / "index_ade20k.mat").write_bytes(b"MATLAB 5.0")
    assert read(tmp_path) == read(tmp_path, split="validation") == outline(expected)


def rectangle(label, x0, y0, x1, y1, group=None):
    return {"label": label, "points": [[x0, y0], [x1, y1]], "shape_type": "rectangle", "group_id": group}


def test_labelme_spellings_of_one_label_are_one_class_and_one_group(tmp_path):
    labelme(tmp_path, rectangle("Dog", 30, 0, 32, 2, group=7), rectangle("dog ", 34, 0, 36, 2, group=7))
    (dog,) = open_dataset(tmp_path).tree(0).find("Dog")
    assert np.array_equal(dog.mask, box(30, 0, 32, 2) | box(34, 0, 36, 2))


@pytest.mark.parametrize("eraser", ["_background_", "__ignore__"])
def test_labelme_cuts_holes_with_later_shapes(eraser, tmp_path):
    labelme(tmp_path, rectangle("cup", 30, 0, 40, 10), rectangle(eraser, 32, 2, 38, 8), rectangle("tea", 34, 4, 36, 6))
    scene = open_dataset(tmp_path).tree(0)
    expected = tree(thing("cup", box(30, 0, 40, 10) & ~box(32, 2, 38, 8)), thing("tea", box(34, 4, 36, 6)))
    assert all(outline(scene.find(name)[0]) == outline(expected.find(name)[0]) for name in ("cup", "tea"))


def test_no_file_of_a_dataset_reaches_ghostscript(tmp_path, monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: pytest.fail("a program was run"))
    program = encoded(Image.new("L", (48, 32)), "EPS")
    patch = {**rectangle("car", 0, 0, 9, 9), "shape_type": "mask", "mask": base64.b64encode(program).decode()}
    labelme(tmp_path / "labelme", patch)
    FORMATS["pairs"](tmp_path / "pairs")
    (tmp_path / "pairs/teach/a.png").write_bytes(program)
    for name in ("labelme", "pairs"):
        with pytest.raises(InputError, match="is not an image"):
            read(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["ade20k", "coco", "coco-panoptic", "labelme", "pairs"])
def test_an_annotation_with_any_value_changed_is_read_or_refused(format, tmp_path):
    FORMATS[format](tmp_path)
    (path,) = tmp_path.rglob("*.json")

    @given(with_one_change(json.loads(path.read_text("latin-1"))))
    def check(data):
        path.write_text(json.dumps(data))
        try:
            (scene,) = open_dataset(tmp_path)
        except VirreqError as error:
            assert str(tmp_path) in str(error)
        else:
            assert all(node.area and node.box & scene.box == node.box for node in scene.walk())

    check()
