"""Our COCO files through CVAT's own library. It pins older OpenCV and Pillow, so it needs its own environment."""

import numpy as np
import pytest

from tests.labelled import STREET, by_name, random_tree, save_trees
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.writers import write_dataset

datumaro = pytest.importorskip("datumaro")
pytestmark = pytest.mark.filterwarnings("ignore:__array__")


def through(format, folder, crowds=True):
    source = open_dataset(save_trees(folder / "trees", [random_tree(seed, crowds=crowds) for seed in range(10)]))
    write_dataset(source, format, folder / "ours")
    kind = "coco_panoptic" if format == "coco-panoptic" else "coco_instances"
    return source, datumaro.Dataset.import_from(str(folder / "ours"), kind)


def test_polygons_come_back_whole(tmp_path):
    source, theirs = through("coco-polygons", tmp_path)
    theirs.export(str(tmp_path / "theirs"), "coco_instances", save_media=True)
    assert by_name(open_dataset(tmp_path / "theirs", knowledge=STREET)) == by_name(source)


def test_masks_come_back_whole_though_marked_as_crowds(tmp_path):
    source, theirs = through("coco", tmp_path, crowds=False)
    theirs.init_cache()
    for annotation in (annotation for item in theirs for annotation in item.annotations):
        annotation.attributes = {"occluded": False}  # as CVAT hands them to the exporter
    theirs.export(str(tmp_path / "theirs"), "coco_instances", save_media=True)
    assert by_name(open_dataset(tmp_path / "theirs", knowledge=STREET)) == by_name(source)


def test_panoptic_masks_are_read_as_written(tmp_path):
    source, theirs = through("coco-panoptic", tmp_path)
    names = theirs.categories()[datumaro.AnnotationType.label]
    found = {item.id: {} for item in theirs}
    for item in theirs:
        for mask in item.annotations:
            label = names[mask.label].name
            found[item.id][label] = found[item.id].get(label, False) | mask.image.astype(bool)
    np.testing.assert_equal(found, by_name(source, lambda scene: {r.label: r.mask for r in scene.children}))
