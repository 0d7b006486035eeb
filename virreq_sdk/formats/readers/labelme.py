"""LabelMe's JSON files, one for each image."""

import base64
import json
import warnings
from pathlib import Path

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt

from virreq_sdk import rle
from virreq_sdk.errors import InputError
from virreq_sdk.formats import polygons
from virreq_sdk.formats.annotations import BACKGROUND, Annotation, merged
from virreq_sdk.formats.dataset import Dataset, naming, samples_of
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.hierarchy import Flat, Hierarchy
from virreq_sdk.geometry import Box, Size, checked_size
from virreq_sdk.images import open_image
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import spoken
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Scene

PARTLY_LABELLED = "partly labelled"  # a flag of the image
_LINES = ("point", "points", "line", "linestrip")
_ERASERS = ("_background_", "__ignore__")  # LabelMe paints shapes in order, so these cut holes into earlier ones


class _Shape(BaseModel):
    label: str
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None
    group_id: int | None = None
    flags: dict[str, bool] | None = None
    mask: str | None = None

    def flagged(self, flag: str) -> bool:
        return bool(self.flags and self.flags.get(flag))


class _File(BaseModel):
    shapes: list[_Shape]
    flags: dict[str, bool] | None = None
    imagePath: str
    imageData: str | None = None
    imageWidth: PositiveInt
    imageHeight: PositiveInt


class LabelMe(Dataset):
    format = "labelme"
    upright = True

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        return folder.of_split(folder.json_with("shapes"))

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        pairs, lines = [], []
        countable: dict[str, bool] = {}
        for path in files:
            file = _load(path)
            pairs.append((folder.named(file.imagePath, path), path))
            for shape in file.shapes:
                if shape.shape_type in _LINES:
                    lines.append(path)
                elif spoken(shape.label) not in ("ignore", BACKGROUND):
                    countable[shape.label] = countable.get(shape.label, True) and not shape.flagged("stuff")
        if lines:
            warnings.warn(f"{len(lines)} points and lines have no area: left out, as in {lines[0]}", stacklevel=2)
        with naming(folder.source):
            self.hierarchy = Hierarchy(countable, hint)
        self.samples = samples_of(pairs, folder)

    def _knowledge(self) -> Knowledge:
        return self.hierarchy.knowledge

    def image(self, index: int) -> Path | bytes:
        sample = self.samples[index]
        if not sample.image.is_file() and (data := _load(sample.annotation).imageData):
            with naming(sample.annotation):
                return base64.b64decode(data)
        return super().image(index)

    def _read(self, index: int) -> Scene:
        file = _load(self.samples[index].annotation)
        size = checked_size((file.imageWidth, file.imageHeight))
        flats = _flats([shape for shape in file.shapes if shape.shape_type not in _LINES], size)
        annotations = self.hierarchy.nest([flat for flat in flats if flat.name in self.hierarchy.meanings])
        partly = bool(file.flags and file.flags.get(PARTLY_LABELLED))
        ignored = [flat.mask for flat in flats if spoken(flat.name) == "ignore"]
        if ignored and not partly:
            rest = Mask.full(Box(0, 0, *size)) - merged([*ignored, *(each.mask for each in annotations)])
            annotations.append(Annotation(BACKGROUND, rest, "stuff"))
        return self._scene(size, annotations, exhaustive=not (partly or ignored))


def _load(path: Path) -> _File:
    with naming(path):
        return _File.model_validate(json.loads(path.read_bytes()))


def _flats(shapes: list[_Shape], size: Size) -> list[Flat]:
    """One for each group of shapes, and for each shape without a group."""
    drawn = [_run_lengths(shape, size) for shape in shapes]
    rle.check_cost(drawn, size)
    masks: list[Mask] = []
    groups: dict[tuple[str, int | None, int | None], list[int]] = {}
    for number, (shape, counts) in enumerate(zip(shapes, drawn, strict=True)):
        mask = rle.decode(counts, size)
        if shape.label in _ERASERS:
            masks = [earlier - mask for earlier in masks]
        masks.append(mask)
        alone = number if shape.group_id is None else None
        groups.setdefault((spoken(shape.label), shape.group_id, alone), []).append(number)
    return [
        Flat(shapes[group[0]].label, merged([masks[number] for number in group]), shapes[group[0]].flagged("crowd"))
        for group in groups.values()
    ]


def _run_lengths(shape: _Shape, size: Size) -> rle.Counts:
    kind = shape.shape_type or "polygon"
    if kind in ("polygon", "oriented_rectangle") or (kind == "rectangle" and len(shape.points) == 4):
        return polygons.run_lengths([shape.points], size)
    if kind not in ("rectangle", "circle", "mask") or len(shape.points) != 2:
        raise InputError(f"{shape.label!r} is a {kind} of {len(shape.points)} points, which cannot be filled")
    (x0, y0), (x1, y1) = shape.points
    if kind == "circle":
        rim = complex(x0, y0) + complex(x1 - x0, y1 - y0) * np.exp(2j * np.pi * np.arange(180) / 180)
        return polygons.run_lengths([rim.view(float)], size)
    if kind == "rectangle":
        return polygons.run_lengths([[x0, y0, x1, y0, x1, y1, x0, y1]], size)
    with open_image(base64.b64decode(shape.mask or ""), f"the mask of {shape.label!r}") as image:
        patch = Mask.of(np.asarray(image.convert("L")) > 0, int(x0), int(y0))
    return rle.encode(patch & Mask.full(Box(0, 0, *size)), size)["counts"]
