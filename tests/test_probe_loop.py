"""The probe loop against plain loops over probes, cells and pixels."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.synthetic import synthetic_scene
from virreq_sdk import probe_loop
from virreq_sdk.geometry import Box
from virreq_sdk.masks import Mask
from virreq_sdk.probe_loop import Heads, NumpyProbeLoop, Probes, Queries, grid_points

sizes = st.tuples(st.integers(1, 150), st.integers(1, 150))


def plain_cells(size):
    """Every cell's stride, row and column, in order."""
    width, height = (32 * math.ceil(side / 32) for side in size)
    return [
        (stride, row, column)
        for stride in (8, 16, 32, 64, 128)
        for row in range(math.ceil(height / stride))
        for column in range(math.ceil(width / stride))
    ]


def random_case(size, image, seed):
    """Small whole numbers, so that sums are exact and ties are common."""
    random, count = np.random.default_rng(seed), len(plain_cells(size))

    def whole(low, high, *shape):
        return random.integers(low, high + 1, shape).astype(np.float32)

    features = random.standard_normal((8, *(4 * math.ceil(side / 32) for side in size[::-1])), np.float32)
    controllers = random.standard_normal((count, 169), np.float32)
    heads = Heads(
        whole(-1, 1, count, 3), whole(0, 4, count, 4), 0.7 * whole(-4, 1, count), controllers, features, size, image
    )
    corners = [(x, y) for x in (0, image[0] - 1) for y in (0, image[1] - 1)]
    points = np.array([*corners, *random.integers(image, size=(60, 2))])
    return heads, Queries(whole(-1, 1, 3, 3), whole(-2, 0, 3)), Probes(points, random.integers(3, size=len(points)))


