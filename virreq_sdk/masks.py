"""Binary masks, stored as bits and cropped to their box, so that work and memory follow the object's size."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_

import cv2
import numpy as np
from numpy.typing import ArrayLike

from virreq_sdk.arrays import Bools, Floats, Pixels
from virreq_sdk.errors import InputError
from virreq_sdk.geometry import NO_BOX, Box, Point, Size

CELL_SAMPLES = 16  # along a side of a cell, at least: more pixels would hardly change its share


@dataclass(frozen=True, eq=False)
class Mask:
    """An immutable set of pixels. `&`, `|` and `-` work as on sets, and an empty mask is false."""

    box: Box  # tight
    area: int
    bits: Pixels  # the box's rows, packed

    @classmethod
    def of(cls, pixels: Bools, x: int = 0, y: int = 0) -> "Mask":
        """From a bool array whose top left corner lies at (x, y) in the image."""
        rows = np.flatnonzero(pixels.any(axis=1))
        if not rows.size:
            return EMPTY
        top, bottom = int(rows[0]), int(rows[-1]) + 1
        columns = np.flatnonzero(pixels[top:bottom].any(axis=0))
        left, right = int(columns[0]), int(columns[-1]) + 1
        tight = pixels[top:bottom, left:right]
        box = Box(*map(int, (x + left, y + top, x + right, y + bottom)))
        return cls(box, int(np.count_nonzero(tight)), np.packbits(tight, axis=1))

    @classmethod
    def full(cls, box: Box) -> "Mask":
        row = np.packbits(np.ones(box.width, bool))
        return cls(box, box.area, np.broadcast_to(row, (box.height, len(row))))

    @classmethod
    def union(cls, masks: Iterable["Mask"]) -> "Mask":
        masks = list(masks)
        box = reduce(or_, (mask.box for mask in masks), NO_BOX)
        canvas = np.zeros(box.shape, bool)
        for mask in filter(None, masks):
            canvas[mask.box.slices(box)] |= mask.pixels()
        return cls.of(canvas, box.x0, box.y0)

    def pixels(self, window: Box | None = None) -> Bools:
        """A new bool array of a window of the image, by default the mask's own box."""
        window = window or self.box
        if not (common := self.box & window).area:
            return np.zeros(window.shape, bool)
        rows, columns = common.slices(self.box)
        unpacked = np.unpackbits(self.bits[rows, columns.start // 8 :], axis=1, count=columns.start % 8 + common.width)
        part = unpacked.view(bool)[:, columns.start % 8 :]
        if common == window:
            return np.ascontiguousarray(part)
        canvas = np.zeros(window.shape, bool)
        canvas[common.slices(window)] = part
        return canvas

    def coverage(self, window: Box, size: Size) -> Floats:
        """The share of each cell that the mask covers, on a grid of `size` laid over the window."""
        if self.fills(window):
            return np.ones(size[::-1], np.float32)
        step = max(1, min(window.width // size[0], window.height // size[1]) // CELL_SAMPLES)
        sample = self.pixels(window)[step // 2 :: step, step // 2 :: step]
        shares = cv2.resize(sample.view(np.uint8) * np.uint8(255), size, interpolation=cv2.INTER_AREA)
        return shares.astype(np.float32) / 255

    def fills(self, box: Box) -> bool:
        """Whether this is a full rectangle around the box, as a scene's mask is."""
        return self.area == self.box.area and self.box & box == box

    def holds(self, point: Point) -> bool:
        x, y = point
        return bool(self.pixels(Box(x, y, x + 1, y + 1))[0, 0])

    def overlap(self, other: "Mask") -> int:
        """The number of pixels in both."""
        common = self.box & other.box
        return int(np.count_nonzero(self.pixels(common) & other.pixels(common))) if common.area else 0

    def __and__(self, other: "Mask") -> "Mask":
        if other.fills(self.box):
            return self
        common = self.box & other.box
        return Mask.of(self.pixels(common) & other.pixels(common), common.x0, common.y0)

    def __or__(self, other: "Mask") -> "Mask":
        return Mask.union([self, other])

    def __sub__(self, other: "Mask") -> "Mask":
        if not self.overlap(other):
            return self
        return Mask.of(self.pixels() & ~other.pixels(self.box), self.box.x0, self.box.y0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self.box == other.box and np.array_equal(self.bits, other.bits)

    def __bool__(self) -> bool:
        return self.area > 0


EMPTY = Mask(NO_BOX, 0, np.zeros((0, 0), np.uint8))


def checked_mask(mask: Mask | ArrayLike, image: Box) -> Mask:
    """A user's mask: bool, or numbers that are 0 and one other whole value, such as 1 or 255."""
    if isinstance(mask, Mask):
        if mask.box & image != mask.box:
            raise InputError(f"the mask reaches outside the {image.width}x{image.height} image")
        return mask
    array = np.asarray(mask)
    if array.shape != image.shape:
        raise InputError(f"the mask has shape {array.shape}, but the image's (height, width) is {image.shape}")
    if array.dtype.kind not in "buif":
        raise InputError(f"the mask has dtype {array.dtype}: pass a bool array")
    pixels = array != 0
    if array.dtype != bool and (array.max() % 1 or (pixels & (array != array.max())).any() or array.min() < 0):
        raise InputError("the mask holds more than off and on: pass a bool array, such as `labels == 3` or `p > 0.5`")
    return Mask.of(pixels)


def deepest_point(pixels: Bools) -> tuple[Point, float]:
    """The (x, y) of the set pixel that lies furthest from the outline, and that distance."""
    depth = cv2.distanceTransform(np.pad(pixels, 1).view(np.uint8), cv2.DIST_L2, 3)
    _, distance, _, (x, y) = cv2.minMaxLoc(depth)
    return (x - 1, y - 1), distance
