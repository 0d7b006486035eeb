"""A tree as the metrics see it: level by level, the segments of each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from virreq_sdk.formats.annotations import fully_split, merged, settled_labels, was_split
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.geometry import Box
from virreq_sdk.labels import LabelPath
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.tree import Node


@dataclass(eq=False)
class Segment:
    """The scene, an instance, or all of one class of stuff under its parent."""

    nodes: Sequence[Node]  # that it is made of
    path: LabelPath
    vocabulary: Vocabulary
    counts_instances: bool  # if not, things are compared as whole regions

    def __post_init__(self) -> None:
        self.mask = merged([node.shape for node in self.nodes])

    @property
    def score(self) -> float:
        return 1.0 if self.nodes[0].score is None else self.nodes[0].score

    @property
    def reach(self) -> Box:
        """The box around this and all below it, which may spill out."""
        x0, y0, x1, y1 = zip(*(each.box for node in self.nodes for each in node.walk()), strict=True)
        return Box(min(x0), min(y0), max(x1), max(y1))

    @cached_property
    def members(self) -> dict[str, list[Node]]:
        """The regions and instances of each label one level down, also of labels that are not scored."""
        members: dict[str, list[Node]] = {}
        for child in (child for node in self.nodes for child in node.children if not child.in_own_region):
            members.setdefault(child.label, []).extend([child, *(c for c in child.children if c.in_own_region)])
        return members

    @cached_property
    def children(self) -> dict[str, list["Segment"]]:
        """By label. A thing's region that was never split counts as one instance."""
        children = {}
        for label, nodes in self.members.items():
            path = (*self.path, label)
            if path in self.vocabulary.countable:
                groups = [[node] for node in nodes if not was_split(node)] if self.counted(label) else [nodes]
                if groups:
                    children[label] = [Segment(g, path, self.vocabulary, self.counts_instances) for g in groups]
        return children

    def counted(self, label: str) -> bool:
        return self.counts_instances and self.vocabulary.countable[(*self.path, label)]

    def crowd(self, label: str) -> Mask:
        """The pixels of a thing whose instances were not told apart."""
        regions = [node.shape for node in self.members.get(label, []) if was_split(node) and not fully_split(node)]
        if not (regions and self.counted(label)):
            return EMPTY
        return merged(regions) - merged([segment.mask for segment in self.children.get(label, [])])

    def void(self, label: str) -> Mask:
        """The pixels of which it is not known whether they have this label."""
        return EMPTY if label in self._settled else self._uncovered

    @cached_property
    def _settled(self) -> set[str]:
        return set.intersection(*(settled_labels(node) for node in self.nodes))

    @cached_property
    def _uncovered(self) -> Mask:
        pixels, box = self.mask.pixels(), self.mask.box
        for node in (node for nodes in self.members.values() for node in nodes):
            if (common := node.box & box).area:
                free = pixels[common.slices(box)]
                np.greater(free, node.shape.pixels(common), out=free)  # "and not", in one pass
        return Mask.of(pixels, box.x0, box.y0)
