"""Asks every request that a knowledge base implies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from virreq_sdk.errors import InputError
from virreq_sdk.knowledge import Concept
from virreq_sdk.masks import Mask
from virreq_sdk.models.base import Instance
from virreq_sdk.responder import ModelResponder, take_from_siblings
from virreq_sdk.tree import Node, Request

MIN_SCORE = 0.3
MIN_AREA = 32
STRIDE = 16
MIN_REMAINDER = 0.5  # an instance that loses more than this to better ones was a second guess at them


@dataclass(frozen=True)
class Parser:
    responder: ModelResponder
    knowledge: str  # its version
    min_score: float = MIN_SCORE
    min_area: int = MIN_AREA
    strict: bool = False
    stride: int = STRIDE

    def __post_init__(self) -> None:
        if not 0 <= self.min_score <= 1:
            raise InputError(f"min_score lies between 0 and 1, not at {self.min_score}")
        if not (self.min_area >= 0 and self.stride >= 1):
            raise InputError(f"min_area is at least 0 and stride at least 1, not {self.min_area} and {self.stride}")

    def expand(self, node: Node, concepts: Sequence[Concept]) -> None:
        """Split a node into regions, those into instances, and those into their parts."""
        regions = self.responder.decompose(node, [concept.label for concept in concepts], True, self.knowledge)
        things = [(c, regions[c.label.name]) for c in concepts if c.countable and c.label.name in regions]
        self.split(node, things)
        for region in regions.values():
            if region.area < self.min_area:
                region.discard()
        for concept, region in things:
            for instance in region.children if concept.parts else []:
                self.expand(instance, concept.parts)

    def split(self, node: Node, things: Sequence[tuple[Concept, Node]]) -> None:
        """Give some of a node's regions their instances, which are disjoint across labels."""
        found = self.responder.discover(node, [(concept.label, region) for concept, region in things], self.stride)
        self.place(node, [(region, each) for (_, region), group in zip(things, found, strict=True) for each in group])
        for _, region in things:
            region.requests.append(Request("instances", (region.label,), exhaustive=True, knowledge=self.knowledge))

    def place(self, node: Node, candidates: Sequence[tuple[Node, Instance]]) -> None:
        """Add instances to their regions, which are children of `node`. The higher score wins a pixel."""
        taken = np.zeros(node.box.shape, bool)
        gains: dict[Node, list[Mask]] = {}
        for region, instance in sorted(candidates, key=lambda pair: -pair[1].score):
            whole = instance.mask & (region if self.strict else node).shape
            if instance.score < self.min_score or not whole:
                continue
            place = whole.box.slices(node.box)
            free = whole.pixels() & ~taken[place]
            mask = Mask.of(free, whole.box.x0, whole.box.y0)
            if mask.area >= max(self.min_area, MIN_REMAINDER * whole.area):
                taken[place] |= free
                region.add(mask, region.label, "instance", instance.score)
                gains.setdefault(region, []).append(mask)
        # Regions grow first and shrink afterwards: shrinking would clip instances that their region has yet to gain.
        gained = {region: Mask.union(masks) for region, masks in gains.items()}
        for region, mask in gained.items():
            region.shape |= mask
        for region, mask in gained.items():
            take_from_siblings(region, mask)
