"""How the default Type-I family puts labels into words, and the settings that it judges them by."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import BaseModel, Field

from virreq_sdk.arrays import Floats
from virreq_sdk.labels import Label, LabelPath, spoken
from virreq_sdk.models.cues import SCALE, Queries
from virreq_sdk.models.formula import Formula
from virreq_sdk.texts import Texts, unit

ANY_PARENT, ANY_PART = "thing", "part"


class Level(BaseModel):
    """How labels are judged in a scene, or inside an object."""

    tokens: int = Field(ge=16, le=1024)
    backgrounds: list[str] = Field(min_length=1)
    rivals: list[str] = Field(min_length=5)
    presence: Formula  # the log-odds that a cell shows a label; it joins the label's region above 0
    gate: Formula  # above 0 if the label is there at all
    rank: Formula  # decides among the labels of a request
    cover: Formula  # the same when there are no "others", and the labels are known to describe the node

    @property
    def words(self) -> list[str]:
        return [*self.backgrounds, *self.rivals]


class Settings(BaseModel, allow_inf_nan=False):
    scene: Level
    parts: Level
    thing: list[float] = Field(min_length=384, max_length=384)  # in DINOv2's space, from surroundings to objects
    typical: list[float] = Field(min_length=128)  # the mean of the sharp cells in everyday photographs
    wordings: dict[str, list[str]]  # what to say in place of a word
    # The defaults are those of bundles that do not state them.
    phrases: list[str] = Field(["{part} of a {parent}", "{part} on a {parent}"], min_length=1)  # averaged for a part
    finer: float = Field(1.4, ge=1, le=2)  # DINOv2's cells along a side, for each patch

    def phrased(self, parts: Sequence[str], parent: str) -> list[str]:
        splits = [phrase.split("{part}") for phrase in self.phrases]  # so that braces in a label stay text
        return [part.join(text.replace("{parent}", spoken(parent)) for text in s) for part in parts for s in splits]

    def prompts(self) -> list[str]:
        """What is embedded whatever the request."""
        return [*self.scene.words, *self.parts.words, *self.phrased([*self.parts.words, ANY_PART], ANY_PARENT)]


class Words:
    def __init__(self, texts: Texts, settings: Settings) -> None:
        self.texts, self.settings = texts, settings

    def prompts(self, label: Label, path: LabelPath) -> list[str]:
        """All that a request for this label embeds."""
        if not path:
            return self._in_scene(label)
        return [*self.settings.phrased([*label.wordings, ANY_PART], path[-1]), *self._in_scene(label), spoken(path[-1])]

    def queries(self, labels: Sequence[Label], path: LabelPath) -> Queries:
        groups = [label.wordings if path else self._in_scene(label) for label in labels]
        words = [word for group in groups for word in group]
        vectors = self._as_parts(words, path[-1]) if path else self.texts.embed(words)
        return Queries(vectors, np.cumsum([0, *map(len, groups[:-1])]))

    def rivals(self, path: LabelPath) -> Floats:
        if not path:
            return self.texts.embed(self.settings.scene.words)
        # "Part of a car" less "part of a thing" turns the stored rivals into this parent's, with no work for each.
        shift = self._as_parts([ANY_PART], path[-1]) - self._as_parts([ANY_PART], ANY_PARENT)
        return unit(self._as_parts(self.settings.parts.words, ANY_PARENT) + shift)

    def bare_parts(self, labels: Sequence[Label]) -> Queries:
        """The parts' names alone, less what all parts' names share."""
        names = self.queries(labels, ())
        return Queries(SCALE * (names.vectors - self._centres[0]), names.starts)

    def bare_parent(self, parent: str) -> Floats:
        return self.texts.embed([spoken(parent)]) - self._centres[1]

    @cached_property
    def _centres(self) -> list[Floats]:
        return [self.texts.embed(level.words).mean(axis=0) for level in (self.settings.parts, self.settings.scene)]

    def _in_scene(self, label: Label) -> list[str]:
        return [wording for word in label.wordings for wording in self.settings.wordings.get(word, [word])]

    def _as_parts(self, words: Sequence[str], parent: str) -> Floats:
        vectors = self.texts.embed(self.settings.phrased(words, parent))
        return unit(vectors.reshape(len(words), -1, vectors.shape[1]).sum(axis=1))
