"""The formats that are polygons only: YOLO segmentation and LabelMe."""

import json
from pathlib import PurePosixPath

import yaml

from virreq_sdk.formats import polygons
from virreq_sdk.formats.readers.labelme import PARTLY_LABELLED
from virreq_sdk.formats.writers.base import Writer
from virreq_sdk.tree import Scene


class YoloWriter(Writer):
    format = "yolo"
    cannot_hold = "parents, crowds, scores or 'not labelled'; the pieces and holes of a mask are joined by seams"

    def add(self, name: str, image: str, scene: Scene) -> None:
        lines = []
        for path, each in self.chosen(scene, crowds=False):
            outline = polygons.join(polygons.trace(each.mask, self.choice.simplify)) / scene.box.size
            lines.append(" ".join([str(self.ids[path] - 1), *(f"{value:.6f}" for value in outline.ravel())]) + "\n")
        self.write(f"labels/{name}.txt", "".join(lines))

    def finish(self) -> None:
        names = {number - 1: "/".join(path) for path, number in self.ids.items()}
        data = {"train": self.image_folder, "val": self.image_folder, "names": names}
        self.write("data.yaml", yaml.safe_dump(data, sort_keys=False, allow_unicode=True))


class LabelMeWriter(Writer):
    format = "labelme"
    cannot_hold = "scores, or parents other than by name; the holes of a mask are joined to its outline by a seam"
    image_folder = "."
    upright = True

    def add(self, name: str, image: str, scene: Scene) -> None:
        shapes = [
            {
                "label": "/".join(path),
                "points": outline.tolist(),
                "group_id": number,
                "shape_type": "polygon",
                "flags": {} if each.role == "instance" else {"crowd" if self.countable[path] else "stuff": True},
            }
            for number, (path, each) in enumerate(self.chosen(scene), 1)
            for outline in polygons.trace(each.mask, self.choice.simplify)
        ]
        data = {
            "version": "5.5.0",
            "flags": {PARTLY_LABELLED: not self.exhaustive(scene)},
            "shapes": shapes,
            "imagePath": PurePosixPath(image).name,
            "imageData": None,
            "imageHeight": scene.box.height,
            "imageWidth": scene.box.width,
        }
        self.write(f"{name}.json", json.dumps(data))
