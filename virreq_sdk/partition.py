"""The step that all families share: upsample coarse score maps, and give each pixel to the highest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from virreq_sdk.arrays import Floats, Ints
from virreq_sdk.geometry import NO_BOX, Box
from virreq_sdk.masks import Mask

OTHERS = -1
TILE_CELLS = 64  # a tile spans about this many cells, so that few labels meet in it
TILE_PIXELS = (160, 256)  # bounds on its side: Python's overhead below, the CPU's cache above


@dataclass(frozen=True)
class Scores:
    """Coarse logits, stretched evenly over a window of the image."""

    maps: Floats  # (n, rows, columns) float32
    labels: tuple[int, ...]  # for each map, an index into the request's labels or OTHERS; losers may be left out
    window: Box


def partition(scores: Scores, within: Mask) -> dict[int, Mask]:
    """Each label's non-empty share of `within`, which lies inside the window.

    Maps are read bilinearly at pixel centres, clamped at the borders. The first map wins a tie.
    """
    maps, window = scores.maps, scores.window
    rows, columns = bilinear_taps(window.height, maps.shape[1]), bilinear_taps(window.width, maps.shape[2])
    area = within.box & window
    coarse = argmax(maps)
    winner = np.empty(area.shape, np.uint8 if len(maps) < 256 else np.uint16)
    boxes = [NO_BOX] * len(maps)
    side = int(np.clip(TILE_CELLS * window.width // maps.shape[2], *TILE_PIXELS))
    for tile in _tiles(area, side):
        ys, xs = tile.slices(window)
        y_taps, x_taps = [tap[ys] for tap in rows], [tap[xs] for tap in columns]
        cells = slice(y_taps[0][0], y_taps[1][-1] + 1), slice(x_taps[0][0], x_taps[1][-1] + 1)
        rivals = _contenders(maps[:, cells[0], cells[1]], coarse[cells])
        if len(rivals) == 1:
            winner[tile.slices(area)] = rivals[0]
        else:
            wide = _blend(maps[rivals, cells[0], cells[1]], x_taps, axis=2)
            winner[tile.slices(area)] = rivals.astype(winner.dtype).take(argmax(_blend(wide, y_taps, axis=1)))
        for index in rivals:
            boxes[index] |= tile
    masks = {
        label: Mask.of((winner[box.slices(area)] == index) & within.pixels(box), box.x0, box.y0)
        for index, (label, box) in enumerate(zip(scores.labels, boxes, strict=True))
        if box.area and label != OTHERS
    }
    return {label: mask for label, mask in masks.items() if mask}


def argmax(maps: Floats) -> Ints:
    """`maps.argmax(0)`, several times faster: NumPy's walks across the first axis element by element."""
    ranks = np.arange(len(maps), 0, -1, dtype=np.uint8 if len(maps) < 256 else np.uint16)
    best: Ints = len(maps) - ((maps == maps.max(axis=0)) * ranks[:, None, None]).max(axis=0)
    return best


def bilinear_taps(pixels: int, cells: int) -> tuple[Ints, Ints, Floats]:
    """For each pixel along one axis: the cell before it, the cell after it, and the weight of the latter."""
    position = np.clip((np.arange(pixels) + 0.5) * (cells / pixels) - 0.5, 0, cells - 1)
    before = position.astype(np.intp)
    return before, np.minimum(before + 1, cells - 1), (position - before).astype(np.float32)


def _blend(maps: Floats, taps: list[Ints | Floats], axis: int) -> Floats:
    before, after = (maps.take((tap - taps[0][0]).astype(np.intp), axis) for tap in taps[:2])
    after -= before
    after *= taps[2] if axis == 2 else taps[2][:, None]
    after += before
    blended: Floats = after
    return blended


def _contenders(maps: Floats, winners: Ints) -> Ints:
    """The maps that can win between these cells. One that the leader beats on every cell cannot."""
    leader = winners[winners.shape[0] // 2, winners.shape[1] // 2]
    if (winners == leader).all():
        return np.array([leader])
    return np.flatnonzero((maps >= maps[leader]).any(axis=(1, 2)))


def _tiles(area: Box, side: int) -> Iterator[Box]:
    for y in range(area.y0, area.y1, side):
        for x in range(area.x0, area.x1, side):
            yield Box(x, y, x + side, y + side) & area
