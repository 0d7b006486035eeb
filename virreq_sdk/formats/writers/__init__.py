"""From any dataset to the formats of other tools. docs/datasets.md describes them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike, new_folder
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.writers.base import Choice, Writer, png
from virreq_sdk.formats.writers.coco import CocoPanopticWriter, CocoPolygonWriter, CocoWriter
from virreq_sdk.formats.writers.label_images import LabelImageWriter
from virreq_sdk.formats.writers.outlines import LabelMeWriter, YoloWriter
from virreq_sdk.formats.writers.trees import TreeWriter
from virreq_sdk.progress import track
from virreq_sdk.tree import Scene

__all__ = ["WRITERS", "Choice", "Written", "write_dataset"]

_ALL: list[type[Writer]] = [
    TreeWriter, CocoWriter, CocoPolygonWriter, CocoPanopticWriter, LabelImageWriter, YoloWriter, LabelMeWriter
]  # fmt: skip
WRITERS = {writer.format: writer for writer in _ALL}


@dataclass(frozen=True)
class Written:
    images: int
    masks: int
    cannot_hold: str  # what the format has no place for
    losses: dict[str, int]  # what that cost this dataset


def write_dataset(
    dataset: Dataset, format: str, out: PathLike, choice: Choice | None = None, copy_images: bool = True
) -> Written:
    """Write into a new folder, which appears only when it is complete."""
    if format not in WRITERS:
        raise InputError(f"the format to write is one of {', '.join(WRITERS)}, not {format!r}")
    if copy_images:
        dataset.check_images()
    with new_folder(out) as folder:
        writer = WRITERS[format](folder, dataset.vocabulary, choice or Choice())
        for index, sample in enumerate(track(dataset.samples, "Converting")):
            scene = dataset.tree(index)
            if copy_images:
                suffix, data = _image(dataset, index, scene, writer)
                image = sample.name + suffix
                writer.write(f"{writer.image_folder}/{image}", data)
            else:
                image = sample.name.removesuffix(sample.image.suffix) + sample.image.suffix
            writer.add(sample.name, image, scene)
        writer.finish()
    return Written(len(dataset), writer.masks, writer.cannot_hold, dict(+writer.losses))


def _image(dataset: Dataset, index: int, scene: Scene, writer: Writer) -> tuple[str, bytes]:
    """The image's own file. Where tools would turn it in different ways, a PNG of the pixels under the masks."""
    source, record = dataset.image(index), scene.image_record
    if isinstance(source, Path) and (dataset.orientation(index) == 1 or (dataset.upright and writer.upright)):
        data = source.read_bytes()
        if record and (record.file_sha256 or record.pixels_sha256) not in (None, hashlib.sha256(data).hexdigest()):
            dataset.photo(index, scene)  # another file may still hold the tree's pixels; if not, this raises
        return source.suffix, data
    return ".png", png(dataset.photo(index, scene).pixels)
