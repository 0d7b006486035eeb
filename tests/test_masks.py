"""Masks, run lengths and the partition step, each against an independent implementation."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco

from tests.shapes import bitmap_pairs, bitmaps, disc, rectangle
from virreq_sdk import InputError, rle
from virreq_sdk.geometry import Box
from virreq_sdk.masks import Mask, checked_mask, deepest_point
from virreq_sdk.partition import OTHERS, Scores, argmax, partition

SHAPE = (37, 90)
AWKWARD = {
    "ring": disc(SHAPE, 40, 18, 15) & ~disc(SHAPE, 40, 18, 8),
    "islands": disc(SHAPE, 10, 10, 4) | disc(SHAPE, 70, 30, 5),
    "first pixel": rectangle(SHAPE, 0, 0, 1, 1),
    "last pixel": rectangle(SHAPE, 89, 36, 90, 37),
    "whole columns": rectangle(SHAPE, 5, 0, 9, 37),
    "empty": np.zeros(SHAPE, bool),
    "full": np.ones(SHAPE, bool),
}


def frame(pixels):
    return Box(0, 0, *pixels.shape[::-1])


@given(bitmap_pairs())
def test_set_operations_match_numpy(pair):
    a, b = pair
    first, second = Mask.of(a), Mask.of(b)
    for mask, expected in [(first & second, a & b), (first | second, a | b), (first - second, a & ~b)]:
        assert np.array_equal(mask.pixels(frame(a)), expected)
        x, y, width, height = cv2.boundingRect(expected.astype(np.uint8))
        assert (mask.box, mask.area, bool(mask)) == ((x, y, x + width, y + height), expected.sum(), expected.any())
    assert first.overlap(second) == (a & b).sum()
    assert (first == second) == np.array_equal(a, b)


@given(bitmaps(), st.tuples(*[st.integers(-5, 20)] * 2), st.tuples(*[st.integers(1, 20)] * 2))
def test_any_window_can_be_read(pixels, corner, size):
    window = Box(*corner, corner[0] + size[0], corner[1] + size[1])
    expected = np.pad(pixels, 40)[window.slices(Box(-40, -40, 0, 0))]
    assert np.array_equal(Mask.of(pixels).pixels(window), expected)
    assert Mask.of(pixels).holds(corner) == expected[0, 0]


def test_coverage_is_the_share_of_each_cell():
    pixels = disc((40, 60), 25, 20, 14)
    expected = pixels.reshape(4, 10, 6, 10).mean(axis=(1, 3))
    assert np.allclose(Mask.of(pixels).coverage(frame(pixels), (6, 4)), expected, atol=1 / 255)


def test_deepest_point_is_the_middle_of_the_largest_piece():
    assert deepest_point(disc(SHAPE, 60, 18, 12) | disc(SHAPE, 8, 8, 4))[0] == (60, 18)


@pytest.mark.parametrize("on", [np.uint8(1), np.uint8(255), np.int64(7), np.float32(1)])
def test_a_mask_may_be_numbers(on):
    assert checked_mask(AWKWARD["ring"] * on, Box(0, 0, 90, 37)) == Mask.of(AWKWARD["ring"])


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.ones((90, 37), bool), r"shape \(90, 37\)"),
        (np.full(SHAPE, 0.7), "more than off and on"),
        (np.full(SHAPE, np.nan), "more than off and on"),
        (np.arange(37 * 90).reshape(SHAPE), "more than off and on"),
        (np.full(SHAPE, "x"), "dtype"),
        (Mask.full(Box(80, 0, 100, 5)), "outside"),
    ],
)
def test_bad_masks_are_refused(mask, cause):
    with pytest.raises(InputError, match=cause):
        checked_mask(mask, Box(0, 0, 90, 37))


def check_run_lengths(pixels):
    size, mask = pixels.shape[::-1], Mask.of(pixels)
    expected = coco.encode(np.asfortranarray(pixels, np.uint8))
    assert rle.encode(mask, size) == {"size": expected["size"], "counts": expected["counts"].decode()}
    flat = pixels.ravel("F")
    runs = np.diff(np.flatnonzero(np.diff(flat, prepend=False)), prepend=0, append=flat.size).tolist()
    for counts in (expected["counts"], expected["counts"].decode(), runs):
        decoded = rle.decode(counts, size)
        assert (decoded, decoded.area) == (mask, pixels.sum())


@given(bitmaps())
def test_run_lengths_match_pycocotools(pixels):
    check_run_lengths(pixels)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_masks_survive_run_lengths(name):
    check_run_lengths(AWKWARD[name])
    check_run_lengths(np.kron(AWKWARD[name].T, np.ones((9, 31), bool)))


def test_empty_runs_do_not_widen_the_box():
    assert rle.decode([1, 0, 4, 2, 3, 0, 2], (3, 4)) == Mask.full(Box(1, 1, 2, 3))


@pytest.mark.parametrize("counts", ["", "é", "o" * 50, "5", [5, 8], [-1, 13], [10**30], [[12]], [5.5, 6.5], ["12"]])
def test_damaged_run_lengths_are_refused(counts):
    with pytest.raises(InputError, match="run-length"):
        rle.decode(counts, (3, 4))


@given(st.integers(1, 300), st.integers(0, 9))
def test_argmax_matches_numpy_on_ties(count, seed):
    maps = np.random.default_rng(seed).integers(0, 40, (count, 5, 7)).astype(np.float32)
    assert np.array_equal(argmax(maps), maps.argmax(axis=0))


@given(
    count=st.sampled_from([1, 2, 5, 20]),
    cells=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    size=st.tuples(st.integers(1, 420), st.integers(1, 420)),
    seed=st.integers(0, 9),
)
def test_partition_matches_opencv(count, cells, size, seed):
    random = np.random.default_rng(seed)
    maps = random.normal(size=(count, *cells)).astype(np.float32)
    maps[0, : cells[0] // 2] += 9  # so that some tiles have one contender
    window = Box(13, 7, 13 + size[0], 7 + size[1])
    within = disc(window.shape, size[0] // 2, size[1] // 2, max(size) // 2)
    labels = (*range(count - 1), OTHERS if seed % 2 else count - 1)

    masks = partition(Scores(maps, labels, window), Mask.of(within, 13, 7))

    large = np.stack([cv2.resize(each, size, interpolation=cv2.INTER_LINEAR) for each in maps])
    clear = (large > large.max(axis=0) - 1e-3).sum(axis=0) == 1
    assert OTHERS not in masks
    assert all(masks.values())
    for index, label in enumerate(labels):
        if label != OTHERS:
            found = masks[label].pixels(window) if label in masks else np.zeros_like(within)
            assert np.array_equal(found[clear], ((large.argmax(axis=0) == index) & within)[clear])


def test_partition_tells_more_than_255_labels_apart():
    maps = np.eye(300, dtype=np.float32)[:, None, :]
    window = Box(0, 0, 900, 2)
    masks = partition(Scores(maps, tuple(range(300)), window), Mask.full(window))
    assert masks == {index: Mask.full(Box(3 * index, 0, 3 * index + 3, 2)) for index in range(300)}
