"""Folders of saved trees."""

import json
from pathlib import Path

from pydantic import BaseModel

from virreq_sdk.errors import InputError
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.annotations import BACKGROUND
from virreq_sdk.formats.dataset import Dataset, naming, samples_of
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.vocabulary import knowledge_of
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath
from virreq_sdk.tree import Scene


class _Head(BaseModel):
    image: tree_file.ImageRecord


class Trees(Dataset):
    format = "trees"
    upright = True

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        # A tree that was cut short still starts with its format's name, and is then reported when it is read.
        return folder.of_split(folder.json_with(tree_file.FORMAT))

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        pairs = []
        for path in files:
            with naming(path):
                name = _Head.model_validate(json.loads(path.read_bytes())).image.name
            pairs.append((folder.named(name, path) if name else folder.paired(path), path))
        self.samples = samples_of(pairs)

    def _knowledge(self) -> Knowledge:
        """Every label that was found or asked for. This reads all the trees."""
        countable: dict[LabelPath, bool] = {}
        for index in range(len(self)):
            scene = self._read(index)
            for node in scene.walk():
                for label in (label for asked in node.requests if asked.kind == "regions" for label in asked.labels):
                    countable.setdefault((*node.path, label), False)
                if node.path and not (node.path == (BACKGROUND,) and scene.requests):  # there, but not asked for
                    counted = node.kind == "instance" or any(asked.kind == "instances" for asked in node.requests)
                    countable[node.path] = counted or countable.get(node.path, False)
        return knowledge_of(countable)

    def _read(self, index: int) -> Scene:
        return tree_file.load(self.samples[index].annotation)

    def photo(self, index: int, tree: Scene) -> Photo:
        photo, sample = super().photo(index, tree), self.samples[index]
        if tree.image_record and not tree.image_record.matches(photo):
            raise InputError(f"{sample.image} is not the image of {sample.annotation}: its hash differs")
        return photo
