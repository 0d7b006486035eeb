"""Pixel IoU of each label path."""

from collections import Counter

from virreq_sdk.formats.annotations import merged, settled_labels
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.labels import LabelPath
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.tree import Node, Scene


class PixelIou:
    """A pixel counts for a path if the truth labels it at that level, or says that it is not this label."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.shared = Counter[LabelPath]()
        self.union = Counter[LabelPath]()

    def add(self, truth: Scene, prediction: Scene) -> None:
        nodes = _by_path(truth)
        true = {path: merged([node.shape for node in group]) for path, group in nodes.items()}
        guessed = _by_path(prediction)
        labelled = {
            level: merged([mask for path, mask in true.items() if len(path) == level])
            for level in {len(path) for path in true}
        }
        for path in filter(self.vocabulary.countable.__contains__, true | guessed):
            mask, guess = true.get(path, EMPTY), merged([node.shape for node in guessed.get(path, [])])
            known = labelled.get(len(path), EMPTY)
            settled = [node.shape for node in nodes.get(path[:-1], []) if path[-1] in settled_labels(node)]
            shared = mask.overlap(guess)
            self.shared[path] += shared
            self.union[path] += mask.area + _area_on(guess, known, settled) - shared

    def value(self, path: LabelPath) -> float | None:
        return self.shared[path] / self.union[path] if self.union[path] else None


def _by_path(scene: Scene) -> dict[LabelPath, list[Node]]:
    nodes: dict[LabelPath, list[Node]] = {}
    for node in scene.walk():
        nodes.setdefault(node.path, []).append(node)
    return nodes


def _area_on(guess: Mask, known: Mask, settled: list[Mask]) -> int:
    area = guess.overlap(known)
    return area + (guess - known).overlap(merged(settled)) if settled and area < guess.area else area
