"""Masks to and from polygons, on COCO's grid: whole coordinates are the corners of pixels."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco

from virreq_sdk import rle
from virreq_sdk.arrays import Array, Ints
from virreq_sdk.errors import InputError
from virreq_sdk.geometry import Size
from virreq_sdk.masks import Mask

MAX_OUTLINE = 4_000_000  # pixels around one mask; pycocotools takes 80 bytes for each, and crashes without them


def run_lengths(polygons: Iterable[ArrayLike], size: Size) -> rle.Counts:
    """The union of polygons, each x, y, x, y, ..., filled as pycocotools fills them."""
    outlines = [np.asarray(polygon, float).ravel() for polygon in polygons]
    # pycocotools walks along every edge, also far outside the image.
    if any(len(outline) % 2 or not (np.abs(outline) <= 100 * max(size)).all() for outline in outlines):
        raise InputError("a polygon has an odd number of coordinates, or lies far outside its image")
    if not (drawn := [outline for outline in outlines if len(outline) >= 6]):
        return [size[0] * size[1]]
    if sum(np.abs(outline - np.roll(outline, 2)).sum() for outline in drawn) > MAX_OUTLINE:
        raise InputError(f"the polygons of a mask are at most {MAX_OUTLINE:,} pixels long: store it as run lengths")
    counts: bytes = coco.merge(coco.frPyObjects([outline.tolist() for outline in drawn], size[1], size[0]))["counts"]
    return counts


def trace(mask: Mask, tolerance: float = 0) -> list[Ints]:
    """One (n, 2) polygon for each piece, with its holes joined in. Without `tolerance`, they fill to the mask."""
    # OpenCV follows the centres of the outermost pixels. At twice the size, those round to the true corners.
    doubled = mask.pixels().view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, links = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    pieces: dict[int, list[Ints]] = {}
    for index, contour in enumerate(contours):
        ring: Array = ((contour[:, 0] + 1) // 2 + mask.box[:2]).astype(np.int32)
        ring = ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)]
        if tolerance and len(simpler := cv2.approxPolyDP(ring, tolerance, closed=True)) >= 3:
            ring = simpler[:, 0]
        outer = int(links[0, index, 3])
        rings = pieces.setdefault(index if outer < 0 else outer, [])
        rings.insert(0 if outer < 0 else len(rings), ring)
    return [join(rings) for rings in pieces.values()]


def join(rings: Sequence[Ints]) -> Ints:
    """One polygon that reaches every ring from the first, there and back along a seam of no width."""
    first, *others = rings
    detours: dict[int, list[Ints]] = {}
    for ring in others:
        at = int(np.abs(first - ring[0]).sum(axis=1).argmin())
        detours.setdefault(at + 1, []).extend([ring, ring[:1], first[at : at + 1]])
    cuts = sorted(detours)
    stretches = zip(np.split(first, cuts), [*(detours[cut] for cut in cuts), []], strict=True)
    return np.concatenate([points for stretch, detour in stretches for points in (stretch, *detour)])
