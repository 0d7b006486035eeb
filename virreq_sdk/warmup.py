"""Does the slow first steps before a camera loop starts, so that no frame has to."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import TYPE_CHECKING

import numpy as np

from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike
from virreq_sdk.geometry import Size
from virreq_sdk.knowledge import Concept, Knowledge
from virreq_sdk.masks import Mask
from virreq_sdk.parsing import STRIDE
from virreq_sdk.responder import ModelResponder
from virreq_sdk.tree import Node

if TYPE_CHECKING:
    from virreq_sdk.recognizer import Recognizer


def warmup(recognizer: Recognizer, size: Size, knowledge: Knowledge | PathLike) -> None:
    """Build, load, embed and allocate what `parse` and clicks need for frames of (width, height).

    A made-up frame shows none of the things, so every request is asked outright instead of through `parse`.
    """
    knowledge, (width, height) = Knowledge.of(knowledge), _checked(size)
    manifest = recognizer.bundle.manifest
    text_graphs = {encoder.graph for encoder in manifest.text_encoders.values()}
    for name in manifest.graphs:
        if name not in text_graphs:  # those are large, and load below if a label needs one
            recognizer.backend.graph(name)
    for family in (recognizer.type1, recognizer.type2):
        if prompts := family.prompts_of(knowledge):
            family.texts.embed(prompts)

    with recognizer.open(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)) as scene:
        responder, centre = recognizer.adopt(scene), (width // 2, height // 2)
        middle = Mask.full(scene.box.grown(-(width // 4), -(height // 4)))
        _decompose(responder, scene, knowledge.concepts, middle)
        for thing in knowledge.things[:1]:
            responder.discover(scene, [(thing.label, scene.attach(middle, thing.label.name))], STRIDE)
            scene.probe(centre, thing.label)
        scene.probe(centre)
    recognizer.backend.reserve((width, height))


def _decompose(responder: ModelResponder, node: Node, concepts: Sequence[Concept], mask: Mask) -> None:
    responder.decompose(node, [concept.label for concept in concepts], others=True)
    for concept in concepts:
        if concept.parts:
            _decompose(responder, node.attach(mask, concept.label.name, "instance"), concept.parts, mask)


def _checked(size: Size) -> Size:
    try:
        width, height = map(index, size)
    except (TypeError, ValueError):
        width = height = 0
    if min(width, height) < 1:
        raise InputError(f"size is a frame's (width, height) in pixels, not {size!r}")
    return width, height
