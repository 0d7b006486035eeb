"""Masks to and from COCO's run-length encoding.

pycocotools goes through an array of the image's size for each mask, and trusts its input. Here the work follows the
mask's box, and runs are checked first.
"""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from pycocotools import mask as coco

from virreq_sdk.arrays import Ints
from virreq_sdk.errors import InputError
from virreq_sdk.geometry import Size
from virreq_sdk.masks import EMPTY, Mask


class Rle(TypedDict):
    size: list[int]  # height, width
    counts: str


def encode(mask: Mask, size: Size) -> Rle:
    width, height = size
    columns, rows = np.nonzero(np.diff(mask.pixels().T, axis=1, prepend=False, append=False))
    flips, repeats = np.unique((columns + mask.box.x0) * height + rows + mask.box.y0, return_counts=True)
    flips = flips[(repeats == 1) & (flips < width * height)]  # a run that goes on in the next column flips twice
    runs = np.diff(flips, prepend=0, append=width * height)
    text = coco.frPyObjects({"size": [height, width], "counts": runs}, height, width)["counts"]
    return {"size": [height, width], "counts": text.decode()}


def decode(counts: str | Sequence[int], size: Size) -> Mask:
    """From the text form or the list of runs."""
    width, height = size
    runs = _runs(counts) if isinstance(counts, str) else np.asarray(counts, np.int64)
    if ((runs < 0) | (runs > width * height)).any() or runs.sum() != width * height:
        raise InputError(f"a run-length mask does not fit its {width}x{height} image")
    flips = np.cumsum(runs)[: len(runs) // 2 * 2]
    if not flips.size or flips[0] == flips[-1]:
        return EMPTY
    left, right = int(flips[0]) // height, -(-int(flips[-1]) // height)
    lengths = np.diff(flips, prepend=left * height, append=right * height)
    return Mask.of(np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, height).T, x=left)


def _runs(text: str) -> Ints:
    """Each value is 5-bit groups, lowest first; 32 marks that more follow, and 16 in the last is the sign."""
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    if not ends.size or ends[-1] != len(codes) - 1 or lengths.max() > 7 or (codes >> 6).any():
        raise InputError("a run-length mask is damaged")
    starts = ends + 1 - lengths
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    runs: Ints = np.add.reduceat((codes & 31) << shifts, starts) - ((codes[ends] >> 4 & 1) << 5 * lengths)
    # From the fourth on, a value is the difference to the run two places before.
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs
