"""The probe-to-FPN loop on CondInst's head outputs, in NumPy. The CUDA kernels are held to this code."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from virreq_sdk.arrays import Floats, Ints
from virreq_sdk.geometry import Size
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.sizing import SIDE_MULTIPLE

if TYPE_CHECKING:
    from virreq_sdk.backends.base import Tensor

STRIDES = (8, 16, 32, 64, 128)
PAD_MULTIPLE = SIDE_MULTIPLE  # the network's input is padded to this, on the right and at the bottom
MASK_CHANNELS = 8
OFFSET_UNIT = 8  # the mask head measures offsets in this many strides of its cell's level
CONTROLLER_PARTS = (80, 64, 8, 8, 8, 1)  # the (out, in) weights of the layers 10 -> 8 -> 8 -> 1, then their biases
_CONTROLLER_SLICES = [slice(*ends) for ends in pairwise(accumulate(CONTROLLER_PARTS, initial=0))]
MASK_ORIGIN = 6  # CondInst's upsampling by 2 and then 4 puts mask cell i on input pixel 8 i + 6

SCORE_FLOOR = 0.05**0.5
NMS_IOU = 0.6
MAX_CANDIDATES = 4096
MAX_INSTANCES = 300
STRIP_PIXELS = 1 << 16  # a mask is upsampled in strips that fit the CPU's cache


def level_shapes(size: Size) -> Ints:
    """(5, 2) rows and columns of each level, for a network input of (width, height) before padding."""
    padded = -(-np.array(size[::-1]) // PAD_MULTIPLE) * PAD_MULTIPLE
    shapes: Ints = -(-padded // np.array(STRIDES)[:, None])
    return shapes


@dataclass(frozen=True)
class Heads:
    """One image's head outputs: C-contiguous float32 tensors, which may live on a device.

    Cells are numbered level after level, finest first, and row after row within a level.
    """

    classes: Tensor  # (cells, channels): a cell's class logit is this times a query's vector, plus the query's bias
    distances: Tensor  # (cells, 4) from the cell's centre to its box's left, top, right and bottom, in strides
    centreness: Tensor  # (cells,) logits
    controllers: Tensor  # (cells, 169)
    mask_features: Tensor  # (8, rows, columns) on the finest level
    size: Size  # of the network's input, before padding
    image: Size  # of the image that was stretched to `size`; probes and masks are in its pixels

    @cached_property
    def shapes(self) -> Ints:
        return level_shapes(self.size)

    @cached_property
    def starts(self) -> Ints:
        """The number of each level's first cell."""
        counts = self.shapes.prod(axis=1)
        starts: Ints = counts.cumsum() - counts
        return starts

    def cells_under(self, points: Ints) -> Ints:
        """(n, 5) the cell on each level under the centres of (n, 2) pixels of the image."""
        x, y = ((2 * points.astype(np.int64) + 1) * self.size // (2 * np.array(self.image))).T[..., None]
        cells: Ints = self.starts + y // STRIDES * self.shapes[:, 1] + x // STRIDES
        return cells

    def locate(self, cells: Ints) -> tuple[Floats, Floats]:
        """The (n, 2) x and y of these cells' centres in the network's input, and their (n,) strides."""
        levels = np.searchsorted(self.starts, cells, side="right") - 1
        rows, columns = np.divmod(cells - self.starts[levels], self.shapes[levels, 1])
        strides = np.array(STRIDES, np.float32)[levels]
        return (np.stack([columns, rows], axis=1).astype(np.float32) + 0.5) * strides[:, None], strides


class Queries(NamedTuple):
    vectors: Floats  # (queries, channels) float32
    biases: Floats  # (queries,) float32


class Probes(NamedTuple):
    points: Ints  # (n, 2) x and y, inside the image; n may be 0
    queries: Ints  # (n,) the query that each one asks


class Picks(NamedTuple):
    cells: Ints  # (n,)
    queries: Ints  # (n,)
    scores: Floats  # (n,) sqrt(sigmoid(class logit) * sigmoid(centre-ness))


class ProbeLoop(Protocol):
    """The requests on one image's `Heads`. Arguments and results are on the host."""

    def pick(self, queries: Queries, probes: Probes) -> Picks:
        """For each probe, that of its five cells with the highest class logit. The finer level wins a tie."""

    def discover(self, queries: Queries, probes: Probes) -> Picks:
        """The distinct instances among the probes' picks, best first.

        Picks of one cell and query are merged, and those not over SCORE_FLOOR dropped. The rest are ordered by score,
        on a tie by lower query and then lower cell, and cut to MAX_CANDIDATES. In that order, a pick is kept unless its
        box has an IoU over NMS_IOU with a kept one of the same query, until there are MAX_INSTANCES.
        """

    def masks(self, cells: Ints) -> list[Mask]:
        """Each cell's mask, which may be empty: where its head's logits, read bilinearly at `mask_taps`, are over 0."""


class NumpyProbeLoop:
    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._classes, self._distances, self._centreness, self._controllers = (
            np.asarray(tensor) for tensor in (heads.classes, heads.distances, heads.centreness, heads.controllers)
        )
        features = np.asarray(heads.mask_features)
        self._shape = features.shape[1:]
        y, x = (np.indices(self._shape, np.float32) + 0.5) * STRIDES[0]
        # The head's first layer is linear in these, so offsets and bias cost no pass of their own.
        self._mask_inputs = np.stack([x, y, *features, np.ones_like(x)]).reshape(MASK_CHANNELS + 3, -1)
        self._x_taps = mask_taps(heads.image[0], heads.size[0], self._shape[1])
        self._y_taps = mask_taps(heads.image[1], heads.size[1], self._shape[0])

    def pick(self, queries: Queries, probes: Probes) -> Picks:
        cells = self._heads.cells_under(probes.points)
        logits = np.empty(cells.shape, np.float32)
        for query in set(probes.queries.tolist()):
            asking = probes.queries == query
            distinct, places = cells[asking].ravel(), np.arange(len(STRIDES))
            if len(distinct) > len(STRIDES):  # neighbours share their coarse cells
                distinct, places = np.unique(distinct, return_inverse=True)
            # einsum sums every row in the same order, so that equal cells tie. BLAS does not.
            products = np.einsum("nc,c->n", self._classes[distinct], queries.vectors[query])
            logits[asking] = products[places].reshape(-1, len(STRIDES)) + queries.biases[query]
        best = np.arange(len(cells)), logits.argmax(axis=1)
        scores = np.sqrt(_sigmoid(logits[best]) * _sigmoid(self._centreness[cells[best]]))
        return Picks(cells[best], probes.queries, scores)

    def discover(self, queries: Queries, probes: Probes) -> Picks:
        picks = self.pick(queries, probes)
        _, merged = np.unique(picks.queries.astype(np.int64) * len(self._classes) + picks.cells, return_index=True)
        merged = merged[picks.scores[merged] > SCORE_FLOOR]
        ranked = merged[np.argsort(-picks.scores[merged], kind="stable")][:MAX_CANDIDATES]
        centres, strides = self._heads.locate(picks.cells[ranked])
        reach = self._distances[picks.cells[ranked]] * strides[:, None]
        kept = ranked[_suppress(np.hstack([centres - reach[:, :2], centres + reach[:, 2:]]), picks.queries[ranked])]
        return Picks(picks.cells[kept], picks.queries[kept], picks.scores[kept])

    def masks(self, cells: Ints) -> list[Mask]:
        centres, strides = self._heads.locate(cells)
        return [
            self._upsample(self._mask_logits(self._controllers[cell], centre, OFFSET_UNIT * stride))
            for cell, centre, stride in zip(cells, centres, strides, strict=True)
        ]

    def _mask_logits(self, controller: Floats, centre: Floats, unit: float) -> Floats:
        """The dynamic head. Its inputs are (centre - mask cell's centre) / unit, x first, and the mask features."""
        first, second, third, *biases = (controller[part] for part in _CONTROLLER_SLICES)
        first = first.reshape(MASK_CHANNELS, -1)
        slopes = first[:, :2] / unit
        hidden = np.column_stack([-slopes, first[:, 2:], biases[0] + slopes @ centre]) @ self._mask_inputs
        hidden = second.reshape(MASK_CHANNELS, -1) @ np.maximum(hidden, 0, out=hidden)
        hidden += biases[1][:, None]
        logits: Floats = third @ np.maximum(hidden, 0, out=hidden) + biases[2]
        return logits.reshape(self._shape)

    def _upsample(self, logits: Floats) -> Mask:
        """Only pixels beside a positive cell can be set, so only their box is computed."""
        positive = logits > 0
        if not positive.any():
            return EMPTY
        x0, (left, right, across) = _beside(np.flatnonzero(positive.any(axis=0)), self._x_taps)
        y0, (above, below, down) = _beside(np.flatnonzero(positive.any(axis=1)), self._y_taps)
        if not (len(across) and len(down)):  # the cells lie in the padding, or between the pixels of a tiny image
            return EMPTY
        band = logits[above[0] : below[-1] + 1]
        wide = band.take(left, axis=1) * (1 - across) + band.take(right, axis=1) * across
        rise, deficit = np.diff(wide, axis=0, append=wide[-1:]), -wide
        pixels = np.empty((len(down), len(across)), bool)
        step = max(1, STRIP_PIXELS // len(across))
        for strip in (slice(start, start + step) for start in range(0, len(down), step)):
            rows = above[strip] - above[0]
            gain = rise[rows]
            gain *= down[strip, None]
            np.greater(gain, deficit[rows], out=pixels[strip])
        return Mask.of(pixels, x0, y0)


Taps = tuple[Ints, Ints, Floats]


def mask_taps(pixels: int, input_pixels: int, cells: int) -> Taps:
    """For each pixel along one axis of the image: the mask cell before it, the one after, and the latter's weight."""
    position = (np.arange(pixels) + 0.5) * (input_pixels / pixels) - 0.5
    position = np.clip((position - MASK_ORIGIN) / STRIDES[0], 0, cells - 1)
    before = position.astype(np.intp)
    return before, np.minimum(before + 1, cells - 1), (position - before).astype(np.float32)


def grid_points(region: Mask, stride: int) -> Ints:
    """(n, 2) x and y of the centres of the image's `stride`-wide squares that lie on the region."""
    box = region.box
    x, y = (
        np.arange((stride // 2 - start) % stride, side, stride) for start, side in zip(box[:2], box.size, strict=True)
    )
    rows, columns = np.nonzero(region.bits[y[:, None], x >> 3] & (128 >> (x & 7)))
    return np.stack([x[columns] + box.x0, y[rows] + box.y0], axis=1)


def _beside(cells: Ints, taps: Taps) -> tuple[int, Taps]:
    """The first pixel and the taps of the span that reads from the first of these cells to the last."""
    span = slice(int(np.searchsorted(taps[1], cells[0])), int(np.searchsorted(taps[0], cells[-1], side="right")))
    return span.start, (taps[0][span], taps[1][span], taps[2][span])


def _sigmoid(logits: Floats) -> Floats:
    odds_against: Floats = np.exp(-np.maximum(logits, -80))  # float32 overflows at exp(89)
    return 1 / (1 + odds_against)


def _suppress(boxes: Floats, groups: Ints) -> list[int]:
    """Greedy NMS within each group, on (n, 4) boxes in order of rank."""
    x0, y0, x1, y1 = np.ascontiguousarray(boxes.T)
    areas = (x1 - x0) * (y1 - y0)
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < MAX_INSTANCES and alive.any():
        kept.append(best := int(alive.argmax()))
        width = np.maximum(np.minimum(x1, x1[best]) - np.maximum(x0, x0[best]), 0)
        common = width * np.maximum(np.minimum(y1, y1[best]) - np.maximum(y0, y0[best]), 0)
        alive &= (common <= NMS_IOU * (areas + areas[best] - common)) | (groups != groups[best])
        alive[best] = False
    return kept
