"""Boundary Patch Refinement: where patches lie, how they are pasted, and how a bundle holds the refiner."""

import json
import shutil
from itertools import combinations

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bundles import load_untrained
from tests.shapes import disc, iou, rectangle
from virreq_sdk import bundle
from virreq_sdk.bundle import MANIFEST, Bundle
from virreq_sdk.errors import BundleError
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_sdk.models.bpr import MAX_PATCHES, Settings, patch_boxes, redraw
from virreq_sdk.sizing import Sizing
from virreq_training.boundaries import boundary_iou


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([0.1, 0.25, 0.55]), st.integers(0, 99))
def test_patches_lie_in_the_image_cover_the_outline_and_overlap_little(width, height, overlap, seed):
    pixels = cv2.resize(np.random.default_rng(seed).random((4, 4)), (width, height)) > 0.5
    image = Box(0, 0, width, height)
    boxes = patch_boxes(Mask.of(pixels), image, 32, overlap)
    assert all(box & image == box and box.size == (min(32, width), min(32, height)) for box in boxes)
    inner = [box for box in boxes if box.grown(1, 1) & image == box.grown(1, 1)]
    assert all((a & b).area <= (overlap + 1e-6) * (a.area + b.area - (a & b).area) for a, b in combinations(inner, 2))
    outline = np.zeros_like(pixels)
    outline[1:] |= pixels[1:] & ~pixels[:-1]
    outline[:, :-1] |= pixels[:, :-1] & ~pixels[:, 1:]
    assert overlap < 0.5 or not Mask.of(outline) - Mask.union(map(Mask.full, boxes))
    assert bool(boxes) == (0 < pixels.sum() < pixels.size)


@pytest.mark.parametrize("scale", [1, 5])
def test_a_network_that_sees_the_object_restores_it_at_any_size(scale):
    shape, counts = (200 * scale, 700 * scale), []
    true = disc(shape, 90 * scale, 110 * scale, 80 * scale) | rectangle(shape, 0, 90 * scale, 680 * scale, 150 * scale)
    coarse = np.roll(true, (-3 * scale, 3 * scale), (0, 1))

    def network(patches):
        counts.append(len(patches))
        return patches[..., 0].astype(np.float32) - 127.5

    photo = Photo(np.dstack([255 * true, 0 * true, 0 * true]).astype(np.uint8))
    settings = Settings(patch=32, side=64, sizing=Sizing(short_side=200, long_side=700))
    assert iou(redraw(photo, Mask.of(coarse), settings, network).pixels(photo.box), true) > 0.99 > iou(coarse, true)
    assert max(counts) == MAX_PATCHES and 60 < sum(counts) < 110
    copying = redraw(photo, Mask.of(coarse), settings, lambda patches: patches[..., 3].astype(np.float32) - 127.5)
    assert iou(copying.pixels(photo.box), coarse) > 0.995


def test_boundary_iou_of_a_worked_example():
    image = Box(0, 0, 80, 60)  # the band is 2 wide
    square, moved = Mask.full(Box(10, 10, 30, 30)), Mask.full(Box(12, 10, 32, 30))
    assert boundary_iou(square, moved, image) == 72 / (2 * 144 - 72)


@pytest.fixture
def scene(san_bundle):
    return load_untrained(san_bundle).open(np.zeros((200, 300, 3), np.uint8))


@pytest.mark.parametrize("logit", [-1, 1])
def test_a_refiner_cannot_undo_a_click_or_a_correction(scene, monkeypatch, logit):
    refined = scene.responder.type2
    monkeypatch.setattr(refined, "_logits", lambda patches: np.full(patches.shape[:3], logit, np.float32))
    instance = scene.probe((150, 100), "cup")
    assert instance.shape.holds((150, 100))
    instance.refine(box=(130, 80, 170, 120))
    assert instance.box & Box(130, 80, 170, 120) == instance.box
    instance.refine(exclude=[(140, 100)])
    assert instance.shape.holds((150, 100)) and not instance.shape.holds((140, 100))


def test_only_a_bundle_with_a_refiner_needs_a_newer_reader(san_bundle, tiny_bundle, monkeypatch):
    monkeypatch.setattr(bundle, "FORMAT_VERSION", 1)
    assert Bundle(tiny_bundle).manifest.refiner is None
    with pytest.raises(BundleError, match="newer"):
        Bundle(san_bundle)


@pytest.mark.parametrize(
    ("change", "cause"), [({"family": "segfix"}, "model refiner 'segfix'"), ({"settings": {"side": 3}}, "side")]
)
def test_a_refiner_that_cannot_be_used_is_refused(san_bundle, tmp_path, change, cause):
    for file in san_bundle.glob("embeddings.*"):
        shutil.copy(file, tmp_path)
    manifest = json.loads((san_bundle / MANIFEST).read_text())
    (tmp_path / MANIFEST).write_text(json.dumps(manifest | {"refiner": manifest["refiner"] | change}))
    with pytest.raises(BundleError, match=cause):
        load_untrained(tmp_path)
