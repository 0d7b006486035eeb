"""How a bundle is asked when it is scored: alone, with simulated clicks, or from true masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from virreq_sdk.errors import InputError
from virreq_sdk.formats.annotations import merged
from virreq_sdk.geometry import Point
from virreq_sdk.knowledge import Concept, Knowledge
from virreq_sdk.masks import Mask
from virreq_sdk.parsing import MIN_AREA, MIN_SCORE, STRIDE, Parser
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.tree import Node, Prompt, Request, Scene


@dataclass(frozen=True)
class Protocol:
    gamma: float | None = None  # click each true instance: 0 at its centre, 1 anywhere on it. None: no clicks
    stride: int = STRIDE
    strict: bool = False  # the paper's rule: instances are cut to their region
    given: Literal["regions", "instances"] | None = None  # the true masks of level 1 that the bundle starts from
    seed: int = 0
    min_score: float = MIN_SCORE

    def __post_init__(self) -> None:
        if self.gamma is not None and not 0 <= self.gamma <= 1:
            raise InputError(f"gamma lies between 0 and 1, not at {self.gamma}")


def click(mask: Mask, gamma: float, random: np.random.Generator) -> Point:
    """A pixel of the mask in its box, shrunk by gamma around its centre of mass. If there is none, of that box."""
    pixels, box = mask.pixels(), mask.box
    spans = []
    for axis, length in enumerate(box.size):
        centre = float(np.average(np.arange(length) + 0.5, weights=pixels.sum(axis=axis)))
        low = math.floor(centre * (1 - gamma))
        spans.append(slice(low, max(low + 1, math.ceil(centre + gamma * (length - centre)))))
    window = pixels[spans[1], spans[0]]
    y, x = divmod(int(random.choice(np.flatnonzero(window) if window.any() else window.size)), window.shape[1])
    return box.x0 + spans[0].start + x, box.y0 + spans[1].start + y


class Predictor:
    """Answers for one image. Without clicks or given masks, that is `Recognizer.parse`, and the truth is not read."""

    def __init__(self, recognizer: Recognizer, knowledge: Knowledge, protocol: Protocol, truth: Scene, index: int):
        self.knowledge, self.protocol, self.truth = knowledge, protocol, truth
        self.scene = Scene(truth.box.size, truth.photo)
        self.responder = recognizer.adopt(self.scene)
        self.random = np.random.default_rng([protocol.seed, index])  # so that no image's clicks depend on another's
        # A click is always answered, however small or unsure the answer.
        bounds = (protocol.min_score, MIN_AREA) if protocol.gamma is None else (0.0, 0)
        self.parser = Parser(self.responder, knowledge.version, *bounds, protocol.strict, protocol.stride)

    def predict(self, has_instances: bool) -> Scene:
        with self.scene:
            if self.protocol.given:
                self._start_from_truth(has_instances)
            else:
                self._expand(self.scene, self.truth, self.knowledge.concepts)
        return self.scene

    def _start_from_truth(self, has_instances: bool) -> None:
        things = []
        for concept in self.knowledge.concepts:
            name = concept.label.name
            if mask := merged([node.shape for node in self.truth.children if node.label == name]):
                region = self.scene.add(mask, name, "region", origin="user")
                things += [(concept, region)] if concept.countable else []
        if not has_instances:
            for concept, region in things:
                self._expand(region, self.truth, concept.parts)
            return
        if self.protocol.given == "regions":
            # A true region has nothing to gain from its instances.
            self._split(self.scene, self.truth, things, replace(self.parser, strict=True))
        else:
            for _, region in things:
                region.requests.append(Request("instances", (region.label,), exhaustive=True))
                for true in self.truth.find((region.label,), "instance"):
                    region.add(true.shape, region.label, "instance", origin="user")
        self._expand_instances(self.truth, things)

    def _expand(self, node: Node, truth: Node | None, concepts: Sequence[Concept]) -> None:
        if not concepts:
            return
        if self.protocol.gamma is None:
            self.parser.expand(node, concepts)
            return
        regions = self.responder.decompose(node, [concept.label for concept in concepts], True, self.knowledge.version)
        things = [(c, regions[c.label.name]) for c in concepts if c.countable and c.label.name in regions]
        self._split(node, truth, things, self.parser)
        for region in regions.values():
            if region.area < MIN_AREA and not region.children:  # as `parse` does, so that only the clicks differ
                region.discard()
        self._expand_instances(truth, things)

    def _split(self, node: Node, truth: Node | None, things: Sequence[tuple[Concept, Node]], parser: Parser) -> None:
        if self.protocol.gamma is None:
            parser.split(node, things)
            return
        candidates = []
        for concept, region in things:
            target = self.responder.target(node, concept.label)
            region.requests.append(Request("instances", (region.label,), exhaustive=False))
            for true in truth.find((region.label,), "instance") if truth else []:
                # An instance that its predicted region misses altogether is lost.
                if seen := true.shape & region.shape:
                    prompt = Prompt(include=(click(seen, self.protocol.gamma, self.random),))
                    if found := self.responder.type2.probe(self.responder.instance_features(), prompt, target):
                        candidates.append((region, found))
        parser.place(node, candidates)

    def _expand_instances(self, truth: Node | None, things: Sequence[tuple[Concept, Node]]) -> None:
        """Ask for the parts. Their clicks come from the true instance that a predicted one overlaps most."""
        for concept, region in things:
            true_ones = truth.find((region.label,), "instance") if truth else []
            for instance in region.children if concept.parts else []:
                overlaps = {true: true.shape.overlap(instance.shape) for true in true_ones}
                self._expand(instance, max(overlaps, key=overlaps.__getitem__, default=None), concept.parts)
