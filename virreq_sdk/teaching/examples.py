"""What a labelled tree says of each of its nodes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from virreq_sdk.errors import InputError
from virreq_sdk.labels import spoken
from virreq_sdk.masks import Mask
from virreq_sdk.tree import UNNAMED, Node, Removed, Scene


@dataclass(frozen=True)
class Example:
    """One node's children. Labels are in their spoken form."""

    node: Node
    regions: dict[str, Mask]  # all that is known to show each label
    mistakes: dict[str, Mask]  # what the user took away from a label
    complete: frozenset[str]  # the labels that are known not to be in the uncovered pixels
    sampled: bool  # whether single instances were picked, so that more of their kind may well be left


def examples_of(scene: Scene) -> Iterator[Example]:
    for node in scene.walk():
        if scene.box & node.box != node.box:
            raise InputError(f"the mask of {node.label!r} does not fit its {scene.box.width}x{scene.box.height} image")
        children = [child for child in node.children if not child.in_own_region and child.label != UNNAMED]
        by_user = Mask.union(child.shape for child in children if child.origin == "user")
        regions = _by_label((child.label, _trusted(child, by_user)) for child in children)
        # An instance that was removed from its own region speaks of the label, like a removed region.
        removed = [each for each in node.removed if not _in_own_region(each, node)]
        removed += [each for child in children for each in child.removed if _in_own_region(each, child)]
        mistakes = _by_label(
            (each.label, each.shape - regions[spoken(each.label)] if spoken(each.label) in regions else each.shape)
            for each in removed
            if each.label != UNNAMED
        )
        asked = [request for request in node.requests if request.kind == "regions" and request.exhaustive]
        complete = frozenset(spoken(name) for each in asked for name in each.labels)
        if regions or mistakes or complete:
            yield Example(node, regions, mistakes, complete, any(child.kind == "instance" for child in children))


def _trusted(child: Node, by_user: Mask) -> Mask:
    """A model's mask gives way to the user's masks, and to the instances that the user removed from it."""
    if child.origin == "user":
        return child.shape
    wrong = Mask.union(each.shape for each in child.removed if _in_own_region(each, child))
    return (child.shape - by_user - wrong) | Mask.union(each.shape for each in child.children if each.in_own_region)


def _in_own_region(removed: Removed, parent: Node) -> bool:
    return (removed.kind, parent.kind, removed.label) == ("instance", "region", parent.label)


def _by_label(masks: Iterable[tuple[str, Mask]]) -> dict[str, Mask]:
    groups: dict[str, list[Mask]] = {}
    for label, mask in masks:
        if mask:
            groups.setdefault(spoken(label), []).append(mask)
    return {label: Mask.union(group) for label, group in groups.items()}
