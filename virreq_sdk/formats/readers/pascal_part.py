"""PASCAL-Part (Chen and colleagues, 2014), with plain words for its abbreviations and a third level."""

import re
import zlib
from pathlib import Path
from typing import Any

from virreq_sdk.errors import InputError, require
from virreq_sdk.formats.annotations import Annotation, clip_parts, merged
from virreq_sdk.formats.dataset import Dataset, samples_of
from virreq_sdk.formats.folder import Folder
from virreq_sdk.formats.id_maps import size_of
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Scene

_VEHICLE = "body, mirror, license plate, door, wheel, headlight, window"
THINGS = {
    "aeroplane": "body, stern, wing, tail, engine, wheel",
    "bicycle": "wheel, saddle, handlebar, chain wheel, headlight",
    "bird": "head[eye, beak], torso, neck, wing, leg, foot, tail",
    "boat": "",
    "bottle": "cap, body",
    "bus": _VEHICLE,
    "car": _VEHICLE,
    "cat": "head[eye, ear, nose], torso, neck, leg, paw, tail",
    "chair": "",
    "cow": "head[eye, ear, muzzle, horn], torso, neck, leg, tail",
    "dining table": "",
    "dog": "head[eye, ear, nose, muzzle], torso, neck, leg, paw, tail",
    "horse": "head[eye, ear, muzzle], torso, neck, leg, hoof, tail",
    "motorbike": "wheel, handlebar, saddle, headlight",
    "person": "head[eye, ear, eyebrow, nose, mouth, hair], torso, neck, arm, hand, leg, foot",
    "potted plant": "pot, plant",
    "sheep": "head[eye, ear, muzzle, horn], torso, neck, leg, tail",
    "sofa": "",
    "train": "head, headlight, coach",
    "tv monitor": "screen",
}
# Left and right, front and back, upper and lower are merged. Other names stay as they are.
_WORDS = {
    "table|diningtable": "dining table",
    "pottedplant": "potted plant",
    "tvmonitor": "tv monitor",
    "[lr](eye|ear|wing|foot|hand|horn)": r"\1",
    "[lr][fb]?[ul]?(arm|leg)": r"\1",
    "[lr]ebrow": "eyebrow",
    "[lr][fb]pa": "paw",
    "[lr][fb]ho": "hoof",
    "[fb]wheel": "wheel",
    "chainwheel": "chain wheel",
    "[fb]liplate": "license plate",
    "(left|right)mirror": "mirror",
    "(front|back|left|right|roof)side": "body",
    "h(front|back|left|right|roof)side": "head",
    "c(front|back|left|right|roof)side": "coach",
}


class PascalPart(Dataset):
    format = "pascal-part"

    @classmethod
    def find(cls, folder: Folder) -> list[Path]:
        return folder.of_split(folder.ending(".mat"))

    def __init__(self, folder: Folder, files: list[Path], hint: Knowledge | None) -> None:
        require("scipy", extra="datasets")
        self.samples = samples_of([(folder.paired(path), path) for path in files], folder)

    def _knowledge(self) -> Knowledge:
        return Knowledge(THINGS)

    def _read(self, index: int) -> Scene:
        from scipy.io import loadmat
        from scipy.io.matlab import MatReadError

        try:
            objects = loadmat(self.samples[index].annotation)["anno"][0, 0]["objects"].ravel()
            size = size_of(objects[0]["mask"])
            parts = [part for each in objects for part in each["parts"].ravel()]
            if any(size_of(each["mask"]) != size for each in (*objects, *parts)):
                raise InputError("its masks differ in size")
            annotations = [self._object(each) for each in objects]
        except (KeyError, IndexError, TypeError, NotImplementedError, MatReadError, zlib.error) as error:
            raise InputError(f"not a PASCAL-Part annotation ({error})") from None
        return self._scene(size, annotations, exhaustive=True)

    def _object(self, stored: Any) -> Annotation:
        label = _word(stored["class"][0])
        if label not in THINGS:
            raise InputError(f"the class {label!r} is unknown")
        masks: dict[str, list[Mask]] = {}
        for part in stored["parts"].ravel():
            masks.setdefault(_word(part["part_name"][0]), []).append(Mask.of(part["mask"] != 0))
        parts = {name: Annotation(name, merged(group), "stuff") for name, group in masks.items()}

        children = self.vocabulary.children
        if face := [parts.pop(name) for name in children.get((label, "head"), ()) if name in parts]:
            # Hair and ears reach beyond the head as it was drawn, so the head grows to hold them.
            head = merged([*masks.get("head", []), *(part.mask for part in face)])
            parts["head"] = Annotation("head", head, "stuff", face)
        if unknown := [name for name in parts if name not in children.get((label,), ())]:
            raise InputError(f"the part {unknown[0]!r} of {label!r} is unknown")
        if (label, "head") in children and "head" in parts:
            parts["head"].role = "instance"
        annotation = Annotation(label, Mask.of(stored["mask"] != 0), "instance", list(parts.values()))
        clip_parts(annotation)
        return annotation


def _word(stored: str) -> str:
    name = re.sub(r"_\d+$", "", str(stored))
    return next((match.expand(word) for short, word in _WORDS.items() if (match := re.fullmatch(short, name))), name)
