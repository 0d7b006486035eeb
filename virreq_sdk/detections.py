"""To and from `supervision.Detections`, which its annotators, trackers and other detectors speak."""

from collections.abc import Iterable, Sequence

import numpy as np

from virreq_sdk.errors import InputError, require
from virreq_sdk.history import History
from virreq_sdk.tree import UNNAMED, Node

require("supervision", extra="supervision")

from supervision import Detections  # noqa: E402


def to_detections(nodes: Node | Iterable[Node], classes: Sequence[str] | None = None, masks: bool = True) -> Detections:
    """Some nodes of one scene, or all the instances below one node.

    A class's name is its path, such as "car/wheel", and its id is its place in `classes`. Give those to keep ids the
    same from frame to frame; nodes of other classes are then left out. Each mask is an array of the image's size.
    """
    if isinstance(nodes, Node):
        nodes = [node for node in nodes.walk() if node.kind == "instance" and node is not nodes]
    named = [("/".join(node.path), node) for node in nodes]
    ids = {name: number for number, name in enumerate(sorted(dict(named)) if classes is None else classes)}
    names, kept = [name for name, _ in named if name in ids], [node for name, node in named if name in ids]
    return Detections(
        xyxy=np.array([node.box for node in kept], np.float32).reshape(-1, 4),
        mask=np.stack([node.mask for node in kept]) if masks and kept else None,
        confidence=np.array([1 if node.score is None else node.score for node in kept], np.float32),
        class_id=np.array([ids[name] for name in names], int),
        data={"class_name": np.array(names, str), "node_id": np.array([node.id for node in kept], int)},
    )


def attach_detections(parent: Node, detections: Detections, classes: Sequence[str] | None = None) -> list[Node]:
    """Add detections to a node as instances, and return them in order. One with only a box gets its mask from it.

    Labels come from `classes` by class id, or else from the detections' own class names.
    """
    labels = _labels(detections, classes)
    with History(parent.scene).step():  # all of them or none
        if detections.mask is None:
            return [parent.probe_box(box, label) for box, label in zip(detections.xyxy, labels, strict=True)]
        return [parent.attach(detections.mask[index], label, "instance") for index, label in enumerate(labels)]


def _labels(detections: Detections, classes: Sequence[str] | None) -> list[str]:
    if classes is None:
        return [str(name) for name in detections.data.get("class_name", [UNNAMED] * len(detections))]
    if detections.class_id is None or not all(0 <= number < len(classes) for number in detections.class_id):
        raise InputError(f"each detection needs a class_id from 0 to {len(classes) - 1}, its place in `classes`")
    return [classes[number] for number in detections.class_id]
