"""The host's side of common.cu: taps go to the device, and masks come back as packed bits, cut to their boxes."""

import numpy as np

from virreq_sdk.arrays import Array, Floats, Ints
from virreq_sdk.cuda.device import DeviceTensor, Work, blocks
from virreq_sdk.geometry import Box, Point
from virreq_sdk.masks import EMPTY, Mask

TAP = np.dtype([("before", np.int32), ("after", np.int32), ("weight", np.float32)])
EXTENT = np.dtype([(name, np.uint32) for name in ("area", "not_left", "not_top", "right", "bottom")])
CROP = np.dtype([("offset", np.int64), *((name, np.int32) for name in ("mask", "x", "y", "width", "height", "row"))])


def tap_table(taps: tuple[Ints, Ints, Floats]) -> Array:
    table = np.empty(len(taps[0]), TAP)
    table["before"], table["after"], table["weight"] = taps
    return table


def fetch_masks(work: Work, extents: Array, kernel: str, *source: int, origin: Point = (0, 0)) -> list[Mask]:
    """The mask of each extent, packed by a kernel from its `source` arguments. One with no area is not fetched."""
    crops, total, largest = [], 0, 0
    for index, (area, not_left, not_top, right, bottom) in enumerate(extents.tolist()):
        if area:
            x, y = not_left ^ 0xFFFFFFFF, not_top ^ 0xFFFFFFFF
            row = blocks(right - x, 8)
            crops.append((total, index, x, y, right - x, bottom - y, row))
            total, largest = total + row * (bottom - y), max(largest, row * (bottom - y))
    masks = [EMPTY] * len(extents)
    if not crops:
        return masks

    (table,), packed = work.upload(np.array(crops, CROP)), work.empty((total,), np.dtype(np.uint8))
    work.launch(kernel, (blocks(largest), len(crops)), table.pointer, packed.pointer, *source)
    bits, areas = work.download(packed), extents["area"].tolist()
    for offset, index, x, y, width, height, row in crops:
        box = Box(origin[0] + x, origin[1] + y, origin[0] + x + width, origin[1] + y + height)
        masks[index] = Mask(box, areas[index], bits[offset : offset + row * height].reshape(height, row).copy())
    return masks


def new_extents(work: Work, count: int, spare_bytes: int = 0) -> tuple[DeviceTensor, int]:
    """Empty extents, and the address of further zeros, which one call clears with them. They last as long as `work`."""
    pointer = work.scratch(spare_bytes + count * EXTENT.itemsize, zeroed=True)
    return DeviceTensor(work.gpu, pointer + spare_bytes, (count,), EXTENT, None), pointer