def plain_pick(heads, queries, point, query):
    x, y = (
        (2 * int(value) + 1) * net // (2 * side)
        for value, net, side in zip(point, heads.size, heads.image, strict=True)
    )
    cells, best = plain_cells(heads.size), None
    for stride in (8, 16, 32, 64, 128):
        cell = cells.index((stride, y // stride, x // stride))
        logit = float(heads.classes[cell] @ queries.vectors[query] + queries.biases[query])
        if best is None or logit > best[0]:
            best = logit, cell
    logit, cell = best
    return cell, query, math.sqrt(1 / (1 + math.exp(-logit)) / (1 + math.exp(-heads.centreness[cell])))


def plain_discover(heads, queries, probes):
    cells = plain_cells(heads.size)

    def box(cell):
        stride, row, column = cells[cell]
        left, top, right, bottom = (int(value) * stride for value in heads.distances[cell])
        x, y = column * stride + stride // 2, row * stride + stride // 2
        return Box(x - left, y - top, x + right, y + bottom)

    def same(first, second):
        common = (box(first) & box(second)).area
        return 5 * common > 3 * (box(first).area + box(second).area - common)

    kept = []
    picks = {plain_pick(heads, queries, *probe) for probe in zip(*probes, strict=True)}
    for cell, query, score in sorted(picks, key=lambda pick: (-round(pick[2], 9), pick[1], pick[0])):
        if score**2 > 0.05 and not any(query == other[1] and same(cell, other[0]) for other in kept):
            kept.append((cell, query, score))
    return kept


def plain_logits(heads, cell):
    """At every pixel of the image, by CondInst's chain: the head, upsampling by 2 and by 4, and a plain resize."""
    stride, row, column = plain_cells(heads.size)[cell]
    c = heads.controllers[cell].astype(float)
    logits = np.empty(heads.mask_features.shape[1:])
    for i, j in np.ndindex(logits.shape):
        dx, dy = (column + 0.5) * stride - (8 * j + 4), (row + 0.5) * stride - (8 * i + 4)
        x = np.array([dx / (8 * stride), dy / (8 * stride), *heads.mask_features[:, i, j]])
        x = np.maximum(c[:80].reshape(8, 10) @ x + c[152:160], 0)
        x = np.maximum(c[80:144].reshape(8, 8) @ x + c[160:168], 0)
        logits[i, j] = c[144:152] @ x + c[168]

    def read(values, positions):
        return np.array([np.interp(positions, np.arange(len(line)), line) for line in values]).T

    for net, side in zip(heads.size, heads.image, strict=True):
        for factor in (2, 4):
            logits = read(logits, (np.arange(logits.shape[1] * factor) - factor / 2) / factor).T
        logits = read(logits, (np.arange(side) + 0.5) * net / side - 0.5)
    return logits


def assert_same(picks, expected):
    assert list(zip(picks.cells, picks.queries, strict=True)) == [pick[:2] for pick in expected]
    np.testing.assert_allclose(picks.scores, [pick[2] for pick in expected], rtol=1e-5)


@given(sizes, sizes, st.integers(0, 1000))
def test_picks_and_discoveries_equal_a_plain_loop(size, image, seed):
    heads, queries, probes = random_case(size, image, seed)
    loop = NumpyProbeLoop(heads)
    assert_same(loop.pick(queries, probes), [plain_pick(heads, queries, *each) for each in zip(*probes, strict=True)])
    assert_same(loop.discover(queries, probes), plain_discover(heads, queries, probes))


@given(sizes, st.one_of(st.none(), sizes), st.integers(0, 1000))
def test_masks_equal_a_plain_loop(size, image, seed):
    heads, _, _ = random_case(size, image or size, seed)
    cells = np.random.default_rng(seed).integers(len(heads.classes), size=2)
    for cell, mask in zip(cells, NumpyProbeLoop(heads).masks(cells), strict=True):
        logits, frame = plain_logits(heads, cell), Box(0, 0, *heads.image)
        assert mask.box & frame == mask.box
        assert ((mask.pixels(frame) == (logits > 0)) | (abs(logits) < 1e-3)).all()


def test_the_finest_level_wins_a_tie():
    heads, queries, probes = random_case((100, 70), (100, 70), 0)
    picks = NumpyProbeLoop(replace(heads, classes=np.ones_like(heads.classes))).pick(queries, probes)
    assert picks.cells.tolist() == [y // 8 * 16 + x // 8 for x, y in probes.points]


def test_no_probes_find_nothing():
    heads, queries, probes = random_case((64, 64), (64, 64), 0)
    loop = NumpyProbeLoop(heads)
    assert loop.masks(loop.discover(queries, Probes(probes.points[:0], probes.queries[:0])).cells) == []


@pytest.mark.parametrize("limit", ["MAX_CANDIDATES", "MAX_INSTANCES"])
def test_limits_keep_the_best(limit, monkeypatch):
    heads, queries, probes = random_case((150, 150), (150, 150), 1)
    monkeypatch.setattr(probe_loop, limit, 1)
    assert_same(NumpyProbeLoop(heads).discover(queries, probes), plain_discover(heads, queries, probes)[:1])


def test_the_grid_finds_each_synthetic_instance_once():
    scene = synthetic_scene((640, 384), instances=12, channels=32)
    loop = NumpyProbeLoop(scene.heads)
    picks = loop.discover(scene.queries, scene.grid())
    masks = loop.masks(picks.cells)
    assert len(masks) == 12
    for box, point, label in zip(scene.boxes, *scene.clicks, strict=True):
        [(mask, query)] = [pair for pair in zip(masks, picks.queries, strict=True) if pair[0].holds(tuple(point))]
        assert query == label
        assert mask.area == pytest.approx(box.area / 2, rel=0.15)


@given(sizes, st.tuples(st.integers(0, 40), st.integers(0, 40)), st.integers(1, 40))
def test_grid_points_are_the_images_own_that_lie_on_the_region(size, corner, stride):
    region = Mask.of(np.random.default_rng(stride).random(size) < 0.5, *corner)
    pixels, line = region.pixels(Box(0, 0, 200, 200)), range(stride // 2, 200, stride)
    assert grid_points(region, stride).tolist() == [[x, y] for y in line for x in line if pixels[y, x]]
