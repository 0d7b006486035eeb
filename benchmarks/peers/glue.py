"""The default bundle's three models, joined as a careful user would, in NumPy and OpenCV and with none of the SDK.

It keeps each image's features and each label's embedding, upsamples only labels that win a cell, and looks for
instances on SAM's grid. It leaves out what virreq does for accuracy alone, such as snapping edges.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tokenizers import Tokenizer

from benchmarks.contenders import Contender, Point, Things
from benchmarks.peers.engines import open_engine

MODELS = TEXT, CELLS, SAM_IMAGE, SAM_CLICK = "siglip.text", "cells", "sam.image", "sam.click"
ENCODER, TOKENIZER = "siglip2-b-16", "tokenizer.json"  # the bundle's name for `TEXT`, and the stock file beside it
SAM_SIDE, SAM_GRID = 1024, 256
BACKGROUNDS = ["background", "building", "ground", "tree", "grass", "water", "ceiling", "curtain", "cloth", "wood"]
# Both are high, so that the peers lose no time on specks that virreq would not have taken for instances.
MIN_DEPTH = 8  # in SAM's cells: what is left of a region is not clicked if it is thinner than twice this
MIN_SHARE = 0.05  # of the image, for an instance

Array = Any
Window = tuple[slice, slice]


class Glue(Contender):
    def __init__(self, bundle: Path, kind: str, folder: Path, threads: int | None) -> None:
        """From the bundle come only the patch counts, the prompt templates, and the embeddings that are ready."""
        self.model = open_engine(kind, folder, threads)
        manifest = json.loads((bundle / "manifest.json").read_bytes())
        settings, text = manifest["type1"]["settings"], manifest["text_encoders"][ENCODER]
        self.scene_patches, self.part_patches = settings["scene"]["tokens"], settings["parts"]["tokens"]
        self.finer = settings["finer"]  # DINOv2's cells along a side, for each of SigLIP's patches
        self.templates, self.tokenizer_file = text["templates"], str(folder / TOKENIZER)
        self.tokenizer: Any = None
        with np.load(bundle / text["embeddings"]) as stored:
            self.vectors = dict(zip(stored["prompts"].tolist(), stored["vectors"], strict=True))

    def regions(self, photo: Path, labels: list[str]) -> int:
        self._open(photo)
        return self.relabel(labels)

    def relabel(self, labels: list[str]) -> int:
        return sum(1 for _ in self._regions(labels))

    def clicks(self, points: list[Point], label: str) -> int:
        height, width = self.image.shape[:2]
        for x, y in points:
            logits, ratings = self._click(x / width, y / height)
            self.instance = self._full_size(logits[ratings.argmax()])
        return len(points)

    def parts(self, labels: list[str], parent: str = "person") -> int | None:
        if not self.instance.any():
            return None
        window = _around(self.instance)
        cells = self._encode(self.image[window], self.part_patches)[0]
        scores = cells @ self._embed([f"{label} of a {parent}" for label in labels]).T
        winners, found = _winners(scores - scores.mean(axis=(0, 1)), self.instance[window].shape)
        for index in found:
            mask = np.zeros(self.instance.shape, bool)
            mask[window] = (winners == index) & self.instance[window]
        return len(found)

    def parse(self, photo: Path, things: Things, stuff: list[str]) -> int:
        self._open(photo)
        count, taken = 0, np.zeros((SAM_GRID, SAM_GRID), bool)
        for label, region in self._regions([*things, *stuff]):
            for logits in self._instances(region, taken) if label in things else ():
                self.instance, count = self._full_size(logits), count + 1
                if things[label]:
                    self.parts(things[label], label)
        return count

    def teach(self, examples: Path) -> int:
        """Ridge regression from features to labels, on each image and its mirror image, as virreq does."""
        sums: dict[str, Array] = {}
        files = list((examples / "masks").glob("*.npz"))
        for file in files:
            image = _read(examples / "trees" / f"{file.stem}.jpg")
            for parent, masks in np.load(file).items():
                window = _around(masks.any(axis=0))
                patches = self.scene_patches if parent == "scene" else self.part_patches
                for step in (1, -1):
                    features = np.dstack(self._encode(image[window][:, ::step], patches))[:, ::step]
                    shares = [_resized(mask[window].astype(np.float32), features.shape[1::-1]) for mask in masks]
                    both = np.dstack([features, *shares]).reshape(-1, features.shape[2] + len(masks))
                    sums[parent] = both[:, : features.shape[2]].T @ both + sums.get(parent, 0)
        for total in sums.values():
            np.linalg.solve(total[:, : len(total)] + np.eye(len(total), dtype=np.float32), total[:, len(total) :])
        return len(files)

    def _open(self, photo: Path) -> None:
        self.image = _read(photo)
        self.cells = self._encode(self.image, self.scene_patches)[0]
        self.sam_features: dict[str, Any] = {}

    def _encode(self, image: Array, patches: int) -> list[Array]:
        """SigLIP's and DINOv2's features, each (rows, columns, channels)."""
        sides = np.array(image.shape[1::-1])
        grid = np.rint(sides * np.sqrt(patches / sides.prod())).clip(4, 64).astype(int)
        fine = np.rint(grid * self.finer).astype(int)
        dino_pixels = _resized(image, fine * 14)
        outputs = self.model(CELLS)({"clip_pixels": _resized(dino_pixels, grid * 16), "dino_pixels": dino_pixels})
        return [np.asarray(output).reshape(*fine[::-1], -1) for output in outputs.values()]

    def _embed(self, texts: list[str]) -> Array:
        for text in texts:
            if text not in self.vectors:
                self.tokenizer = self.tokenizer or Tokenizer.from_file(self.tokenizer_file)
                tokens = [self.tokenizer.encode(each.format(text).lower()).ids for each in self.templates]
                vectors = self.model(TEXT)({"tokens": np.array(tokens, np.int32)})["embeddings"]
                self.vectors[text] = _unit(_unit(np.asarray(vectors)).mean(0))
        return np.stack([self.vectors[text] for text in texts])

    def _regions(self, labels: list[str]) -> Iterator[tuple[str, Array]]:
        rivals = [word for word in BACKGROUNDS if word not in labels]
        vectors = self._embed([*labels, *rivals])
        scores = (self.cells.reshape(-1, vectors.shape[1]) @ vectors.T).reshape(*self.cells.shape[:2], -1)
        others = scores[..., len(labels) :].max(axis=2)
        winners, found = _winners(np.dstack([scores[..., : len(labels)], others]), self.image.shape[:2])
        return ((labels[index], winners == index) for index in found if index < len(labels))

    def _click(self, x: float, y: float) -> tuple[Array, Array]:
        """The logits of SAM's masks for a place between 0 and 1, and how it rates them."""
        if not self.sam_features:
            self.sam_features = self.model(SAM_IMAGE)({"pixels": _resized(self.image, (SAM_SIDE, SAM_SIDE))})
        answer = self.model(SAM_CLICK)({**self.sam_features, "point": np.array([x, y], np.float32) * SAM_SIDE})
        return np.asarray(answer["masks"]), np.asarray(answer["ious"])

    def _instances(self, region: Array, taken: Array) -> Iterator[Array]:
        """Click the deepest point of what is left of a region, and take the mask that fits it best. `taken` grows."""
        region = cv2.resize(region.view(np.uint8), (SAM_GRID, SAM_GRID), interpolation=cv2.INTER_NEAREST) > 0
        left = region & ~taken
        while True:
            depths = cv2.distanceTransform(np.pad(left, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
            _, depth, _, (x, y) = cv2.minMaxLoc(depths)
            if depth < MIN_DEPTH:
                return
            offered = np.where(taken, -10, self._click((x + 0.5) / SAM_GRID, (y + 0.5) / SAM_GRID)[0])
            logits = max(offered, key=lambda each: ((each > 0) & left).sum() / ((each > 0) | left).sum())
            mask = logits > 0
            left &= ~mask
            cv2.circle(left.view(np.uint8), (x, y), int(depth), 0, -1)
            if (mask & region).sum() > max(MIN_SHARE * mask.size, mask.sum() / 2):
                taken |= mask
                yield logits

    def _full_size(self, logits: Array) -> Array:
        return cv2.resize(logits, self.image.shape[1::-1]) > 0


def _read(photo: Path) -> Array:
    return cv2.imread(str(photo), cv2.IMREAD_COLOR_RGB)


def _resized(image: Array, size: Array) -> Array:
    filter = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, (int(size[0]), int(size[1])), interpolation=filter)


def _unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _around(mask: Array) -> Window:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    down, across = height // 12, width // 12
    return slice(max(0, y - down), y + height + down), slice(max(0, x - across), x + width + across)


def _winners(scores: Array, shape: tuple[int, int]) -> tuple[Array, list[int]]:
    """From (rows, columns, labels) scores: each pixel's label, and the labels that win a cell."""
    found = np.unique(scores.argmax(axis=2)).tolist()
    best, winners = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.uint16)
    for index in found:
        upsampled = cv2.resize(np.ascontiguousarray(scores[..., index]), shape[::-1])
        np.copyto(winners, index, where=upsampled > best)
        np.maximum(best, upsampled, out=best)
    return winners, found
