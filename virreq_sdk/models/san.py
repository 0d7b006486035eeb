"""SAN. An image is encoded once, into masks with an embedding each; a request only names those masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel, Field

from virreq_sdk.arrays import Bools, Floats, Pixels
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.models.base import Question, TypeI
from virreq_sdk.models.cells import around, leading_scores, stretched
from virreq_sdk.partition import Scores
from virreq_sdk.sizing import Sizing

GRAPH = "san.image"
STRIDE = 4  # of its masks
BATCH = 256  # labels whose maps are in memory at once
TINY = 1e-30  # keeps logarithms finite
SAME = 0.999  # the cosine of a text with itself, less rounding


class Name(BaseModel):
    """A label that the network was trained on."""

    level: int  # 0 under a scene
    wordings: list[str] = Field(min_length=1)


class Settings(BaseModel):
    sizing: Sizing
    names: list[Name]
    floor: float = Field(default=0.1, gt=0)  # the least score of "others"
    alike: float = 0.88  # the cosine from which a wording may stand for a name, as "automobile" for "car"

    @classmethod
    def of(cls, sizing: Sizing, knowledge: Knowledge) -> "Settings":
        names = {(len(path), tuple(each.label.wordings)): None for path, level in knowledge.levels() for each in level}
        return cls(sizing=sizing, names=[Name(level=level, wordings=list(wordings)) for level, wordings in names])

    def pixels(self, photo: Photo) -> Pixels:
        return photo.resized(stretched(self.sizing, photo.box.size))


@dataclass(frozen=True)
class Features:
    image: Box
    masks: Floats  # (proposals, rows, columns) probabilities
    embeddings: Floats  # (proposals, width), whose products with text embeddings are logits
    nothing: Floats  # (proposals,) the logit of "no object"


class Request:
    """A label's score is the sum over the proposals of its probability times the mask.

    SAN gives every pixel a class. So the names that it was trained on compete too, and "others" get what those of the
    request's own level win. Those of other levels only keep a whole car's proposal from counting as a wheel.
    """

    def __init__(
        self, features: Features, question: Question, settings: Settings, embed: Callable[[Sequence[str]], Floats]
    ) -> None:
        _, rows, columns = features.masks.shape
        self.cells, self.window = around(question.within.box, features.image, Box(0, 0, columns, rows))
        self.masks = features.masks[(slice(None), *self.cells.slices())].reshape(len(features.masks), -1)
        self.question, self.floor = question, settings.floor

        names = [name for name in settings.names if question.others or name.level != len(question.path)]
        groups = [*(label.wordings for label in question.labels), *(name.wordings for name in names)]
        starts, count = np.cumsum([0, *map(len, groups)]), len(question.labels)
        texts = embed([wording for group in groups for wording in group])
        logits = np.maximum.reduceat(texts @ features.embeddings.T, starts[:-1])  # each label's best wording
        cosines = np.maximum.reduceat(
            texts[starts[count] :] @ texts[: starts[count]].T, starts[count:-1] - starts[count]
        )
        own_level: Bools = np.array([name.level == len(question.path) for name in names], bool)
        # A name stands back if it is asked for, or if it is the nearest to a wording that is, and much like it.
        nearest = own_level[:, None] & (cosines >= cosines[own_level].max(axis=0, initial=settings.alike))
        asked = (nearest | (cosines > SAME)).any(axis=1)
        logits = np.vstack([logits[:count], logits[count:][~asked], features.nothing])
        odds = np.exp(logits - logits.max(axis=0))
        shares = odds / odds.sum(axis=0)
        self.shares, self.rivals = shares[:count], shares[count:-1][own_level[~asked]]

    def scores(self) -> Scores:
        others = self._others() if self.question.others else None
        return leading_scores(others, len(self.shares), lambda some: self._logs(self.shares[some]), BATCH, self.window)

    def evidence(self) -> Scores:
        return Scores(self._logs(self.shares) - self._others(), tuple(range(len(self.shares))), self.window)

    def _others(self) -> Floats:
        rivals = self.rivals[self.rivals.sum(axis=1) > self.floor]  # the rest stay under it everywhere
        others: Floats = self._logs(rivals).max(axis=0, initial=np.log(self.floor))
        return others

    def _logs(self, shares: Floats) -> Floats:
        # Products of numbers near float32's smallest take the CPU many times longer.
        logs: Floats = np.log(np.maximum(shares, TINY**0.5) @ self.masks + np.float32(TINY))
        return logs.reshape(len(shares), *self.cells.shape)


class San(TypeI[Features]):
    @cached_property
    def settings(self) -> Settings:
        return self.read_settings(Settings)

    def encode(self, photo: Photo, window: Box) -> Features:
        outputs = self.backend.run(GRAPH, pixels=self.settings.pixels(photo))
        return Features(photo.box, **{name: np.asarray(tensor) for name, tensor in outputs.items()})

    def scores(self, handle: Features, question: Question) -> Scores:
        return Request(handle, question, self.settings, self.texts.embed).scores()

    def evidence(self, handle: Features, question: Question) -> Scores:
        return Request(handle, question, self.settings, self.texts.embed).evidence()


FAMILY = San
