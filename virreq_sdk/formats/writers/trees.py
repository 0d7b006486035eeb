"""Saved trees, each beside its image."""

from pathlib import Path, PurePosixPath

from virreq_sdk.errors import InputError
from virreq_sdk.files import sha256
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.formats.writers.base import Choice, Writer
from virreq_sdk.tree import Scene


class TreeWriter(Writer):
    format = "trees"
    cannot_hold = ""
    image_folder = "."
    upright = True

    def __init__(self, folder: Path, vocabulary: Vocabulary, choice: Choice) -> None:
        if choice.level or choice.kind:
            raise InputError("a tree holds every level and kind: leave out --level and --kind")
        super().__init__(folder, vocabulary, choice)

    def add(self, name: str, image: str, scene: Scene) -> None:
        assert scene.image_record
        if (copy := self.folder / image).exists():
            named = {"name": PurePosixPath(image).name, "file_sha256": sha256(copy)}
            scene.image_record = scene.image_record.model_copy(update=named)
        self.masks += sum(1 for _ in scene.walk()) - 1
        self.write(f"{name}.json", tree_file.to_bytes(scene))
