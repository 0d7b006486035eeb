"""Moves the edges of coarse maps onto the edges of the image, with a guided filter (He, Sun and Tang, 2010)."""

from functools import cached_property

import cv2
import numpy as np

from virreq_sdk.arrays import Array, Floats, Pixels
from virreq_sdk.geometry import Size

RADIUS = 4  # in half-size pixels
FLATNESS = 1e-4  # colour differences with less variance than this, on a scale of 0 to 1, are not edges
PLAIN_STEP = 0.045  # neighbouring pixels of a plain area differ by less than this share of their brightness
PLAIN_CELLS = 6  # at least


class Guide:
    """An image, with what the filter needs of it for every map. The filter is fitted at half its size."""

    def __init__(self, pixels: Pixels, cells: Size) -> None:
        self.cells, self.size = cells, (pixels.shape[1], pixels.shape[0])
        self.colours = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) / 255
        self.half = self.size[0] // 2, self.size[1] // 2
        self.small = np.stack([cv2.resize(plane, self.half, interpolation=cv2.INTER_AREA) for plane in self.colours])
        self.mean = _blur(self.small)
        covariance = _blur(self.small[:, None] * self.small) - self.mean[:, None] * self.mean
        covariance += FLATNESS * np.eye(3, dtype=np.float32)[..., None, None]
        cofactors = np.cross(covariance[[1, 2, 0]], covariance[[2, 0, 1]], axis=1)
        self.inverse = cofactors / (cofactors[0] * covariance[0]).sum(axis=0)

    def level(self, shares: Floats) -> Floats:
        """Even (n, cells) shares out over each plain area. The networks fill a blank sky with what stands before it."""
        plains = self._plains
        levelled: Floats = shares * (1 - plains.sum(axis=0)) + (shares @ plains.T / plains.sum(axis=1)) @ plains
        return levelled

    @cached_property
    def _plains(self) -> Floats:
        """(areas, cells), 1 where a cell's middle lies in an area with no edge in it."""
        square = np.ones((2, 2), np.uint8)
        steps = np.max([cv2.morphologyEx(each, cv2.MORPH_GRADIENT, square) for each in np.log(self.small + 0.08)], 0)
        areas = cv2.connectedComponents((steps < PLAIN_STEP).view(np.uint8), connectivity=4, ltype=cv2.CV_16U)[1]
        areas = cv2.resize(areas, self.cells, interpolation=cv2.INTER_NEAREST_EXACT).ravel()
        large = 1 + np.flatnonzero(np.bincount(areas)[1:] >= PLAIN_CELLS)
        plains: Floats = (areas == large[:, None]).astype(np.float32)
        return plains

    def snap(self, coarse: Floats, passes: int) -> Floats:
        """(n, rows, columns) shares that add up to 1, at the guide's size. Each pass can move an edge further."""
        snapped = np.empty((len(coarse), *self.size[::-1]), np.float32)
        for shares, out in zip(coarse[1:], snapped[1:], strict=True):
            values: Array = cv2.resize(shares, self.half)
            for _ in range(passes - 1):
                slopes, offset = self._fit(values)
                values = np.einsum("cyx,cyx->yx", slopes, self.small) + offset
            slopes, offset = self._fit(values)
            cv2.resize(offset, self.size, out)
            for slope, colour in zip(slopes, self.colours, strict=True):
                cv2.accumulateProduct(cv2.resize(slope, self.size), colour, out)
        snapped[0] = 1 - snapped[1:].sum(axis=0)  # the filter is linear, so the first map is what the rest leave
        return snapped

    def _fit(self, values: Floats) -> tuple[Floats, Floats]:
        """Around each pixel, the linear function of colour that best matches the values."""
        mean = _blur(values)
        slopes = np.einsum("cdyx,dyx->cyx", self.inverse, _blur(self.small * values) - self.mean * mean)
        return _blur(slopes), _blur(mean - np.einsum("cyx,cyx->yx", slopes, self.mean))


def _blur(planes: Array) -> Floats:
    planes = np.ascontiguousarray(planes)
    blurred = np.empty_like(planes)
    for index in np.ndindex(planes.shape[:-2]):
        cv2.blur(planes[index], (2 * RADIUS + 1,) * 2, blurred[index])
    return blurred
