"""Overlapping masks on one map of ids."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from virreq_sdk.arrays import Array
from virreq_sdk.masks import Mask


def paint(canvas: Array, masks: Iterable[tuple[int, Mask]], losses: Counter[str]) -> None:
    """The smaller of two masks keeps a shared pixel."""
    taken = np.zeros(canvas.shape, bool)
    for value, mask in sorted(masks, key=lambda pair: -pair[1].area):
        place, pixels = mask.box.slices(), mask.pixels()
        lost = np.count_nonzero(taken[place] & pixels & (canvas[place] != value))
        losses["pixels in two masks went to the smaller"] += int(lost)
        canvas[place][pixels] = value
        taken[place] |= pixels
