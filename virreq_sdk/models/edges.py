"""Moves the edges of coarse maps onto the edges of the image, with a guided filter (He, Sun and Tang, 2010)."""

import cv2
import numpy as np

from virreq_sdk.arrays import Array, Floats, Pixels

RADIUS = 5  # in half-size pixels
FLATNESS = 1e-3  # colour differences with less variance than this, on a scale of 0 to 1, are not edges


class Guide:
    """An image, with what the filter needs of it for every map. The filter is fitted at half its size."""

    def __init__(self, pixels: Pixels) -> None:
        self.size = pixels.shape[1], pixels.shape[0]
        self.colours = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) / 255
        self.half = self.size[0] // 2, self.size[1] // 2
        self.small = np.stack([cv2.resize(plane, self.half, interpolation=cv2.INTER_AREA) for plane in self.colours])
        self.mean = _blur(self.small)
        covariance = _blur(self.small[:, None] * self.small) - self.mean[:, None] * self.mean
        covariance += FLATNESS * np.eye(3, dtype=np.float32)[..., None, None]
        cofactors = np.cross(covariance[[1, 2, 0]], covariance[[2, 0, 1]], axis=1)
        self.inverse = cofactors / (cofactors[0] * covariance[0]).sum(axis=0)

    def snap(self, coarse: Floats) -> Floats:
        """A (rows, columns) map at the guide's size. Around each pixel, it becomes a linear function of colour."""
        values = cv2.resize(coarse, self.half)
        mean = _blur(values)
        slopes = (self.inverse * (_blur(self.small * values) - self.mean * mean)).sum(axis=1)
        snapped: Array = cv2.resize(_blur(mean - (slopes * self.mean).sum(axis=0)), self.size)
        for slope, colour in zip(_blur(slopes), self.colours, strict=True):
            cv2.accumulateProduct(cv2.resize(slope, self.size), colour, snapped)
        return snapped


def _blur(planes: Array) -> Floats:
    blurred = [cv2.blur(plane, (2 * RADIUS + 1,) * 2) for plane in planes.reshape(-1, *planes.shape[-2:])]
    return np.reshape(blurred, planes.shape)
