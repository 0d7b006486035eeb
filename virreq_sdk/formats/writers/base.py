"""What every writer is, and which masks of a tree it gets."""

import io
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from PIL import Image

from virreq_sdk.arrays import Array
from virreq_sdk.errors import InputError
from virreq_sdk.formats.annotations import Annotation, descend, flatten, merged, settled_labels
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.labels import LabelPath
from virreq_sdk.tree import Scene


@dataclass(frozen=True)
class Choice:
    level: int | None = None  # 1 is the scene's classes, 2 their parts
    kind: Literal["region", "instance"] | None = None  # by default, instances where there are any, else regions
    simplify: float = 0  # how many pixels a polygon may stray from its mask


class Writer(ABC):
    """Writes into a draft folder of its own, so a file need not be atomic."""

    format: ClassVar[str]
    cannot_hold: ClassVar[str]
    image_folder: ClassVar[str] = "images"
    one_level: ClassVar[bool] = False
    upright: ClassVar[bool] = False  # whether its readers apply EXIF rotation

    def __init__(self, folder: Path, vocabulary: Vocabulary, choice: Choice) -> None:
        self.folder, self.choice = folder, choice
        self.level = choice.level or (1 if self.one_level else None)
        self.countable = {
            path: countable and choice.kind != "region"
            for path, countable in vocabulary.countable.items()
            if self.level in (None, len(path)) and (countable or choice.kind != "instance")
        }
        if not self.countable:
            raise InputError("the dataset has no class of that level and kind: `virreq knowledge` lists its classes")
        self.ids = {path: number for number, path in enumerate(self.countable, 1)}
        self.masks = 0
        self.losses = Counter[str]()

    @abstractmethod
    def add(self, name: str, image: str, scene: Scene) -> None:
        """Write one tree. `image` is the image's path from `image_folder`."""

    def finish(self) -> None:  # noqa: B027 (not every format has a file for the whole dataset)
        """Write what describes all the images."""

    def chosen(self, scene: Scene, crowds: bool = True) -> list[tuple[LabelPath, Annotation]]:
        """The masks to write, each followed by its parts. No pixel of a class comes twice."""
        annotations = flatten(scene)
        if self.choice.kind == "region":
            annotations = list(_as_regions(annotations))
        roles = ("instance", "crowd") if self.choice.kind == "instance" else ("instance", "crowd", "rest", "stuff")
        chosen = []
        for path, each in descend(annotations):
            if self.one_level and self.choice.level is None and len(path) > 1:
                self.losses["parts were left out: write them with --level"] += 1
            elif path in self.ids and each.role in roles:
                if crowds or each.role in ("instance", "stuff"):
                    chosen.append((path, each))
                else:
                    self.losses["crowds and leftovers of regions were left out"] += 1
        self.masks += len(chosen)
        return chosen

    def exhaustive(self, scene: Scene) -> bool:
        """Whether a pixel with no mask is known to be of none of the classes that are written."""
        top = {path[0] for path in self.ids if len(path) == 1}
        return bool(top) and top <= settled_labels(scene)

    def write(self, name: str, data: str | bytes) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)


def png(pixels: Array) -> bytes:
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "PNG", compress_level=3)
    return data.getvalue()


def _as_regions(annotations: Sequence[Annotation]) -> Iterator[Annotation]:
    for label in dict.fromkeys(each.label for each in annotations):
        group = [each for each in annotations if each.label == label]
        parts = list(_as_regions([part for each in group for part in each.parts]))
        exhaustive = all(each.exhaustive for each in group)
        yield Annotation(label, merged([each.mask for each in group]), "stuff", parts, exhaustive)
