"""A knowledge base as a flat list of label paths, and back."""

from collections.abc import Mapping
from typing import Any

from virreq_sdk.knowledge import Knowledge
from virreq_sdk.knowledge_text import label_text
from virreq_sdk.labels import Label, LabelPath


class Vocabulary:
    def __init__(self, knowledge: Knowledge) -> None:
        self.version = knowledge.version
        self.children: dict[LabelPath, tuple[str, ...]] = {}  # only paths that have any; () is the scene
        self.countable: dict[LabelPath, bool] = {}  # every path, level by level
        for path, concepts in knowledge.levels():
            self.children[path] = tuple(concept.label.name for concept in concepts)
            self.countable |= {(*path, concept.label.name): concept.countable for concept in concepts}


def knowledge_of(countable: Mapping[LabelPath, bool]) -> Knowledge:
    """The knowledge base with these paths and their ancestors."""
    nested: dict[str, Any] = {}
    for path in countable:
        level = nested
        for name in path:
            level = level.setdefault(name, {})

    def entries(path: LabelPath, level: dict[str, Any]) -> dict[str, Any]:
        return {
            label_text(Label(name)) + "*" * bool(path and countable.get((*path, name))): entries((*path, name), parts)
            for name, parts in level.items()
        }

    things = {name: parts for name, parts in nested.items() if parts or countable[(name,)]}
    return Knowledge(entries((), things), [Label(name) for name in nested if name not in things])
