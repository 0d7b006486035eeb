"""The refiner's training: true masks are spoilt as a coarse network would, and it learns to restore their outlines."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from virreq_sdk.arrays import Pixels
from virreq_sdk.formats.annotations import was_split
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.masks import Mask
from virreq_sdk.models.bpr import coverages, cut_patches, patch_boxes, redraw
from virreq_sdk.tree import Node, Scene
from virreq_training.augment import View
from virreq_training.bpr import Bpr, BprConfig
from virreq_training.recipe import BoundaryLoss
from virreq_training.task import Lexicon, Run, Task, Total

MIN_AREA = 256  # of a mask to learn from, in the image's pixels
MASKS = 3  # of one image in a step
MAX_CELL = 0.2  # of a spoilt mask, in sides of a square as large as the mask
BAND = 0.02  # of the image's diagonal: how far from an outline boundary IoU looks


class PatchTargets(NamedTuple):
    coarse: Tensor  # (patches, side, side) uint8
    truth: Tensor  # (patches, side, side) uint8
    boxes: Tensor  # (patches, 4), in the crop


class BoundaryTask(Task[PatchTargets]):
    """It reads no labels, so it learns from every instance, and every region that is not made of instances."""

    def __init__(self, config: BprConfig, settings: BoundaryLoss, knowledge: Knowledge) -> None:
        self.config, self.settings, self.knowledge, self.lexicon = config, settings, knowledge, Lexicon([])

    @property
    def wanted(self) -> str:
        return f"a mask of {MIN_AREA} pixels or more"

    def teaches(self, tree: Scene) -> bool:
        return bool(_outlined(tree))

    def suits(self, tree: Scene, view: View) -> bool:
        return any(view.mask(node.shape, 8) for node in _outlined(tree))

    def targets(self, tree: Scene, view: View, random: np.random.Generator) -> PatchTargets:
        config, frame, nodes = self.config, Box(0, 0, *view.window.size), _outlined(tree)
        seen = filter(None, (view.mask(nodes[index].shape) for index in random.permutation(len(nodes))))
        choices = []
        for _, true in zip(range(MASKS), seen, strict=False):
            coarse = spoilt(true, frame, self.settings.cells, random)
            choices += [(coarse, true, box) for box in patch_boxes(coarse, frame, config.patch, config.overlap)]
        masks = np.zeros((2, self.settings.patches, config.side, config.side), np.uint8)
        boxes = np.zeros((self.settings.patches, 4), np.int64)
        for index, choice in enumerate(np.resize(random.permutation(len(choices)), len(boxes) * bool(choices))):
            coarse, true, box = choices[choice]
            boxes[index], masks[:, index] = box, [coverages(mask, [box], config.side)[0] for mask in (coarse, true)]
        return PatchTargets(*map(torch.from_numpy, (*masks, boxes)))

    def inputs(self, pixels: Pixels, targets: PatchTargets) -> Pixels:
        """A view without an outline has empty boxes, which teach that an empty mask stays empty."""
        photo = Photo(pixels)
        boxes = [box if (box := Box(*corners)).area else photo.box for corners in targets.boxes.tolist()]
        return cut_patches(photo, boxes, targets.coarse.numpy())

    def forward(self, network: Bpr, images: Tensor, embeddings: Tensor) -> Tensor:
        logits: Tensor = network(images.flatten(0, 1))
        return logits

    def losses(self, outputs: Tensor, targets: Sequence[PatchTargets], total: Total) -> dict[str, Tensor]:
        truth = torch.cat([each.truth for each in targets]) / 255
        errors = binary_cross_entropy_with_logits(outputs, truth, reduction="sum")
        return {"mask": errors / total(outputs.new_tensor(truth.numel()))}

    def validate(self, run: Run, truths: Iterable[Scene]) -> dict[str, float]:
        """The SDK's refinement of spoilt masks."""
        scores = []
        for index, truth in enumerate(truths):
            assert truth.photo
            random = np.random.default_rng(index)
            for node in _outlined(truth):
                coarse = spoilt(node.shape, truth.box, self.settings.cells, random)
                refined = redraw(truth.photo, coarse, self.config, lambda patches: run(patches).cpu().numpy())
                scores.append([boundary_iou(mask, node.shape, truth.box) for mask in (coarse, refined)])
        means = 100 * np.mean(scores, axis=0) if scores else []
        return dict(zip(("boundary IoU spoilt", "boundary IoU refined"), map(float, means), strict=False))


def spoilt(mask: Mask, frame: Box, cells: tuple[float, float], random: np.random.Generator) -> Mask:
    """As drawn on a coarse grid, whose cells are so many pixels wide, by a network that is off by about a cell."""
    cell = max(1, min(random.uniform(min(cells), max(cells)), MAX_CELL * math.sqrt(mask.area)))
    window = mask.box.grown(math.ceil(3 * cell), math.ceil(3 * cell)) & frame
    columns, rows = (max(2, round(side / cell)) for side in window.size)
    drift = cv2.GaussianBlur(random.standard_normal((rows, columns, 2), np.float32), (0, 0), 1.5)
    places = np.indices((rows, columns), np.float32)[::-1].transpose(1, 2, 0) + drift * random.uniform(0, 5)
    shares = cv2.GaussianBlur(mask.coverage(window, (columns, rows)), (0, 0), random.uniform(0.3, 1))
    shares = cv2.remap(shares, places[..., 0], places[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    pixels = cv2.resize(shares, window.size, interpolation=cv2.INTER_CUBIC) > random.uniform(0.3, 0.65)
    return Mask.of(pixels, window.x0, window.y0)


def boundary_iou(first: Mask, second: Mask, image: Box) -> float:
    """Cheng and colleagues, 2021: the IoU of the pixels that lie near each mask's own outline."""
    reach = max(1, round(BAND * math.hypot(*image.size)))

    def band(mask: Mask) -> Mask:
        depth = cv2.distanceTransform(np.pad(mask.pixels(), 1).view(np.uint8), cv2.DIST_C, 3)[1:-1, 1:-1]
        return Mask.of((depth > 0) & (depth <= reach), mask.box.x0, mask.box.y0)

    one, other = band(first), band(second)
    return one.overlap(other) / max(1, (one | other).area)


def _outlined(tree: Scene) -> list[Node]:
    return [node for node in tree.walk() if node.parent and node.area >= MIN_AREA and not was_split(node)]
