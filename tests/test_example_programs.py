"""The programs in examples/, on the default bundle and real photographs."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from virreq_sdk import Recognizer
from virreq_sdk.demo import installed_photo

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(recognizer, tmp_path, monkeypatch, capsys):
    """Runs a program beside a folder of photographs. Returns its status and its lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Recognizer, "load", lambda: recognizer)
    Path("photos").mkdir()

    def example(name, photos, *arguments):
        for photo in photos:
            shutil.copy(installed_photo(photo), "photos")
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out.splitlines()
        return 0, capsys.readouterr().out.splitlines()

    return example


def test_blurring_wipes_out_the_face_and_leaves_the_rest(example):
    assert example("blur.py", ["astronaut.png"], "photos/astronaut.png", "blurred.png")[0] == 0
    before, after = (np.asarray(Image.open(name), float) for name in ("photos/astronaut.png", "blurred.png"))
    eyes_to_mouth, rocket = np.s_[95:155, 195:255], np.s_[:250, 400:]
    detail = [np.abs(np.diff(image[eyes_to_mouth], axis=0)).mean() for image in (before, after)]
    assert detail[1] < detail[0] / 4
    assert np.array_equal(before[rocket], after[rocket])


def test_inspection_passes_the_product_and_rejects_its_absence(example):
    photos = ["motorcycle_left.png", "chelsea.png"]
    status, lines = example("inspect_parts.py", photos, "photos", "motorcycle[wheel, engine]")
    assert (status, lines) == (1, ["chelsea.png: REJECT, no motorcycle", "motorcycle_left.png: pass"])


def test_labelling_gives_a_dataset_that_pycocotools_reads(example):
    assert example("label_dataset.py", ["chelsea.png", "coffee.png"], "photos", "coco", "--things", "cat, cup")[0] == 0
    coco = COCO("coco/annotations/instances_default.json")
    large = [each for each in coco.anns.values() if coco.annToMask(each).mean() > 0.1]
    found = {(coco.imgs[each["image_id"]]["file_name"], coco.cats[each["category_id"]]["name"]) for each in large}
    assert found == {("chelsea.png", "cat"), ("coffee.png", "cup")}
