"""The field's annotation formats, read as trees. docs/datasets.md describes them."""

from pathlib import Path

from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.readers.ade20k import Ade20k
from virreq_sdk.formats.readers.cityscapes import CityscapesParts
from virreq_sdk.formats.readers.coco import Coco, CocoPanoptic
from virreq_sdk.formats.readers.label_images import CocoStuff, LabelImages, Pairs, SceneParse150
from virreq_sdk.formats.readers.labelme import LabelMe
from virreq_sdk.formats.readers.pascal_part import PascalPart
from virreq_sdk.formats.readers.trees import Trees
from virreq_sdk.knowledge import Knowledge

# A folder is of the first format that finds its files there. Other datasets bring a .mat file too, such as an index.
_ORDER: list[type[Dataset]] = [
    CityscapesParts, Trees, Ade20k, LabelMe, CocoPanoptic, Coco,
    Pairs, CocoStuff, LabelImages, SceneParse150, PascalPart,
]  # fmt: skip
READERS = {reader.format: reader for reader in _ORDER}


def open_dataset(
    source: PathLike,
    *,
    format: str | None = None,
    split: str | None = None,
    knowledge: Knowledge | PathLike | None = None,
    images: PathLike | None = None,
) -> Dataset:
    """Index a folder, or one annotation file. Masks and images are read when they are asked for.

    `knowledge` says which names of a flat format are parts and which are countable, and which of ADE20K's to keep.
    `images` is the folder of the images, if they are not inside `source`.
    """
    if format is not None and format not in READERS:
        raise InputError(f"the format is one of {', '.join(READERS)}, not {format!r}")
    folder = Folder(Path(source), split, None if images is None else Path(images))
    hint = None if knowledge is None else Knowledge.of(knowledge)
    for reader in [READERS[format]] if format else _ORDER:
        if (files := reader.find(folder)) and len(dataset := reader(folder, files, hint)):
            return dataset
    raise InputError(f"{source} holds no annotations in {format or 'a format that virreq reads'}: see docs/datasets.md")
