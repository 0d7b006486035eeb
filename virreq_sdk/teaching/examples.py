"""What a labelled tree says of each of its nodes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from virreq_sdk.errors import InputError
from virreq_sdk.labels import LabelPath, spoken
from virreq_sdk.masks import Mask
from virreq_sdk.tree import UNNAMED, Node, Removed, Scene


@dataclass(frozen=True)
class Example:
    """One node's children. Labels are in their spoken form. It is a copy, so the tree may change meanwhile."""

    path: LabelPath
    shape: Mask
    regions: dict[str, Mask]  # all that is known to show each label
    mistakes: dict[str, Mask]  # what the user took away from a label
    doubtful: Mask  # the model's pixels of a label whose outline the user corrected: they teach nothing
    complete: frozenset[str]  # the labels that are known not to be in the uncovered pixels
    sampled: bool  # whether single instances were picked, so that more of their kind may well be left


def examples_of(scene: Scene) -> Iterator[Example]:
    for node in scene.walk():
        if scene.box & node.box != node.box:
            raise InputError(f"the mask of {node.label!r} does not fit its {scene.box.width}x{scene.box.height} image")
        children = [child for child in node.children if not child.in_own_region and not _unnamed(child)]
        by_user = Mask.union(child.shape for child in children if child.origin == "user")
        corrected = _corrected_labels(children)
        doubted = [c for c in children if (c.kind, c.origin) == ("region", "model") and spoken(c.label) in corrected]
        regions = _by_label((child.label, _trusted(child, by_user, child in doubted)) for child in children)
        # An instance that was removed from its own region speaks of the label, like a removed region.
        removed = [each for each in node.removed if not _in_own_region(each, node)]
        removed += [each for child in children for each in child.removed if _in_own_region(each, child)]
        mistakes = _by_label(
            (each.label, each.shape - regions[spoken(each.label)] if spoken(each.label) in regions else each.shape)
            for each in removed
            if not _unnamed(each)
        )
        asked = [request for request in node.requests if request.kind == "regions" and request.exhaustive]
        complete = frozenset(spoken(name) for each in asked for name in each.labels)
        if regions or mistakes or complete:
            doubtful = Mask.union(child.shape for child in doubted)
            sampled = any(child.kind == "instance" for child in children)
            yield Example(node.path, node.shape, regions, mistakes, doubtful, complete, sampled)


def _corrected_labels(children: list[Node]) -> set[str]:
    """Refining an instance leaves what it cut away in the label's region, where it may or may not belong."""
    nodes = [*children, *(each for child in children for each in child.children if each.in_own_region)]
    return {spoken(each.label) for each in nodes if each.prompt.exclude or each.prompt.box}


def _trusted(child: Node, by_user: Mask, doubted: bool) -> Mask:
    """A model's mask gives way to the user's masks, and to the instances that the user removed from it."""
    if child.origin == "user":
        return child.shape
    wrong = Mask.union(each.shape for each in child.removed if _in_own_region(each, child))
    instances = Mask.union(each.shape for each in child.children if each.in_own_region)
    return instances if doubted else (child.shape - by_user - wrong) | instances


def _unnamed(node: Node | Removed) -> bool:
    return (node.kind, node.label) == ("instance", UNNAMED)


def _in_own_region(removed: Removed, parent: Node) -> bool:
    return (removed.kind, parent.kind, removed.label) == ("instance", "region", parent.label)


def _by_label(masks: Iterable[tuple[str, Mask]]) -> dict[str, Mask]:
    groups: dict[str, list[Mask]] = {}
    for label, mask in masks:
        if mask:
            groups.setdefault(spoken(label), []).append(mask)
    return {label: Mask.union(group) for label, group in groups.items()}
