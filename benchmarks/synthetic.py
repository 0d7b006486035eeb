"""Seeded CondInst head outputs that hold a known set of instances. Untrained heads give unrealistic boxes."""

import math
from dataclasses import dataclass

import numpy as np

from virreq_sdk.arrays import Floats, Ints
from virreq_sdk.geometry import Box, Size
from virreq_sdk.masks import Mask
from virreq_sdk.probe_loop import (
    CONTROLLER_PARTS,
    MASK_CHANNELS,
    OFFSET_UNIT,
    STRIDES,
    Heads,
    Probes,
    Queries,
    grid_points,
    level_shapes,
)

LEVEL_BOUNDS = (64, 128, 256, 512)  # an instance belongs to the level whose range holds its reach


@dataclass(frozen=True)
class SyntheticScene:
    heads: Heads
    queries: Queries
    regions: list[Mask]  # for each query, the boxes of its instances
    boxes: list[Box]  # of each instance, whose mask is the diamond inside it
    labels: Ints  # each instance's query

    @property
    def clicks(self) -> Probes:
        """One probe at each instance's centre."""
        return Probes(np.array([((b.x0 + b.x1) // 2, (b.y0 + b.y1) // 2) for b in self.boxes]), self.labels)

    def grid(self, stride: int = 16) -> Probes:
        points = [grid_points(region, stride) for region in self.regions]
        return Probes(np.concatenate(points), np.repeat(np.arange(len(points)), [len(each) for each in points]))


def synthetic_scene(
    size: Size = (2048, 1024), instances: int = 100, labels: int = 8, channels: int = 256, seed: int = 0
) -> SyntheticScene:
    """Each instance lies in a tile of its own, which should be 32 pixels wide or more. Image and input are alike."""
    random = np.random.default_rng(seed)

    def noise(deviation: float, *shape: int) -> Floats:
        return random.standard_normal(shape, np.float32) * np.float32(deviation)

    shapes = level_shapes(size)
    cells = int(shapes.prod(axis=1).sum())
    classes, centreness = noise(0.3, cells, channels), noise(0.3, cells) - 1
    distances, controllers = np.abs(noise(2, cells, 4)), noise(0.01, cells, sum(CONTROLLER_PARTS))
    heads = Heads(classes, distances, centreness, controllers, noise(1, MASK_CHANNELS, *shapes[0]), size, size)
    vectors = np.ascontiguousarray(np.linalg.qr(noise(1, channels, labels))[0].T)
    queries = Queries(vectors, np.full(labels, -math.log(99), np.float32))

    boxes, asked = _boxes(size, instances, random), random.integers(labels, size=instances)
    centres, strides = heads.locate(np.arange(cells))
    for box, label in zip(boxes, asked, strict=True):
        reach = np.hstack([centres - box[:2], box[2:] - centres])
        own = (reach.min(axis=1) > 0) & (strides == STRIDES[np.searchsorted(LEVEL_BOUNDS, max(box.size) * 0.75)])
        classes[own] += 7 * vectors[label]
        centreness[own] += 3
        distances[own] = np.maximum(reach[own] / strides[own, None] + noise(0.03, int(own.sum()), 4), 0)
        controllers[own] += _diamonds(box, centres[own], strides[own])
    regions = [
        Mask.union(Mask.full(box) for box, label in zip(boxes, asked, strict=True) if label == query)
        for query in range(labels)
    ]
    return SyntheticScene(heads, queries, regions, boxes, asked)


def _boxes(size: Size, count: int, random: np.random.Generator) -> list[Box]:
    columns = math.ceil(math.sqrt(count * size[0] / size[1]))
    tile = np.array(size) / (columns, math.ceil(count / columns))
    boxes = []
    for index in range(count):
        sides = tile * random.uniform(0.5, 1, 2)
        corner = tile * (index % columns, index // columns) + (tile - sides) * random.random(2)
        boxes.append(Box(*(int(value) for value in (*corner, *(corner + sides)))))
    return boxes


def _diamonds(box: Box, centres: Floats, strides: Floats) -> Floats:
    """Controllers whose logit is 10 (1 - |u| - |v|), where u and v run from -1 to 1 across the box."""
    half = np.array(box.size) / 2
    first, biases = np.zeros((len(centres), MASK_CHANNELS, MASK_CHANNELS + 2)), np.zeros((len(centres), MASK_CHANNELS))
    for unit, (axis, sign) in enumerate([(0, 1), (0, -1), (1, 1), (1, -1)]):
        first[:, unit, axis] = -3 * sign * OFFSET_UNIT * strides / half[axis]
        biases[:, unit] = 3 * sign * (centres[:, axis] - box[axis] - half[axis]) / half[axis]
    second, third = np.eye(MASK_CHANNELS).ravel(), np.repeat([-10 / 3, 0], 4)
    shared = (np.tile(values, (len(centres), 1)) for values in ([*second, *third], [0] * MASK_CHANNELS + [10]))
    return np.hstack([first.reshape(-1, CONTROLLER_PARTS[0]), next(shared), biases, next(shared)]).astype(np.float32)
