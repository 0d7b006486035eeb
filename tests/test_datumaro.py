"""Our COCO files through CVAT's own library. It pins older OpenCV and Pillow, so it needs its own environment."""

import numpy as np
import pytest

from tests.labelled import STREET, outline, random_tree, save_trees
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.writers import write_dataset

datumaro = pytest.importorskip("datumaro")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return open_dataset(save_trees(tmp_path_factory.mktemp("trees"), [random_tree(seed) for seed in range(10)]))


@pytest.mark.parametrize("format", ["coco", "coco-polygons"])
def test_trees_come_back_whole(format, source, tmp_path):
    write_dataset(source, format, tmp_path / "ours")
    theirs = datumaro.Dataset.import_from(str(tmp_path / "ours"), "coco_instances")
    theirs.export(str(tmp_path / "theirs"), "coco_instances", save_media=True)
    back = open_dataset(tmp_path / "theirs", knowledge=STREET)
    assert [outline(scene) for scene in back] == [outline(scene) for scene in source]


def test_panoptic_masks_are_read_as_written(source, tmp_path):
    write_dataset(source, "coco-panoptic", tmp_path)
    theirs = datumaro.Dataset.import_from(str(tmp_path), "coco_panoptic")
    names = theirs.categories()[datumaro.AnnotationType.label]
    for item, scene in zip(theirs, source, strict=True):
        found = {}
        for mask in item.annotations:
            found[names[mask.label].name] = found.get(names[mask.label].name, False) | mask.image.astype(bool)
        np.testing.assert_equal(found, {region.label: region.mask for region in scene.children})
