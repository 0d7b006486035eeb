"""Fits how the default Type-II family picks among SAM's masks, and scores what it picked."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from virreq_export.calibration.fitting import choice, fit, log_odds, table
from virreq_sdk.arrays import Bools, Floats
from virreq_sdk.labels import Label
from virreq_sdk.masks import Mask, deepest_point
from virreq_sdk.models.formula import Cues, Formula
from virreq_sdk.models.mask_cues import areas
from virreq_sdk.models.sam2 import GRID, Offer, Sam2
from virreq_sdk.responder import ModelResponder
from virreq_sdk.tree import Node, Prompt, Scene

UNLABELLED = [
    *("iou", "iou_drop", "stability", "area", "relative_area", "agreement", "like_first", "raggedness", "centrality"),
    *("mask_0", "mask_1", "mask_2"),
]
LABELLED = [*UNLABELLED, "evidence", "inside", "around", "piece_iou"]
QUALITY = [*LABELLED, "in_region", "in_rest", "depth"]
MIN_AREA = 400
SHARPNESS = 12  # of the choice that is taught, for a difference in IoU

Outcome = tuple[Cues, Floats]  # an offer's cues, and the true IoU of each of its masks


def clicks(responder: ModelResponder, scene: Scene, rng: np.random.Generator) -> Iterator[Outcome]:
    """Click each instance or part twice: at its deepest point, and anywhere well inside it."""
    sam, handle = responder.type2, responder.instance_features()
    assert isinstance(sam, Sam2)
    for node in scene.walk():
        is_part = len(node.path) > 1
        if node.area < MIN_AREA or not (is_part or node.kind == "instance"):
            continue
        pixels = node.shape.pixels()
        deepest, depth = deepest_point(pixels)
        inner = np.argwhere(cv2.distanceTransform(np.pad(pixels, 1).view(np.uint8), cv2.DIST_L2, 3) >= depth / 3) - 1
        # A part is named inside its parent once, and once in the whole scene.
        owners = (node.parent or scene) if is_part else scene, scene
        for (x, y), owner in zip((deepest, rng.choice(inner)[::-1]), owners, strict=True):
            prompt = Prompt(include=((node.box.x0 + int(x), node.box.y0 + int(y)),))
            offer = sam.offer(handle, prompt, sam.evidence(handle, responder.target(owner, Label(node.label))))
            truth = _piece(node, pixels, x, y) if is_part else node.shape
            yield offer.cues, _ious(offer, _on_grid(truth, scene))


def discoveries(responder: ModelResponder, truth: Scene, names: Sequence[str]) -> Iterator[Outcome]:
    """Explore the regions that the model finds. A mask's IoU is with the true instance that it fits best."""
    sam, handle, scene = responder.type2, responder.instance_features(), Scene(truth.box.size)
    assert isinstance(sam, Sam2)
    for name, region in responder.decompose(scene, list(map(Label, names)), others=True).items():
        wanted = [_on_grid(node.shape, truth) for node in truth.find(name, "instance")]
        for offer, _, _ in sam.explore(handle, responder.target(scene, Label(name)), region.shape):
            yield offer.cues, np.max([np.zeros(4), *(_ious(offer, each) for each in wanted)], axis=0)


def fit_choosers(outcomes: Sequence[Outcome]) -> dict[str, Formula]:
    odds = np.exp(SHARPNESS * np.stack([ious for _, ious in outcomes]))
    targets, weights = odds / odds.sum(axis=1, keepdims=True), np.array([np.ptp(ious) + 0.05 for _, ious in outcomes])
    return {
        kind: fit(names, np.stack([table(cues, names) for cues, _ in outcomes]), targets, weights, choice, 12, 4e-3)
        for kind, names in (("unlabelled", UNLABELLED), ("labelled", LABELLED))
    }


def fit_quality(outcomes: Sequence[Outcome]) -> Formula:
    inputs = np.concatenate([table(cues, QUALITY) for cues, _ in outcomes])
    targets = np.concatenate([ious > 0.5 for _, ious in outcomes]).astype(np.float32)
    return fit(QUALITY, inputs, targets, np.ones(len(inputs)), log_odds, 12, 2e-3)


def _piece(node: Node, pixels: Bools, x: int, y: int) -> Mask:
    """Parts are labelled as regions, so the connected piece under the click stands for the instance."""
    pieces = cv2.connectedComponents(pixels.view(np.uint8))[1]
    return Mask.of(pieces == pieces[y, x], node.box.x0, node.box.y0)


def _on_grid(mask: Mask, scene: Scene) -> Bools:
    return mask.coverage(scene.box, (GRID, GRID)) > 0.5


def _ious(offer: Offer, truth: Bools) -> Floats:
    masks = offer.logits > 0
    return areas(masks & truth) / (areas(masks | truth) + 1e-6)
