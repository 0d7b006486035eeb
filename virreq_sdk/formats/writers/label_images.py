"""One PNG of class ids for each image, and the list of the classes."""

import numpy as np

from virreq_sdk.formats.annotations import BACKGROUND, settled_labels
from virreq_sdk.formats.readers.label_images import CLASS_LISTS, UNLABELLED
from virreq_sdk.formats.writers.base import Writer, png
from virreq_sdk.formats.writers.painting import paint
from virreq_sdk.tree import Scene


class LabelImageWriter(Writer):
    format = "labels"
    cannot_hold = "more than one level, instances, overlaps or scores"
    one_level = True

    @property
    def unlabelled(self) -> int:
        return 255 if len(self.ids) < 255 else 65535

    def add(self, name: str, image: str, scene: Scene) -> None:
        ids = np.full(scene.box.shape, self.unlabelled, np.min_scalar_type(self.unlabelled))
        for node in scene.walk():
            labels = {path[-1] for path in self.ids if path[:-1] == node.path}
            if (labels and labels <= settled_labels(node)) or (self.level == 1 and node.path == (BACKGROUND,)):
                ids[node.box.slices()][node.shape.pixels()] = 0
        paint(ids, [(self.ids[path], each.mask) for path, each in self.chosen(scene)], self.losses)
        self.write(f"annotations/{name}.png", png(ids))

    def finish(self) -> None:
        names = {0: BACKGROUND, **{n: "/".join(path) for path, n in self.ids.items()}, self.unlabelled: UNLABELLED[0]}
        self.write(CLASS_LISTS[0], "".join(f"{number}: {name}\n" for number, name in names.items()))
