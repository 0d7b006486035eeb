"""Answers the requests on one scene: asks the model families, and puts what they find into the tree."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from virreq_sdk import memory
from virreq_sdk.blas import one_blas_thread
from virreq_sdk.errors import InputError
from virreq_sdk.geometry import Box, Point
from virreq_sdk.images import Photo
from virreq_sdk.labels import Label
from virreq_sdk.masks import EMPTY, Mask, deepest_point
from virreq_sdk.models.base import Instance, Question, Target, TypeI, TypeII
from virreq_sdk.models.votes import vote
from virreq_sdk.partition import Scores, argmax
from virreq_sdk.tree import UNNAMED, Node, Prompt, Request

MAX_WINDOWS = 8  # Type-I features kept for crops, beside those of the whole image
FEATURE_BYTES = 16 << 20  # a guess at one family's features, which are opaque here


class ModelResponder:
    """Holds the image's features, which are only a cache."""

    def __init__(self, type1: TypeI[Any], type2: TypeII[Any], photo: Photo) -> None:
        self.type1 = type1
        self.type2 = type2
        self.photo = photo
        self._windows: dict[Box, Any] = {}
        self._instance_features: Any = None

    def close(self) -> None:
        self._windows = {}
        self._instance_features = None
        self._weigh()

    @one_blas_thread
    def decompose(
        self, node: Node, labels: Sequence[Label], others: bool, knowledge: str | None = None
    ) -> dict[str, Node]:
        scores = self.type1.scores(self._region_features(node), Question(labels, node.path, node.shape, others))
        if self.type2.effort == "best" and node.kind == "scene" and len(scores.labels) > 1:
            segments = self.type2.segments(self.instance_features())
            scores = scores if segments is None else vote(scores, segments)
        masks = self.type1.backend.partition(scores, node.shape)
        confidence = _confidence(scores, node.shape)

        names = tuple(label.name for label in labels)
        kept = _clear_regions(node, names)
        held = Mask.union(region.shape for region in kept.values())
        regions, exhaustive = {}, True
        for index, name in enumerate(names):
            mask = masks.get(index, EMPTY) - held
            if name in kept:
                regions[name] = kept[name]
                if others:  # it stays as the user left it, so pixels that fit its label may stay uncovered
                    exhaustive &= not mask
                else:
                    kept[name].shape |= mask
            elif mask:
                regions[name] = node.add(mask, name, "region", confidence[index])
        # The regions of earlier requests are gone, and with them what those requests said of the uncovered pixels.
        node.requests = [request for request in node.requests if request.kind != "regions"]
        node.requests.append(Request("regions", names, exhaustive, knowledge))
        return regions

    @one_blas_thread
    def probe(self, node: Node, point: Point, label: Label | None) -> Node | None:
        prompt, name = Prompt(include=(point,)), label.name if label else UNNAMED
        owner = node.parent if node.parent and (node.kind, node.label) == ("region", name) else node
        found = self.type2.probe(self.instance_features(), prompt, self.target(owner, label))
        if found is None or not (mask := found.mask if node.kind == "scene" else found.mask & node.shape):
            return None
        instance = node.add(mask, name, "instance", found.score, origin="user")
        instance.prompt = prompt
        return instance

    @one_blas_thread
    def refine(self, instance: Node, prompt: Prompt) -> None:
        region = instance.parent if instance.in_own_region else None
        owner = (region or instance).parent
        assert owner
        if not (prompt.box or (instance.prompt.include and prompt.include)):
            prompt = _anchored(prompt, instance.shape)
        label = None if instance.label == UNNAMED else Label(instance.label)
        found = None
        if prompt.include or prompt.box:
            found = self.type2.probe(self.instance_features(), prompt, self.target(owner, label))
        if found is None or not (mask := found.mask & owner.shape):
            raise InputError(f"this correction leaves nothing of {instance.label!r}, which stays as it was")
        instance.reshape(mask)
        instance.prompt, instance.origin = prompt, "user"
        instance.score = None if instance.score is None else float(found.score)
        if region:
            region.shape |= mask
            take_from_siblings(region, mask)

    @one_blas_thread
    def discover(self, owner: Node, regions: Sequence[tuple[Label, Node]], stride: int) -> list[list[Instance]]:
        """The instances in each of a node's regions."""
        targets = [(self.target(owner, label), region.shape) for label, region in regions]
        return self.type2.discover(self.instance_features(), targets, stride) if targets else []

    def target(self, owner: Node, label: Label | None) -> Target:
        if label is None:
            return Target(None, owner.path, None)
        question = Question([label], owner.path, owner.shape, others=True)
        return Target(label, owner.path, cache(lambda: self.type1.evidence(self._region_features(owner), question)))

    def instance_features(self) -> Any:
        if self._instance_features is None:
            self._instance_features = self.type2.encode(self.photo)
            self._weigh()
        return self._instance_features

    def _region_features(self, node: Node) -> Any:
        window = self.type1.window(self.photo.box, node.box)
        if window not in self._windows:
            crops = [box for box in self._windows if box != self.photo.box]
            if len(crops) >= MAX_WINDOWS:
                del self._windows[crops[0]]
            self._windows[window] = self.type1.encode(self.photo, window)
            self._weigh()
        return self._windows[window]

    def _weigh(self) -> None:
        memory.weigh(self, FEATURE_BYTES * (bool(self._windows) + (self._instance_features is not None)))


