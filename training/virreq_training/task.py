"""What the loop needs to know of a network: the targets of an image, the losses of a batch, and validation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from virreq_sdk.arrays import Pixels
from virreq_sdk.knowledge import Concept, Knowledge
from virreq_sdk.labels import spoken
from virreq_sdk.tree import Scene
from virreq_training.augment import View
from virreq_training.text import BARE_NAMES, TextModel, embed

Targets = TypeVar("Targets")
Total = Callable[[Tensor], Tensor]  # the sum of a count over all processes
Run = Callable[[Pixels], Any]  # the task's `forward` on one image, without gradients


class Lexicon:
    """The labels that a network is scored against. It reads only their text, so one name is one label on any level."""

    def __init__(self, concepts: Iterable[Concept], text: TextModel = BARE_NAMES) -> None:
        self.text = text
        groups: dict[str, dict[str, None]] = {}
        for concept in concepts:
            groups.setdefault(spoken(concept.label.name), {}).update(dict.fromkeys(concept.label.wordings))
        self.numbers = {name: number for number, name in enumerate(groups)}
        self.wordings = [list(group) for group in groups.values()]
        self.every = tuple(wording for group in self.wordings for wording in group)

    def __len__(self) -> int:
        return len(self.numbers)

    def number(self, label: str) -> int:
        return self.numbers[spoken(label)]

    def embeddings(self, turn: int = 0) -> Tensor:
        """(labels, width). A label's synonyms take turns, so that each of them is learnt."""
        if not self.wordings:
            return torch.empty(0)
        counts = torch.tensor([len(group) for group in self.wordings])
        return embed(self.every, self.text)[counts.cumsum(0) - counts + turn % counts]


class Task(ABC, Generic[Targets]):
    """It holds no weights, so that it is cheap to send to a data loader's workers."""

    lexicon: Lexicon
    knowledge: Knowledge
    unit = "a mask"

    @property
    def wanted(self) -> str:
        """What a tree needs, to teach anything."""
        return f"{self.unit} of the labels ({', '.join(list(self.lexicon.numbers)[:5])})"

    @abstractmethod
    def teaches(self, tree: Scene) -> bool:
        """Whether this tree has any mask to learn from."""

    @abstractmethod
    def suits(self, tree: Scene, view: View) -> bool:
        """If not, another view is drawn, a few times."""

    @abstractmethod
    def targets(self, tree: Scene, view: View, random: np.random.Generator) -> Targets: ...

    def inputs(self, pixels: Pixels, targets: Targets) -> Pixels:
        """What the network sees of a view: (..., height, width, channels)."""
        return pixels

    @abstractmethod
    def forward(self, network: Any, images: Tensor, embeddings: Tensor) -> Any: ...

    @abstractmethod
    def losses(self, outputs: Any, targets: Sequence[Targets], total: Total) -> dict[str, Tensor]:
        """This process's shares: summed over all processes, they are the losses of the whole batch."""

    @abstractmethod
    def validate(self, run: Run, truths: Iterable[Scene]) -> dict[str, float]:
        """Figures in percent, by name."""
