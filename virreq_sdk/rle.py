"""Masks to and from COCO's run-length encoding.

pycocotools goes through an array of the image's size for each mask, and trusts its input. Here the work follows the
mask's box, and runs are checked first.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypedDict

import cv2
import numpy as np
from pycocotools import mask as coco

from virreq_sdk.arrays import Array, Ints
from virreq_sdk.errors import InputError
from virreq_sdk.geometry import NO_BOX, Box, Size, checked_size
from virreq_sdk.masks import EMPTY, Mask

MAX_LENGTH = 10_000_000  # of one mask's text or list; reading takes about 70 times that in bytes
MAX_BOX_PIXELS = 8_000_000_000  # of one image's masks together: a gigabyte, which a few bytes of runs could ask for

Counts = str | bytes | Sequence[int]


class Rle(TypedDict):
    size: list[int]  # height, width
    counts: str


def encode(mask: Mask, size: Size) -> Rle:
    width, height = size
    padded = np.pad(mask.bits, ((1, 1), (0, 0)))
    changes = padded[1:] ^ padded[:-1]  # between each pixel and the one above it, eight columns to a byte
    rows, octets = np.nonzero(changes)
    which, bit = np.nonzero(np.unpackbits(changes[rows, octets][:, None], axis=1))
    places = (octets[which] * 8 + bit + mask.box.x0) * height + rows[which] + mask.box.y0
    flips, repeats = np.unique(places, return_counts=True)
    flips = flips[(repeats == 1) & (flips < width * height)]  # a run that goes on in the next column flips twice
    runs = np.diff(flips, prepend=0, append=width * height)
    text = coco.frPyObjects({"size": [height, width], "counts": runs}, height, width)["counts"]
    _check_length(text)  # what is written must open again
    return {"size": [height, width], "counts": text.decode()}


def decode(counts: Counts, size: Size) -> Mask:
    """From the text form or the list of runs."""
    spans, height = _spans(counts, size), size[1]
    if not (box := _box(spans, height)).area:
        return EMPTY
    columns, rows = np.divmod(spans, height)
    flips = (columns - box.x0) * box.height + rows - box.y0 + np.array([0, 1])
    lengths = np.diff(flips.ravel(), prepend=0, append=box.area)
    by_column = np.repeat((np.arange(len(lengths)) % 2).astype(np.uint8), lengths).reshape(box.size)
    by_row: Array = cv2.transpose(by_column)
    return Mask(box, int(lengths[1::2].sum()), np.packbits(by_row, axis=1))


def check_cost(masks: Sequence[Counts], size: Size) -> None:
    """Refuse the masks of one image, before any is decoded, if they would take too much memory."""
    if len(masks) * size[0] * size[1] > MAX_BOX_PIXELS:
        for pixels in accumulate(_box(_spans(counts, size), size[1]).area for counts in masks):
            check_box_pixels(pixels)


def check_box_pixels(pixels: int) -> None:
    if pixels > MAX_BOX_PIXELS:
        raise InputError(f"the boxes of one image's masks hold at most {MAX_BOX_PIXELS:,} pixels together")


def _check_length(counts: Counts) -> None:
    if len(counts) > MAX_LENGTH:
        raise InputError(f"a run-length mask is at most {MAX_LENGTH:,} long: smooth it, or scale the image down")


def _spans(counts: Counts, size: Size) -> Ints:
    """(n, 2): the first and last pixel of each run of the mask, counted down the image's columns."""
    width, height = checked_size(size)
    _check_length(counts)
    runs = _runs(counts) if isinstance(counts, (str, bytes)) else np.asarray(counts)
    if runs.ndim != 1 or runs.dtype.kind not in "iuf" or (runs % 1).any():
        raise InputError("a run-length mask is damaged")
    if ((runs < 0) | (runs > width * height)).any() or runs.sum() != width * height:
        raise InputError(f"a run-length mask does not fit its {width}x{height} image")
    spans: Ints = np.cumsum(runs, dtype=np.int64)[: len(runs) // 2 * 2].reshape(-1, 2) - np.array([0, 1])
    return spans[spans[:, 0] <= spans[:, 1]]


def _box(spans: Ints, height: int) -> Box:
    if not spans.size:
        return NO_BOX
    columns, rows = np.divmod(spans, height)
    wraps = (columns[:, 0] != columns[:, 1]).any()
    top, bottom = (0, height) if wraps else (int(rows.min()), int(rows.max()) + 1)
    return Box(int(columns[0, 0]), top, int(columns[-1, 1]) + 1, bottom)


def _runs(text: str | bytes) -> Ints:
    """Each value is 5-bit groups, lowest first; 32 marks that more follow, and 16 in the last is the sign."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    codes = np.frombuffer(data, np.uint8).astype(np.int64) - 48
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
