"""Cityscapes Panoptic Parts (Meletis and colleagues, 2020)."""

from pathlib import Path

from virreq_sdk.errors import InputError
from virreq_sdk.formats.annotations import Annotation, merged
from virreq_sdk.formats.dataset import Dataset, samples_of
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.id_maps import masks_of, read_ids, size_of
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Scene

ENDING = "_gtFinePanopticParts.tif"
# By label id. The other ids up to 33 are void.
CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
    27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
STRAY_PART = 5  # a few files have it on people, who have four parts


class CityscapesParts(Dataset):
    format = "cityscapes-parts"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        return folder.of_split(folder.ending(ENDING.lower()))

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        pairs = [(folder.named(path.name[: -len(ENDING)] + "_leftImg8bit.png", path), path) for path in files]
        self.samples = samples_of(pairs, folder)

    def _knowledge(self) -> Knowledge:
        return Knowledge.load("cpp")  # it lists the parts in the order of their ids

    def _read(self, index: int) -> Scene:
        ids = read_ids(self.samples[index].annotation)
        segments: dict[tuple[str, int | None], list[tuple[str | None, Mask]]] = {}
        for uid, mask in masks_of(ids).items():
            class_id, instance, part = _unpacked(uid)
            label = CLASSES.get(class_id)
            parts = dict(enumerate(self.vocabulary.children.get((label or "",), ()), 1))
            if not 0 <= class_id <= max(CLASSES) or (label and part not in (0, STRAY_PART, *parts)):
                raise InputError(f"the uid {uid} is unknown: class id {class_id}, part id {part}")
            if label:
                segments.setdefault((label, instance), []).append((parts.get(part), mask))

        annotations = []
        for (label, instance), pieces in segments.items():
            annotation = Annotation(label, merged([mask for _, mask in pieces]), "stuff")
            annotation.parts = [Annotation(name, mask, "stuff") for name, mask in pieces if name]
            if self.vocabulary.countable[(label,)]:
                annotation.role = "crowd" if instance is None else "instance"
            annotations.append(annotation)
        return self._scene(size_of(ids), annotations)


def _unpacked(uid: int) -> tuple[int, int | None, int]:
    """The class, the instance and the part."""
    if uid < 1000:
        return uid, None, 0
    if uid < 100_000:
        return uid // 1000, uid % 1000, 0
    return uid // 100_000, uid // 100 % 1000, uid % 100
