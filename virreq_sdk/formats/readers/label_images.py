"""Images with one label image each, whose pixels are class ids."""

import codecs
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from virreq_sdk.errors import InputError
from virreq_sdk.files import read_list
from virreq_sdk.formats.annotations import BACKGROUND, Annotation
from virreq_sdk.formats.dataset import Dataset, naming, samples_of
from virreq_sdk.formats.folder import LABEL_SUFFIXES, Folder
from virreq_sdk.formats.hierarchy import Flat, Hierarchy
from virreq_sdk.formats.id_maps import masks_of, read_ids, size_of
from virreq_sdk.formats.readers.ade20k_classes import SCENE_CLASSES
from virreq_sdk.formats.vocabulary import knowledge_of
from virreq_sdk.geometry import Box, Size
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import checked_name, spoken
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.tree import Scene

CLASS_LISTS = ("classes.txt", "labels.txt", "class_names.txt")
UNLABELLED = ("unlabelled", "unlabeled", "void", "ignore")


class LabelImages(Dataset):
    format = "labels"
    has_instances = False
    remedy = "add it to the class list"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        return _label_images(folder) if folder.near(*CLASS_LISTS) else []

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        listed = self._class_names(folder)
        self.is_binary = listed.keys() == {0, 1}  # such masks are often saved in black and white
        self.names = {255: UNLABELLED[0], 65535: UNLABELLED[0]} | listed
        classes = [name for name in self.names.values() if spoken(name) not in (*UNLABELLED, BACKGROUND)]
        self.hierarchy = Hierarchy(dict.fromkeys(classes, False), hint)
        self.samples = samples_of([(folder.paired(path), path) for path in files], folder)

    def _class_names(self, folder: Folder) -> dict[int, str]:
        path = folder.near(*CLASS_LISTS)
        assert path
        with naming(path):
            return _class_list(read_list(path))

    def _knowledge(self) -> Knowledge:
        return self.hierarchy.knowledge

    def _read(self, index: int) -> Scene:
        size, masks = _known_masks(self.samples[index].annotation, self.names, self.remedy)
        if self.is_binary and 255 in masks and 1 not in masks:
            warnings.warn("the id 255 counts as not labelled: if it is the class, list it as `255: name`", stacklevel=2)
        named = [(self.names[value], mask) for value, mask in masks.items()]
        flats = [Flat(name, mask, crowd=True) for name, mask in named if name in self.hierarchy.meanings]
        annotations = self.hierarchy.nest(flats)
        exhaustive = not any(spoken(name) in UNLABELLED for name, _ in named)
        if not exhaustive:
            annotations += [Annotation(BACKGROUND, mask, "stuff") for name, mask in named if spoken(name) == BACKGROUND]
        return self._scene(size, annotations, exhaustive)


class CocoStuff(LabelImages):
    """The stuff-and-thing maps of COCO-Stuff, whose pixels are one less than the ids in its labels.txt."""

    format = "coco-stuff"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        path = folder.near("labels.txt")
        words = path.read_bytes().removeprefix(codecs.BOM_UTF8).split() if path else []
        return _label_images(folder) if words[:4] == b"0: unlabeled 1: person".split() and b"182:" in words else []

    def _class_names(self, folder: Folder) -> dict[int, str]:
        return {number - 1: name for number, name in super()._class_names(folder).items() if number}


class SceneParse150(LabelImages):
    format = "sceneparse150"
    remedy = "SceneParse150 has 1 to 150, and 0 for unlabelled; for another numbering, add a classes.txt"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        named = folder.near("objectInfo150.txt") or any(path.name.startswith("ADE_") for path in folder.files)
        return _label_images(folder) if named else []

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        super().__init__(folder, files, hint)
        del self.names[255]  # it betrays a copy that counts from 0, whose every class would be off by one

    def _class_names(self, folder: Folder) -> dict[int, str]:
        return dict(enumerate([UNLABELLED[0], *SCENE_CLASSES]))


class _Task(BaseModel):
    parent: str | None = None
    labels: list[str]


class Pairs(Dataset):
    """The regions of the scene, or the parts of one class, as task.json says."""

    format = "pairs"
    has_instances = False
    unlabelled, outside = 254, 255

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        return folder.of_split(folder.ending(".png")) if folder.near("task.json") else []

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        path = folder.near("task.json")
        assert path
        with naming(path):
            task = _Task.model_validate(json.loads(path.read_bytes()))
            self.above = (checked_name(task.parent),) if task.parent else ()
            self.labels = dict(enumerate(map(checked_name, task.labels)))
        self.samples = samples_of([(folder.paired(path), path) for path in files], folder)

    def _knowledge(self) -> Knowledge:
        return knowledge_of({(*self.above, label): False for label in self.labels.values()})

    def _read(self, index: int) -> Scene:
        known = self.labels | {self.unlabelled: "", self.outside: ""}
        size, masks = _known_masks(self.samples[index].annotation, known, "add it to 'labels' in task.json")
        annotations = [Annotation(known[value], mask, "stuff") for value, mask in masks.items() if known[value]]
        if self.above:
            parent = Mask.full(Box(0, 0, *size)) - masks.get(self.outside, EMPTY)
            annotations = [Annotation(self.above[0], parent, "stuff", annotations)]
        return self._scene(size, annotations)


def _class_list(text: str) -> dict[int, str]:
    """One name a line, counted from 0, or lines such as `7: road`. A guess would shift every class."""
    stripped = (line.strip().removesuffix(",") for line in text.split("\n"))
    if not (lines := {number: line for number, line in enumerate(stripped, 1) if line}):
        raise InputError("it is empty: name one class on each line")
    if all(re.search(r"\D[:,;=]\s*\d+$", line) for line in lines.values()):
        raise InputError(f"line {min(lines)}: the id comes before the name, as in `7: road`")
    matches = {number: re.fullmatch(r"(\d+)(?:\s*[:,;]\s*|\s+)(.+)", line) for number, line in lines.items()}
    entries = {number: (int(match[1]), match[2]) for number, match in matches.items() if match}
    if bare := lines.keys() - entries.keys():
        if len(entries) > len(bare) and min(entries.values())[0] <= 1:  # under a heading, say
            raise InputError(f"line {min(bare)} has no id, unlike the others: remove it, or write it as `7: road`")
        first = -1 if lines[min(lines)] == "__ignore__" else 0  # as LabelMe counts its labels.txt
        entries = dict(zip(lines, enumerate(lines.values(), first), strict=True))
    names: dict[int, str] = {}
    for number, (id, name) in entries.items():
        try:
            if id in names:
                raise InputError("two classes have the same id")
            names[id] = checked_name(name)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    return names


def _label_images(folder: Folder) -> list[Path]:
    """Those in a folder such as `annotations` or `masks`, or else those that lie beside a JPEG of their name."""
    files = folder.ending(*LABEL_SUFFIXES)
    photos = {path.with_suffix("") for path in folder.ending(".jpg", ".jpeg")}
    apart = [path for path in files if folder.is_label_image(path)]
    return folder.of_split(apart or (files if any(path.with_suffix("") in photos for path in files) else []))


def _known_masks(path: Path, known: Mapping[int, str], remedy: str) -> tuple[Size, dict[int, Mask]]:
    ids = read_ids(path)
    masks = masks_of(ids)
    if unknown := [value for value in masks if value not in known]:
        raise InputError(f"the label id {unknown[0]} is unknown: {remedy}")
    return size_of(ids), masks
