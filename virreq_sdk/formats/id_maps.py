"""Images whose pixels are ids."""

from pathlib import Path

import numpy as np

from virreq_sdk import rle
from virreq_sdk.arrays import Array, Ints
from virreq_sdk.errors import InputError
from virreq_sdk.formats.dataset import naming
from virreq_sdk.geometry import Size
from virreq_sdk.images import open_image
from virreq_sdk.masks import Mask


def read_ids(path: Path, size: Size | None = None, packed: bool = False) -> Ints:
    """(height, width) ids: grey values or palette indices, or with `packed`, R + 256 G + 65536 B."""
    with naming(path), open_image(path) as image:
        if size and image.size != size:
            raise InputError(f"it is {image.width}x{image.height}, but its image is {size[0]}x{size[1]}")
        pixels: Array = np.asarray(image.convert("RGBX") if packed else image)
        if packed:
            pixels = pixels.view("<u4")[..., 0] & 0xFFFFFF
        if pixels.ndim == 3:
            if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
                raise InputError("it holds colours, not class ids: save it as a grey or palette image")
            pixels = pixels[..., 0]
        return pixels.astype(np.uint8) if pixels.dtype == bool else pixels


def masks_of(ids: Ints) -> dict[int, Mask]:
    """The mask of each id. Boxes come from the rows' runs, so that an id costs only as much as its box."""
    starts = np.ones(ids.shape, bool)
    np.not_equal(ids[:, 1:], ids[:, :-1], out=starts[:, 1:])
    rows, lefts = np.divmod(np.flatnonzero(starts), ids.shape[1])
    rights = np.roll(lefts, -1)
    rights[rights == 0] = ids.shape[1]
    order = np.argsort(ids[rows, lefts])
    values, firsts = np.unique(ids[rows, lefts][order], return_index=True)
    x0, y0 = (np.minimum.reduceat(edge[order], firsts) for edge in (lefts, rows))
    x1, y1 = (np.maximum.reduceat(edge[order], firsts) for edge in (rights, rows + 1))
    rle.check_box_pixels(int((x1 - x0) @ (y1 - y0)))
    return {
        value: Mask.of(ids[top:bottom, left:right] == value, left, top)
        for value, left, top, right, bottom in zip(*(each.tolist() for each in (values, x0, y0, x1, y1)), strict=True)
    }


def size_of(ids: Array) -> Size:
    return ids.shape[1], ids.shape[0]
