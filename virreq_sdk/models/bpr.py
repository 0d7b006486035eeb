"""Boundary Patch Refinement: patches along an instance's outline are redrawn by a small network."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import cv2
import numpy as np
from pydantic import BaseModel, Field

from virreq_sdk.arrays import Floats, Pixels
from virreq_sdk.bundle import FamilyEntry
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.labels import Label, LabelPath
from virreq_sdk.masks import Mask
from virreq_sdk.models.base import Instance, Target, TypeII
from virreq_sdk.sizing import SIDE_MULTIPLE, Sizing
from virreq_sdk.tree import Prompt

GRAPH = "bpr.patches"
MAX_PATCHES = 32  # in one run of the graph
CANDIDATES = 8  # along a patch's side: the places on an outline that are tried


class Settings(BaseModel):
    patch: int = Field(default=64, ge=16, le=512)  # its side in the scaled image
    side: int = Field(default=128, ge=SIDE_MULTIPLE, le=512, multiple_of=SIDE_MULTIPLE)  # at which the network sees it
    overlap: float = Field(default=0.25, ge=0.1, le=0.75)  # the greatest IoU of two patches
    sizing: Sizing = Sizing()


def patch_boxes(mask: Mask, image: Box, side: int, overlap: float) -> list[Box]:
    """Squares on the outline, thinned by NMS and then moved inside the image, whose own edge is no outline."""
    if not mask:
        return []
    window = mask.box.grown(1, 1) & image
    pixels = mask.pixels(window).view(np.uint8)
    points = np.argwhere(pixels > cv2.erode(pixels, np.ones((3, 3), np.uint8)))[:, ::-1] + window[:2]
    squares = points // max(1, side // CANDIDATES)
    corners = points[np.unique(squares[:, 1] * image.width + squares[:, 0], return_index=True)[1]] - side // 2
    kept = cv2.dnn.NMSBoxes([(x, y, side, side) for x, y in corners.tolist()], [1.0] * len(corners), 0, overlap)
    width, height = min(side, image.width), min(side, image.height)
    corners = np.clip(corners[list(kept)], 0, (image.width - width, image.height - height))
    return list({Box(x, y, x + width, y + height): None for x, y in corners.tolist()})


def coverages(mask: Mask, boxes: Sequence[Box], side: int) -> Pixels:
    """(boxes, side, side) from 0 to 255."""
    return np.rint([255 * mask.coverage(box, (side, side)) for box in boxes]).astype(np.uint8)


def cut_patches(photo: Photo, boxes: Sequence[Box], masks: Pixels) -> Pixels:
    """The graph's input, (patches, side, side, 4), from the coarse mask's `coverages`."""
    pixels = np.stack([photo.resized(masks.shape[1:], box) for box in boxes])
    return np.concatenate([pixels, masks[..., None]], axis=3)


def redraw(photo: Photo, mask: Mask, settings: Settings, network: Callable[[Pixels], Floats]) -> Mask:
    """Logits are averaged where patches overlap. Pixels outside all patches stay as they were."""
    scale = max(photo.box.size) / max(settings.sizing.scaled(photo.box.size))
    boxes = patch_boxes(mask, photo.box, max(1, round(settings.patch * scale)), settings.overlap)
    window = reduce(or_, boxes, mask.box)
    sums = np.zeros(window.shape, np.float32)
    for batch in (boxes[start : start + MAX_PATCHES] for start in range(0, len(boxes), MAX_PATCHES)):
        patches = cut_patches(photo, batch, coverages(mask, batch, settings.side))
        for box, logits in zip(batch, network(patches), strict=True):
            sums[box.slices(window)] += cv2.resize(logits, box.size, interpolation=cv2.INTER_LINEAR)
    return Mask.of((sums > 0) | ((sums == 0) & mask.pixels(window)), window.x0, window.y0)


class Refined(TypeII[tuple[Any, Photo]]):
    """Another Type-II family, with the outlines of its instances redrawn."""

    def __init__(self, coarse: TypeII[Any], refiner: FamilyEntry) -> None:
        super().__init__(refiner, coarse.backend, coarse._texts, coarse.effort)
        self.settings = self.read_settings(Settings)
        self.coarse, self.entry = coarse, coarse.entry  # in all else it stands for that family

    def prompts(self, label: Label, path: LabelPath) -> list[str]:
        return self.coarse.prompts(label, path)

    def encode(self, photo: Photo) -> tuple[Any, Photo]:
        return self.coarse.encode(photo), photo

    def probe(self, handle: tuple[Any, Photo], prompt: Prompt, target: Target) -> Instance | None:
        """The refiner reads no prompt, so it must not undo what obeyed one."""
        if (found := self.coarse.probe(handle[0], prompt, target)) is None:
            return None
        mask = self._redrawn(handle[1], found).mask
        if prompt.box:
            mask &= Mask.full(prompt.box | found.mask.box)
        lost = any(found.mask.holds(point) and not mask.holds(point) for point in prompt.include)
        gained = any(mask.holds(point) and not found.mask.holds(point) for point in prompt.exclude)
        return found if lost or gained or not mask else Instance(mask, found.score)

    def discover(
        self, handle: tuple[Any, Photo], regions: Sequence[tuple[Target, Mask]], stride: int
    ) -> list[list[Instance]]:
        groups = self.coarse.discover(handle[0], regions, stride)
        return [[self._redrawn(handle[1], instance) for instance in group] for group in groups]

    def segments(self, handle: tuple[Any, Photo]) -> Floats | None:
        return self.coarse.segments(handle[0])

    def _redrawn(self, photo: Photo, instance: Instance) -> Instance:
        """Whether there is an instance is not the refiner's to decide."""
        mask = redraw(photo, instance.mask, self.settings, self._logits)
        return Instance(mask or instance.mask, instance.score)

    def _logits(self, patches: Pixels) -> Floats:
        return np.asarray(self.backend.run(GRAPH, patches=patches)["logits"])


REFINER = Refined
