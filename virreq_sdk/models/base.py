"""What a model family is: the steps before and after its graphs. A family is shared by all threads and scenes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from virreq_sdk.arrays import Floats
from virreq_sdk.backends import Backend
from virreq_sdk.bundle import FamilyEntry
from virreq_sdk.errors import first_fault
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import Label, LabelPath
from virreq_sdk.masks import Mask
from virreq_sdk.models.lessons import Lessons
from virreq_sdk.partition import Scores
from virreq_sdk.texts import Texts
from virreq_sdk.tree import Prompt

Handle = TypeVar("Handle")  # an image's features, in the family's own form
Effort = Literal["fast", "balanced", "best"]
Settings = TypeVar("Settings", bound=BaseModel)


@dataclass(frozen=True)
class Question:
    """A Type-I request."""

    labels: Sequence[Label]
    path: LabelPath  # of the node that is split; empty for a scene
    within: Mask  # that node's pixels
    others: bool


@dataclass(frozen=True)
class Target:
    """What a Type-II request looks for."""

    label: Label | None
    path: LabelPath  # of the node that the instances belong to; empty for a scene
    evidence: Callable[[], Scores] | None  # computes one map: the Type-I family's log-odds for the label


@dataclass(frozen=True)
class Instance:
    mask: Mask
    score: float  # 0 to 1


class Family:
    def __init__(
        self, entry: FamilyEntry, backend: Backend, texts: dict[str, Texts], effort: Effort = "balanced"
    ) -> None:
        self.entry = entry
        self.backend = backend
        self.effort = effort
        self._texts = texts

    @property
    def texts(self) -> Texts:
        if self.entry.text_encoder not in self._texts:
            raise self.backend.bundle.damaged(f"it lists no text encoder for {self.entry.family}")
        return self._texts[self.entry.text_encoder]

    def read_settings(self, model: type[Settings]) -> Settings:
        try:
            return model.model_validate(self.entry.settings)
        except ValidationError as error:
            raise self.backend.bundle.damaged(f"settings of {self.entry.family}: {first_fault(error)}") from None

    def prompts(self, label: Label, path: LabelPath) -> list[str]:
        """The texts that this family embeds for a label under a path, so that they can be precomputed."""
        return label.wordings if self.entry.text_encoder else []

    def prompts_of(self, knowledge: Knowledge) -> list[str]:
        labels = [(concept.label, path) for path, concepts in knowledge.levels() for concept in concepts]
        return [prompt for label, path in labels for prompt in self.prompts(label, path)]


class TypeI(Family, ABC, Generic[Handle]):
    """Splits a node into named regions."""

    lessons = Lessons()  # what was taught, if the family can be

    def window(self, image: Box, box: Box) -> Box:
        """The part of the image to encode for a node with that box. Features are cached by window."""
        return image

    @abstractmethod
    def encode(self, photo: Photo, window: Box) -> Handle: ...

    @abstractmethod
    def scores(self, handle: Handle, question: Question) -> Scores:
        """Logits whose softmax is a probability, with a map for OTHERS if the question allows them."""

    @abstractmethod
    def evidence(self, handle: Handle, question: Question) -> Scores:
        """One coarse map for each label, in order: the log-odds that a cell shows it."""


class TypeII(Family, ABC, Generic[Handle]):
    """Finds instances."""

    @abstractmethod
    def encode(self, photo: Photo) -> Handle: ...

    @abstractmethod
    def probe(self, handle: Handle, prompt: Prompt, target: Target) -> Instance | None:
        """The one instance that a click, or a correction with further points or a box, points at."""

    @abstractmethod
    def discover(self, handle: Handle, regions: Sequence[tuple[Target, Mask]], stride: int) -> list[list[Instance]]:
        """The instances of each region, without clicks. They may overlap, and reach beyond their region.

        A family that probes on a grid spaces it `stride` pixels apart.
        """

    def segments(self, handle: Handle) -> Floats | None:
        """(n, rows, columns) soft masks over the whole image, of whatever it shows, if regions should follow them."""
        return None
