"""The launcher of partition.cu."""

import numpy as np

from virreq_sdk.cuda.compiler import STRIP_ROWS
from virreq_sdk.cuda.device import Gpu, blocks
from virreq_sdk.cuda.masks import fetch_masks, new_extents, tap_table
from virreq_sdk.masks import Mask
from virreq_sdk.partition import OTHERS, Scores, bilinear_taps


def partition(gpu: Gpu, scores: Scores, within: Mask) -> dict[int, Mask]:
    """See `virreq_sdk.partition.partition`. The only full-size map holds each pixel's winner."""
    window = scores.window
    if within.box & window != within.box:
        within &= Mask.full(window)
    if not within:
        return {}
    area, (count, rows, columns) = within.box, scores.maps.shape
    ys, xs = area.slices(window)
    with gpu.work() as work:
        maps, x_taps, y_taps, parent = work.upload(
            np.asarray(scores.maps, np.float32),
            tap_table(bilinear_taps(window.width, columns))[xs],
            tap_table(bilinear_taps(window.height, rows))[ys],
            within.bits,
        )
        winners, (extents, _) = work.scratch(2 * area.area), new_extents(work, count)
        work.launch(
            "find_winners",
            (blocks(area.width), blocks(area.height, STRIP_ROWS)),
            *(maps.pointer, count, rows, columns, x_taps.pointer, y_taps.pointer),
            *(parent.pointer, area.width, area.height, winners, extents.pointer),
        )
        found = work.download(extents)
        found["area"][np.equal(scores.labels, OTHERS)] = 0
        masks = fetch_masks(work, found, "pack_winners", winners, area.width, origin=(area.x0, area.y0))
    return {label: mask for label, mask in zip(scores.labels, masks, strict=True) if mask}
