"""Renaming a node, which touches its region and its instances too."""

from dataclasses import replace

from virreq_sdk.errors import InputError
from virreq_sdk.masks import Mask
from virreq_sdk.tree import UNNAMED, Node, Removed


def rename(node: Node, label: str) -> None:
    if node.parent is None:
        raise InputError("a scene cannot be renamed")
    if label == node.label:
        return
    region = node.parent if node.in_own_region else None
    if region and region.parent:  # left there, a truck would count as a part of a car
        node.discard()
        node.parent = region.parent
        node.parent._children.append(node)
        still_covered = Mask.union(child.shape for child in region.children)
        region.reshape(region.shape - (node.shape - still_covered))
    if node.score is not None and node.label != UNNAMED:
        node.parent.removed.append(Removed(node.label, node.kind, node.shape))
    for each in [node, *(child for child in node.children if child.in_own_region)]:
        each.label = label
    node.requests = [replace(r, labels=(label,)) if r.kind == "instances" else r for r in node.requests]
    node.origin = "user"
