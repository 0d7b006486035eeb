"""Turns labelled scenes into the sums of `Lessons`, one scene at a time."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from virreq_sdk.arrays import Floats
from virreq_sdk.errors import InputError
from virreq_sdk.images import Photo
from virreq_sdk.labels import Label, LabelPath, spoken
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.models.base import Question, TypeI
from virreq_sdk.models.clip_dino import ClipDino
from virreq_sdk.models.lessons import Key, Lessons, Sums
from virreq_sdk.teaching.examples import Example, examples_of
from virreq_sdk.tree import Scene

UNLABELLED = 0.15  # the weight of "probably none of the labels", beside 1 for a cell that is known
SIDED = re.compile(r"left|right|\b[lr]\b|\bport\b|starboard|driver|passenger")


def teach(family: TypeI[Any], scenes: Iterable[Scene]) -> Lessons:
    """The family's lessons, with these scenes added."""
    if not isinstance(family, ClipDino):
        raise InputError(f"only the default Type-I family can be taught: train {family.entry.family} instead")
    if isinstance(scenes, Scene) or not isinstance(scenes, Iterable):
        raise InputError("teach takes a list of scenes")
    # Two passes, since a label that one scene shows is also taught by the scenes that show other things in its place.
    # A dataset reads its scenes anew each time, so that only one is in memory.
    scenes = list(scenes) if iter(scenes) is scenes else scenes
    shown: dict[LabelPath, set[str]] = {}
    for scene in scenes:
        for example in _examples(scene):
            if example.regions or example.mistakes:
                shown.setdefault(_parent(example), set()).update(example.regions)
    if not shown:
        raise InputError("the examples hold no labelled region: attach masks, click instances or remove mistakes first")
    totals = _Totals(family)
    for scene in scenes:
        for example in _examples(scene):
            assert scene.photo
            labels = shown.get(_parent(example), set())
            if not (labels or example.mistakes):
                continue
            totals.add(scene.photo, example, labels, mirrored=False)
            # A mirror image is a second example for free, unless the labels tell left from right.
            if not any(SIDED.search(label) for label in labels):
                totals.add(scene.photo, example, labels, mirrored=True)
    return family.lessons.extended(totals.grams, totals.sums)


def _examples(scene: Scene) -> list[Example]:
    if not isinstance(scene, Scene):
        raise InputError(f"teach takes scenes, not {type(scene).__name__}")
    if scene.photo is None:
        raise InputError("teaching needs each tree's image: open it with recognizer.restore(path, image=...)")
    with scene.lock:
        return list(examples_of(scene))


def _parent(example: Example) -> LabelPath:
    return tuple(map(spoken, example.path))


class _Totals:
    def __init__(self, family: ClipDino) -> None:
        self.family = family
        self.grams: dict[Key, Floats] = {}
        self.sums: dict[LabelPath, Sums] = {}

    def add(self, photo: Photo, example: Example, shown: set[str], mirrored: bool) -> None:
        family, names = self.family, sorted(shown | set(example.mistakes))
        handle = family.encode(photo, family.window(photo.box, example.shape.box), mirrored)
        features = family.teachable(handle)
        question = Question(list(map(Label, names)), example.path, example.shape, others=True)
        text = family.text_shares(handle, question)[1:]

        def share(mask: Mask) -> Floats:
            return mask.coverage(handle.window, handle.cells).ravel()

        def count(labels: Iterable[str], weights: Floats, truth: Floats, present: Sequence[str] = ()) -> None:
            rows, cells = [names.index(label) for label in labels], np.flatnonzero(weights > 0.01)
            if rows and cells.size:
                root = np.sqrt(weights[cells], dtype=np.float32)
                scaled = features[cells] * root[:, None]
                key = _parent(example), frozenset(names[row] for row in rows)
                self.grams[key] = scaled.T @ scaled + self.grams.get(key, 0)
                products = ((shares[rows][:, cells] * root) @ scaled for shares in (truth, text))
                for row, found, said in zip(rows, *products, strict=True):
                    amounts = float(truth[row] @ weights), float(weights.sum())
                    path, new = (*key[0], names[row]), Sums(found, said, int(names[row] in present), *amounts)
                    self.sums[path] = new + self.sums[path] if path in self.sums else new

        truth = np.stack([share(example.regions.get(name, EMPTY)) for name in names])
        wrong = Mask.union(example.mistakes.values())
        rest = share(example.shape - Mask.union([*example.regions.values(), wrong, example.doubtful]))
        # A small region counts for more than its area, or thin things would never win a cell.
        labelled = (truth.sum(axis=1) + 3) ** -0.5 @ truth
        labelled *= truth.sum() / max(labelled.sum(), 1e-6)
        targets = truth / np.maximum(truth.sum(axis=0) + rest, 1e-6)  # a cell's part outside the node does not count
        present = [] if mirrored else list(example.regions)
        if shown <= example.complete:
            count(shown, labelled + rest, targets, present)
        else:
            doubt = UNLABELLED * bool(example.regions) * (1 - example.sampled * text.sum(axis=0))
            count(shown, labelled + rest * doubt, targets, present)
            count(shown & example.complete, rest * (1 - doubt), targets)
        for name, mask in example.mistakes.items():
            count([name], share(mask), truth)
