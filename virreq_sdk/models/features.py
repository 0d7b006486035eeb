"""The default Type-I family's features of one window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from virreq_sdk.arrays import Array, Floats
from virreq_sdk.geometry import Size
from virreq_sdk.texts import unit

FOLDS = 640
TEACHABLE_VERSION = 1  # of `Features.teachable`, which stored lessons are sums of


@dataclass(frozen=True)
class Features:
    """Unit vectors for the cells of a window, row by row."""

    sharp: Floats  # (cells, width) CLIP, averaged over the cells that DINOv2 finds very alike
    smooth: Floats  # (cells, width) the same over a wider circle
    dino: Floats  # (cells, 384)
    whole: Floats  # (width,) CLIP's embedding of the whole window

    @classmethod
    def blended(cls, views: Sequence[tuple["Features", Size]], cells: Size) -> "Features":
        """The mean of several views of a window, each with its (columns, rows), on one grid."""

        def blend(name: str) -> Floats:
            resized = [
                _filtered(getattr(view, name), size, lambda maps: cv2.resize(maps, cells)) for view, size in views
            ]
            return unit(np.sum(resized, axis=0))

        return cls(
            blend("sharp"), blend("smooth"), blend("dino"), unit(np.sum([view.whole for view, _ in views], axis=0))
        )

    def mirrored(self, cells: Size) -> "Features":
        order = np.arange(len(self.dino)).reshape(cells[::-1])[:, ::-1].ravel()
        return Features(self.sharp[order], self.smooth[order], self.dino[order], self.whole)

    def teachable(self, cells: Size, typical: Floats) -> Floats:
        """What teaching fits a linear function of: each cell, its surroundings, and folds that let the function bend.

        Each part is about zero on average, with the help of a `typical` CLIP vector, and there is no constant. So what
        is taught fades on cells that are unlike all the examples.
        """
        around = _filtered(self.dino, cells, lambda maps: cv2.blur(maps, (5, 5)))
        folds = (np.abs(self.dino @ _fold_directions()) - (2 / np.pi) ** 0.5) * (1.5 / FOLDS**0.5)
        return np.hstack([self.dino, 0.7 * (self.sharp - typical), 0.8 * around, folds])


@cache
def _fold_directions() -> Floats:
    # NumPy promises never to change this generator, so stored lessons stay valid.
    return np.random.RandomState(0).standard_normal((384, FOLDS)).astype(np.float32)


def _filtered(vectors: Floats, cells: Size, operation: Callable[[Array], Array]) -> Floats:
    """Apply an OpenCV operation, which takes at most 128 channels, to (cells, channels) as an image."""
    maps = vectors.reshape(cells[1], cells[0], -1)
    done = [operation(np.ascontiguousarray(part)) for part in np.split(maps, maps.shape[2] // 128, axis=2)]
    return np.concatenate(done, axis=2).reshape(-1, maps.shape[2])
