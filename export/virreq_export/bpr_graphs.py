"""The refiner as one graph, from patches to their logits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor, nn

from virreq_export.gpu_variant import fp16
from virreq_export.int8_convolutions import int8_network
from virreq_export.photos import parity_photos
from virreq_export.sources import Derive, GraphSource, Sample
from virreq_sdk.bundle import ShapeRange
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_sdk.models import bpr as family
from virreq_training.bpr import Bpr

ENCODER = "network.encoder."


class PatchGraph(nn.Module):
    def __init__(self, network: Bpr) -> None:
        super().__init__()
        self.network = network

    def forward(self, patches: Tensor) -> tuple[Tensor]:
        return (self.network(patches.float().permute(0, 3, 1, 2)),)


def settings(network: Bpr) -> family.Settings:
    return family.Settings(**network.config.model_dump())


def graphs(network: Bpr, calibration: Sequence[Photo], int8: bool = True) -> list[GraphSource]:
    config = network.eval().config

    def sample(photo: Photo, count: int) -> Sample:
        """Along an ellipse, whose outline takes every direction."""
        y, x = np.ogrid[-1.5 : 1.5 : photo.box.height * 1j, -1.5 : 1.5 : photo.box.width * 1j]
        mask = Mask.of(x**2 + y**2 < 1)
        boxes = family.patch_boxes(mask, photo.box, min(config.patch, 64), config.overlap)[:count] or [photo.box]
        return {"patches": family.cut_patches(photo, boxes, family.coverages(mask, boxes, config.side))}

    variants: dict[str, Derive] = {"fp16": fp16}
    if int8:
        variants["int8"] = partial(
            int8_network,
            head=lambda name: not name.startswith((ENCODER, "network.output.", "network.likeness.")),
            encoder=lambda name: name.startswith(ENCODER),
        )
    patch, (first, second) = (config.side, config.side, 4), parity_photos()
    graph = GraphSource(
        name=family.GRAPH,
        module=PatchGraph(network),
        inputs={"patches": ShapeRange(min=(1, *patch), usual=(12, *patch), max=(family.MAX_PATCHES, *patch))},
        outputs=["logits"],
        samples=[sample(first, 5), sample(second, family.MAX_PATCHES)],
        variants=variants,
        calibration=[sample(photo, family.MAX_PATCHES) for photo in calibration],
    )
    return [graph]
