"""COCO instances and COCO panoptic, in the folders that CVAT and Datumaro expect."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from virreq_sdk import rle
from virreq_sdk.formats import polygons
from virreq_sdk.formats.annotations import Annotation
from virreq_sdk.formats.id_maps import masks_of
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.formats.writers.base import Choice, Writer, png
from virreq_sdk.formats.writers.painting import paint
from virreq_sdk.geometry import Size
from virreq_sdk.labels import LabelPath
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Scene


class CocoWriter(Writer):
    format = "coco"
    cannot_hold = "requests, clicks or removed masks; parents and 'not labelled' are in fields that editors drop"
    image_folder = "images/default"
    file = "annotations/instances_default"

    def __init__(self, folder: Path, vocabulary: Vocabulary, choice: Choice) -> None:
        super().__init__(folder, vocabulary, choice)
        self.images: list[dict[str, Any]] = []
        self.annotations: list[str] = []  # as JSON, which is far smaller than lists of numbers

    def add(self, name: str, image: str, scene: Scene) -> None:
        image_id = self._add_image(image, scene)
        parent_ids: dict[Annotation, int] = {}
        for path, each in self.chosen(scene):
            entry = self._segment(len(self.annotations) + 1, path, each, each.mask)
            entry |= {"image_id": image_id, "segmentation": self._segmentation(each, scene.box.size)}
            custom = {"score": each.score, "parent_id": parent_ids.get(each), "exhaustive": each.exhaustive or None}
            self.annotations.append(json.dumps(entry | {key: v for key, v in custom.items() if v is not None}))
            parent_ids |= dict.fromkeys(each.parts, entry["id"])

    def finish(self) -> None:
        categories = [
            {"id": number, "name": "/".join(path), "supercategory": "", "isthing": int(self.countable[path])}
            for path, number in self.ids.items()
        ]
        head = json.dumps({"info": {}, "licenses": [], "categories": categories, "images": self.images})
        self.write(f"{self.file}.json", f'{head[:-1]}, "annotations": [{", ".join(self.annotations)}]}}')

    def _add_image(self, image: str, scene: Scene) -> int:
        entry = {"id": len(self.images) + 1, "file_name": image, "width": scene.box.width, "height": scene.box.height}
        self.images.append(entry | {"exhaustive": self.exhaustive(scene)})
        return len(self.images)

    def _segment(self, number: int, path: LabelPath, annotation: Annotation, mask: Mask) -> dict[str, Any]:
        return {
            "id": number,
            "category_id": self.ids[path],
            "iscrowd": int(annotation.role in ("crowd", "rest")),
            "area": mask.area,
            "bbox": [mask.box.x0, mask.box.y0, *mask.box.size],
        }

    def _segmentation(self, annotation: Annotation, size: Size) -> Any:
        return rle.encode(annotation.mask, size)


class CocoPolygonWriter(CocoWriter):
    format = "coco-polygons"
    cannot_hold = f"holes, which are joined to their outline by a seam, nor {CocoWriter.cannot_hold}"

    def _segmentation(self, annotation: Annotation, size: Size) -> Any:
        if annotation.role in ("crowd", "rest"):  # always RLE in COCO
            return super()._segmentation(annotation, size)
        return [polygon.ravel().tolist() for polygon in polygons.trace(annotation.mask, self.choice.simplify)]


class CocoPanopticWriter(CocoWriter):
    format = "coco-panoptic"
    cannot_hold = "more than one level, overlaps, scores or 'not there': a pixel without a mask is void"
    file = "annotations/panoptic_default"
    one_level = True

    def add(self, name: str, image: str, scene: Scene) -> None:
        chosen = dict(enumerate(self.chosen(scene), 1))
        # A class has one segment of stuff, or one crowd, in an image, however many parents it lies in.
        firsts: dict[tuple[LabelPath, int | None], int] = {}
        numbered = [
            (firsts.setdefault((path, number if each.role == "instance" else None), number), each.mask)
            for number, (path, each) in chosen.items()
        ]
        ids = np.zeros(scene.box.shape, "<u4")
        paint(ids, numbered, self.losses)
        self.write(f"{self.file}/{name}.png", png(ids[..., None].view(np.uint8)[..., :3]))
        segments = [self._segment(number, *chosen[number], mask) for number, mask in masks_of(ids).items() if number]
        entry = {"image_id": self._add_image(image, scene), "file_name": f"{name}.png", "segments_info": segments}
        self.annotations.append(json.dumps(entry))
