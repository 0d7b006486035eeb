"""COCO instances and COCO panoptic."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, TypeAdapter

from virreq_sdk import rle
from virreq_sdk.errors import InputError
from virreq_sdk.formats import polygons
from virreq_sdk.formats.dataset import Dataset, naming, samples_of
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.hierarchy import Flat, Hierarchy
from virreq_sdk.formats.id_maps import masks_of, read_ids
from virreq_sdk.geometry import Size, checked_size
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Scene

Id = int | str


class _Image(BaseModel):
    id: Id
    file_name: str
    width: PositiveInt
    height: PositiveInt
    exhaustive: bool = True


class _Category(BaseModel):
    id: Id
    name: str
    isthing: bool = True


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[Any]  # checked when their image is read


class _Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[int]


class _Segment(BaseModel):
    id: Id | None = None
    category_id: Id
    iscrowd: bool = False
    segmentation: _Rle | list[list[float]] | None = None
    score: float | None = None
    parent_id: Id | None = None
    exhaustive: bool = False
    attributes: Any = None

    @property
    def crowd(self) -> bool:
        """CVAT sets `iscrowd` on every mask that is not a polygon. Its attribute `occluded` gives it away."""
        return self.iscrowd and not (isinstance(self.attributes, dict) and "occluded" in self.attributes)


class _Panoptic(BaseModel):
    file_name: str
    segments_info: list[_Segment]


_SEGMENTS, _PANOPTIC = TypeAdapter(list[_Segment]), TypeAdapter(tuple[_Panoptic])


class Coco(Dataset):
    format = "coco"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        files = folder.json_with("segmentation", "categories", "images") or folder.json_with("categories", "images")
        return folder.of_split([path for path in files if "keypoints" not in path.name] or files, by_name=True)

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        if len(files) > 1:
            raise InputError(f"{folder.source} holds several COCO files: name one, such as {files[0]} or {files[1]}")
        with naming(files[0]):
            data = _File.model_validate(json.loads(files[0].read_bytes()))
            self.names = {category.id: category.name for category in data.categories}
            self.hierarchy = Hierarchy({category.name: category.isthing for category in data.categories}, hint)
            grouped: dict[Id | float, list[Any]] = {image.id: [] for image in data.images}
            if len(grouped) < len(data.images):
                raise InputError("two images have the same id")
            for entry in data.annotations:
                owner = entry.get("image_id") if isinstance(entry, dict) else None
                if not isinstance(owner, Id | float) or owner not in grouped:
                    raise InputError(f"an annotation is of the image {owner!r}, which is not under 'images'")
                grouped[owner].append(entry)
        self.images = data.images
        # As text, an image's annotations take a fraction of the memory, and forked workers share it.
        self.entries = [json.dumps(entries) for entries in grouped.values()]
        self.samples = samples_of([(folder.named(image.file_name, files[0]), files[0]) for image in data.images])

    def _knowledge(self) -> Knowledge:
        return self.hierarchy.knowledge

    def _read(self, index: int) -> Scene:
        image = self.images[index]
        size = checked_size((image.width, image.height))
        segments, masks, flats = _SEGMENTS.validate_json(self.entries[index]), [], []
        for segment in segments:
            with _naming(segment, image):
                masks.append(_run_lengths(segment, size))
        rle.check_cost(masks, size)
        for segment, counts in zip(segments, masks, strict=True):
            with _naming(segment, image):
                flats.append(self._flat(segment, rle.decode(counts, size)))
        return self._scene(size, self.hierarchy.nest(flats), image.exhaustive)

    def _flat(self, segment: _Segment, mask: Mask) -> Flat:
        if segment.category_id not in self.names:
            raise InputError(f"the category id {segment.category_id!r} is not under 'categories'")
        if segment.score is not None and not 0 <= segment.score <= 1:
            raise InputError(f"a score lies between 0 and 1, not at {segment.score}")
        name = self.names[segment.category_id]
        return Flat(name, mask, segment.crowd, segment.score, segment.exhaustive, segment.id, segment.parent_id)


@contextmanager
def _naming(segment: _Segment, image: _Image) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"annotation {segment.id} of {image.file_name}: {error}") from None


def _run_lengths(segment: _Segment, size: Size) -> rle.Counts:
    stored = segment.segmentation
    if not stored:
        raise InputError("it has no segmentation: a box alone is not a mask")
    if isinstance(stored, list):
        return polygons.run_lengths(stored, size)
    if stored.size[::-1] != size:
        raise InputError(f"its mask is {stored.size[1]}x{stored.size[0]}, but the image is {size[0]}x{size[1]}")
    return stored.counts


class CocoPanoptic(Coco):
    format = "coco-panoptic"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        return folder.of_split(folder.json_with("segments_info", "categories"), by_name=True)

    def _read(self, index: int) -> Scene:
        image, file = self.images[index], self.samples[index].annotation
        if self.entries[index] == "[]":
            raise InputError(f"{image.file_name} has no entry under 'annotations'")
        (entry,) = _PANOPTIC.validate_json(self.entries[index])
        size = checked_size((image.width, image.height))
        if ".." in Path(entry.file_name).parts or Path(entry.file_name).anchor:
            raise InputError(f"{entry.file_name} leads out of the dataset's folder")
        png = file.with_suffix("") / entry.file_name
        masks: dict[Any, Mask] = masks_of(read_ids(png, size, packed=True))
        if odd := (set(masks) ^ {segment.id for segment in entry.segments_info}) - {0}:
            raise InputError(f"the segment id {odd.pop()} is in only one of {png} and its 'segments_info'")
        flats = [self._flat(segment, masks[segment.id]) for segment in entry.segments_info if segment.id]
        return self._scene(size, self.hierarchy.nest(flats))
