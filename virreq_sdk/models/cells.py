"""What the Type-I families share that score one grid of cells over the whole image."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from virreq_sdk.arrays import Floats
from virreq_sdk.geometry import Box, Size
from virreq_sdk.partition import OTHERS, Scores, argmax
from virreq_sdk.sizing import MIN_SIDE, SIDE_MULTIPLE, Sizing


def stretched(sizing: Sizing, size: Size) -> Size:
    """The scaled size, at the nearest sides that a network takes."""
    width, height = (max(MIN_SIDE, round(side / SIDE_MULTIPLE) * SIDE_MULTIPLE) for side in sizing.scaled(size))
    return width, height


def around(box: Box, image: Box, grid: Box) -> tuple[Box, Box]:
    """The cells that the pixels of a box read, and the window of the image that they cover."""
    across, down = (pixels / cells for pixels, cells in zip(image.size, grid.size, strict=True))
    inner = Box(int(box.x0 / across), int(box.y0 / down), math.ceil(box.x1 / across), math.ceil(box.y1 / down))
    cells = inner.grown(1, 1) & grid
    return cells, Box(*(round(edge * scale) for edge, scale in zip(cells, (across, down) * 2, strict=True)))


def leading_scores(
    others: Floats | None, count: int, maps_of: Callable[[slice], Iterable[Floats]], batch: int, window: Box
) -> Scores:
    """The maps of so many labels, a batch at a time. Memory stays bounded, since few of many labels lead anywhere."""
    labels, maps = ([], []) if others is None else ([OTHERS], [others])
    for start in range(0, count, batch):
        if start:
            leaders = np.union1d(argmax(np.stack(maps)), [0])
            labels, maps = [labels[index] for index in leaders], [maps[index].copy() for index in leaders]
        labels += range(start, min(start + batch, count))
        maps.extend(maps_of(slice(start, start + batch)))
    return Scores(np.stack(maps), tuple(labels), window)
