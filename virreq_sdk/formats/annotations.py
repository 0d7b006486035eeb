"""The form in which every reader hands over its masks, and how they become a tree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.labels import LabelPath
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.tree import Node, Request

# What instances leave uncovered of their region is a crowd, or only a rest if all instances were asked for.
Role = Literal["instance", "stuff", "crowd", "rest"]
BACKGROUND = "background"  # pixels that are known to be none of the labels, where others are not labelled


@dataclass(eq=False)
class Annotation:
    label: str
    mask: Mask
    role: Role
    parts: list["Annotation"] = field(default_factory=list)
    exhaustive: bool = False  # whether what the parts leave uncovered is known to be no part
    score: float | None = None


def grow(node: Node, annotations: Iterable[Annotation], vocabulary: Vocabulary, exhaustive: bool = False) -> None:
    """Give a node one region for each label, with its instances in it. A crowd is what these leave uncovered."""
    groups: dict[str, list[Annotation]] = {}
    for annotation in annotations:
        if annotation.mask:
            groups.setdefault(annotation.label, []).append(annotation)
    labels = vocabulary.children.get(node.path, ())
    if labels and (groups or exhaustive or node.kind == "scene"):
        node.requests.append(Request("regions", labels, exhaustive, vocabulary.version))
    for label, group in groups.items():
        region = node.add(merged([each.mask for each in group]), label, "region", origin="user")
        loose = [each for each in group if each.role != "instance"]
        if any(each.role != "stuff" for each in group):
            region.requests.append(Request("instances", (label,), not loose, vocabulary.version))
        for each in group:
            if each.role == "instance":
                instance = region.add(each.mask, label, "instance", each.score, origin="user")
                grow(instance, each.parts, vocabulary, each.exhaustive)
        if loose:
            region.score = loose[0].score
            grow(region, [p for each in loose for p in each.parts], vocabulary, all(each.exhaustive for each in loose))


def flatten(node: Node) -> list[Annotation]:
    """The reverse of `grow`: a split region gives way to its instances and the rest that they leave uncovered."""
    annotations = []
    for child in node.children:
        if child.in_own_region:
            continue
        instances = [each for each in child.children if each.in_own_region]
        own = _annotation(child)
        if was_split(child):
            own.role = "rest" if fully_split(child) else "crowd"
            if not own.parts:  # parts that were asked of the whole region need all of it as their parent
                own.mask -= merged([each.shape for each in instances])
        annotations += [*map(_annotation, instances), *([own] if own.mask else [])]
    return annotations


def _annotation(node: Node) -> Annotation:
    role: Role = "instance" if node.kind == "instance" else "stuff"
    return Annotation(node.label, node.shape, role, flatten(node), bool(settled_labels(node)), node.score)


def descend(annotations: Iterable[Annotation], above: LabelPath = ()) -> Iterator[tuple[LabelPath, Annotation]]:
    """Each annotation with its path, followed by its parts."""
    for annotation in annotations:
        path = (*above, annotation.label)
        yield path, annotation
        yield from descend(annotation.parts, path)


def settled_labels(node: Node) -> set[str]:
    """The labels that the uncovered pixels of a node are known not to be. For all others they are unlabelled."""
    return {label for asked in node.requests if asked.kind == "regions" and asked.exhaustive for label in asked.labels}


def was_split(node: Node) -> bool:
    """Whether this is a region whose instances were asked for, or that has some."""
    asked = any(request.kind == "instances" for request in node.requests)
    return node.kind == "region" and (asked or any(child.in_own_region for child in node.children))


def fully_split(region: Node) -> bool:
    return any(request.kind == "instances" and request.exhaustive for request in region.requests)


def merged(masks: Sequence[Mask]) -> Mask:
    return Mask.union(masks) if len(masks) > 1 else masks[0] if masks else EMPTY


def clip_parts(annotation: Annotation) -> None:
    """Cut parts to their parent and make them disjoint, as regions are. The smaller of two keeps a shared pixel."""
    free = annotation.mask
    for part in sorted(annotation.parts, key=lambda part: part.mask.area):
        part.mask &= free
        free -= part.mask
        clip_parts(part)