def take_from_siblings(region: Node, mask: Mask) -> None:
    """The other regions under this one's parent lose these pixels, unless they hold a user's work."""
    assert region.parent
    for sibling in region.parent.children:
        if sibling.kind == "region" and sibling is not region and not sibling.edited and sibling.shape.overlap(mask):
            sibling.reshape(sibling.shape - mask)


def _clear_regions(node: Node, names: Sequence[str]) -> dict[str, Node]:
    """Discard the model's regions, but for those with a user's work. Returns those that answer for their label."""
    kept: dict[str, Node] = {}
    for child in node.children:
        if child.kind != "region" or child.origin == "user":
            continue
        if not child.edited:
            child.discard()
        elif child.label in names and not any(child.shape.overlap(other.shape) for other in kept.values()):
            kept.setdefault(child.label, child)
    return kept


def _confidence(scores: Scores, within: Mask) -> dict[int, float]:
    """Each label's mean probability over the cells that it wins."""
    down, across = (max(1, cells // 48) for cells in scores.maps.shape[1:])  # a sample is enough for a mean
    maps = scores.maps[:, down // 2 :: down, across // 2 :: across]
    weight = within.coverage(scores.window, (maps.shape[2], maps.shape[1])).ravel()
    probability = 1 / np.exp(maps - maps.max(axis=0)).sum(axis=0).ravel()
    winner = argmax(maps).ravel()
    total, cells = (np.bincount(winner, values, len(maps)) for values in (weight * probability, weight))
    # A sliver that wins no cell has barely beaten one rival: half a cell at even odds stands for that.
    return dict(zip(scores.labels, np.minimum((total + 0.25) / (cells + 0.5), 1).tolist(), strict=True))


def _anchored(prompt: Prompt, mask: Mask) -> Prompt:
    """An instance that nobody clicked has no prompt to add to: a point deep inside it stands in."""
    pixels = mask.pixels()
    rows, columns = np.ogrid[mask.box.slices()]
    reach = min(mask.box.size) / 4
    for x, y in prompt.exclude:
        pixels &= (columns - x) ** 2 + (rows - y) ** 2 > reach**2
    if not pixels.any():
        return prompt
    (x, y), _ = deepest_point(pixels)
    return replace(prompt, include=((mask.box.x0 + x, mask.box.y0 + y), *prompt.include))
