"""What is known of each of several masks that are offered for one click. Every cue has a value for each mask."""

from itertools import combinations

import cv2
import numpy as np

from virreq_sdk.arrays import Array, Bools, Floats
from virreq_sdk.geometry import Point
from virreq_sdk.models.formula import sigmoid

PLAUSIBLE = 0.25  # low enough that a collar or a belt does not cut a label's evidence in two


def areas(masks: Bools) -> Floats:
    return np.array([np.count_nonzero(mask) for mask in masks], np.float32)


def mean_inside(values: Array, masks: Bools) -> Floats:
    plane = values.astype(np.float32, copy=False)
    return np.array([cv2.mean(plane, mask.view(np.uint8))[0] for mask in masks], np.float32)


def piece_iou(masks: Bools, region: Bools, cell: Point) -> Floats:
    """With the connected piece of a region that holds a cell."""
    pieces = cv2.connectedComponents(region.view(np.uint8))[1]
    piece = pieces == pieces[cell[1], cell[0]]
    shared = areas(masks & piece)
    ious: Floats = shared / (areas(masks) + np.count_nonzero(piece) - shared)
    return ious


def shape_cues(logits: Floats, ious: Floats, cell: Point) -> dict[str, Floats]:
    masks = logits > 0
    sizes = areas(masks) + 1
    shared = np.diag(sizes - 1)
    for first, second in combinations(range(len(masks)), 2):
        shared[first, second] = shared[second, first] = np.count_nonzero(masks[first] & masks[second])
    overlaps = shared / (sizes + sizes[:, None] - shared)
    outlines = areas(masks[:, 1:] ^ masks[:, :-1]) + areas(masks[:, :, 1:] ^ masks[:, :, :-1]) + 1
    # At half size, since this is the costly one.
    depths = [
        cv2.distanceTransform(mask[::2, ::2].astype(np.uint8), cv2.DIST_L1, 3, dstType=cv2.CV_8U) for mask in masks
    ]
    return {
        "iou": ious,
        "iou_drop": ious - ious.max(),
        "stability": areas(logits > 1) / (areas(logits > -1) + 1),
        "area": np.log(sizes / masks[0].size),
        "relative_area": np.log(sizes / sizes.max()),
        "agreement": overlaps.mean(axis=0),
        "like_first": overlaps[0],
        "raggedness": np.log(outlines**2 / sizes),
        "centrality": np.array([depth[cell[1] // 2, cell[0] // 2] / max(1, depth.max()) for depth in depths]),
        **{f"mask_{index}": row for index, row in enumerate(np.eye(len(masks), dtype=np.float32))},
    }


def evidence_cues(masks: Bools, evidence: Floats, cell: Point) -> dict[str, Floats]:
    """A whole instance has its label inside it, and little of the label just outside."""
    # The user vouches for the label at the click, so the bar is lowered to what the evidence is there.
    level = float(evidence[cell[1], cell[0]])
    likely = sigmoid(evidence - min(0.0, level - 1))
    rims = np.array([cv2.dilate(mask.view(np.uint8), np.ones((13, 13), np.uint8)) > mask for mask in masks])
    return {
        "evidence": mean_inside(evidence, masks),
        "inside": mean_inside(likely, masks),
        "around": mean_inside(likely, rims),
        "piece_iou": piece_iou(masks, likely > PLAUSIBLE, cell),
    }
