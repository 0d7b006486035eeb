"""The full ADE20K release of 2021, mapped to the paper's classes."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, Field, PositiveInt

from virreq_sdk.formats.annotations import Annotation, clip_parts
from virreq_sdk.formats.dataset import Dataset, naming, samples_of
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.id_maps import read_ids
from virreq_sdk.formats.readers.ade20k_classes import SCENE_CLASSES
from virreq_sdk.formats.vocabulary import Vocabulary, knowledge_of
from virreq_sdk.geometry import checked_size
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Scene

VISIBLE = 255  # 128 marks what other objects hide
_BY_INDEX = {index: name for name, indices in SCENE_CLASSES.items() for index in indices}


class _Links(BaseModel):
    part_level: int
    ispartof: int | list[int]


class _Object(BaseModel):
    id: int
    name: str
    name_ndx: int
    instance_mask: str
    parts: _Links

    @property
    def names(self) -> list[str]:
        """The labels that it may go by. An object outside the 150 classes never borrows a name of theirs."""
        words = self.name.split(", ")
        if self.parts.part_level:
            return words
        if self.name_ndx in _BY_INDEX:
            return [_BY_INDEX[self.name_ndx]]
        return [word for word in words if word not in SCENE_CLASSES]


class _Image(BaseModel):
    imsize: list[PositiveInt] = Field(min_length=2)  # height, width
    object: list[_Object] | _Object = []

    def under(self, parent: _Object | None) -> list[_Object]:
        objects = self.object if isinstance(self.object, list) else [self.object]
        if parent is None:
            return [each for each in objects if each.parts.part_level == 0]
        level = parent.parts.part_level + 1
        return [each for each in objects if (each.parts.part_level, each.parts.ispartof) == (level, parent.id)]


class _File(BaseModel):
    annotation: _Image


class Ade20k(Dataset):
    """Keeps what the `ade20k` preset has. A user's knowledge base chooses other parts, and may add objects."""

    format = "ade20k"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        return folder.of_split(folder.json_with("annotation", "imsize"))

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        self.hint = hint
        self.samples = samples_of([(folder.paired(path), path) for path in files], folder)

    def _knowledge(self) -> Knowledge:
        preset = Knowledge.load("ade20k")
        if self.hint is None:
            return preset
        # The scene classes stay, or a guess that lies on one of them would be excused as lying on void.
        scene = {(concept.label.name,): concept.countable for concept in preset.concepts}
        return knowledge_of(scene | Vocabulary(self.hint).countable)

    def _read(self, index: int) -> Scene:
        file, image = self.samples[index].annotation, self._objects(index)
        size = checked_size((image.imsize[1], image.imsize[0]))

        def kept(parent: _Object | None, above: LabelPath) -> Iterator[Annotation]:
            for each in image.under(parent):
                if label := next((name for name in each.names if (*above, name) in self.vocabulary.countable), None):
                    path = (*above, label)
                    ids = read_ids(file.with_suffix("") / Path(each.instance_mask).name, size)
                    parts = list(kept(each, path))
                    countable = self.vocabulary.countable[path]
                    yield Annotation(label, Mask.of(ids == VISIBLE), "instance" if countable else "stuff", parts)

        objects = list(kept(None, ()))
        for each in objects:
            clip_parts(each)
        return self._scene(size, objects)

    def census(self, index: int) -> list[tuple[LabelPath, bool]]:
        """With every part that was labelled, whether the knowledge base has it or not. Stuff keeps no parts."""
        image, known = self._objects(index), self.vocabulary.countable

        def parts(parent: _Object, above: LabelPath) -> Iterator[tuple[LabelPath, bool]]:
            for each in image.under(parent):
                yield (*above, each.names[0]), False
                yield from parts(each, (*above, each.names[0]))

        found: list[tuple[LabelPath, bool]] = []
        for each in image.under(None):
            if path := next(((name,) for name in each.names if (name,) in known), None):
                found += [(path, True), *parts(each, path)] if known[path] else [(path, False)]
        return found

    def _objects(self, index: int) -> _Image:
        path = self.samples[index].annotation
        with naming(path):
            return _File.model_validate(json.loads(path.read_text("latin-1"))).annotation
