"""The images of a run: which train and which validate, and how they are read."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from virreq_sdk.errors import InputError
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.vocabulary import knowledge_of
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath, spoken
from virreq_sdk.tree import Node, Scene
from virreq_training.recipe import Recipe, Source

MAX_HELD_BACK = 200


@dataclass(frozen=True)
class Example:
    dataset: Dataset
    index: int
    exhaustive: bool = False  # these three are `Source`'s
    keep: tuple[float, ...] = ()
    without: frozenset[LabelPath] = frozenset()

    @property
    def key(self) -> int:
        """As good as random, but the same for an image in every run, and under every version of its labels."""
        name = self.dataset.samples[self.index].image.name
        return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8], "big")

    def read(self) -> Scene:
        scene = self.dataset[self.index]
        if self.exhaustive:
            scene.requests = [replace(request, exhaustive=True) for request in scene.requests]
        forget(scene, self.without)
        thin(scene, self.keep, np.random.default_rng(self.key))
        return scene


@dataclass(frozen=True)
class Material:
    training: Sequence[Example]
    validation: Sequence[Example]
    knowledge: Knowledge


def open_material(recipe: Recipe, path: str | None = None) -> Material:
    """`path` stands in for every source that names none."""
    if path and all(source.path for source in (*recipe.data, *recipe.validation)):
        raise InputError("the config names its datasets already: leave out --data, or their paths")
    groups = [_examples(source, recipe, path) for source in recipe.data]
    training = [each for group in groups for each in group]
    validation = [each for source in recipe.validation for each in _examples(source, recipe, path)]
    if not validation:
        training, validation = hold_back(training, recipe.held_back)
    known: dict[LabelPath, bool] = {}  # whether each label so far is countable
    usable, training = set(training), []
    for source, group in zip(recipe.data, groups, strict=True):
        labels = _labels(group[0])
        examples = [each for each in group if each in usable]
        if source.shots:
            old = {tuple(map(spoken, label)) for label in known}
            examples = few_shots(examples, [new for new in labels if tuple(map(spoken, new)) not in old], source.shots)
        training += examples * source.repeat
        known |= {label: countable or known.get(label, False) for label, countable in labels.items()}
    if recipe.knowledge:
        knowledge = Knowledge.load(recipe.knowledge)
    elif len(groups) == 1 and not recipe.data[0].without:
        knowledge = groups[0][0].dataset.knowledge
    else:
        knowledge = knowledge_of(known)
    return Material(training, [replace(example, keep=()) for example in validation], knowledge)


def few_shots(examples: Sequence[Example], labels: Collection[LabelPath], shots: int) -> list[Example]:
    """Images are taken, in an order that their names decide, until each label is shown by so many."""
    if not labels:
        raise InputError("shots: this dataset has no label that those before it lack: list the old datasets first")
    missing, chosen = Counter(dict.fromkeys(labels, shots)), []
    for example in sorted(examples, key=lambda each: each.key):
        if not missing:
            break
        if shown := missing.keys() & {path for path, _ in example.dataset.census(example.index)}:
            missing -= Counter(shown)
            chosen.append(example)
    if missing:
        label, count = missing.most_common(1)[0]
        fewest = f"{'/'.join(label)} has {shots - count}"
        warnings.warn(f"{len(missing)} new label(s) have fewer than {shots} images: {fewest}", stacklevel=2)
    return chosen


def hold_back(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Those that train, and those that validate. Two images or more leave one at least on either side."""
    keys = sorted({example.key for example in examples})
    count = min(max(1, round(share * len(keys))), len(keys) - 1, MAX_HELD_BACK) if share else 0
    held = set(keys[:count])
    return [each for each in examples if each.key not in held], [each for each in examples if each.key in held]


def thin(node: Node, keep: Sequence[float], random: np.random.Generator) -> None:
    """Keep a share of the masks on each level. A dropped mask takes its parts along, and leaves unlabelled pixels."""
    level = len(node.path)
    for child in node.children if level <= len(keep) else []:
        if child.in_own_region or level == len(keep) or random.random() < keep[level]:
            thin(child, keep, random)
            continue
        child.discard()
        answered = node.kind == "scene" or any(not each.in_own_region for each in node.children)
        node.requests = [
            replace(request, exhaustive=False) if request.kind == "regions" else request
            for request in node.requests
            if answered or request.kind != "regions"
        ]


def forget(node: Node, paths: Collection[LabelPath]) -> None:
    """Make a tree what it was before these labels were added: it has no masks of them, and nobody was asked."""
    if not paths:
        return
    names = {path[-1] for path in paths if path[:-1] == node.path}
    for child in node.children:
        if child.path in paths:
            child.discard()
        else:
            forget(child, paths)
    node.requests = [
        replace(request, labels=tuple(label for label in request.labels if label not in names))
        if request.kind == "regions"
        else request
        for request in node.requests
    ]


def asked_labels(node: Node) -> set[str]:
    """The labels that whoever annotated this node had to choose from. It teaches nothing of any other."""
    named = {label for request in node.requests if request.kind == "regions" for label in request.labels}
    return named | {child.label for child in node.children if not child.in_own_region}


def _examples(source: Source, recipe: Recipe, path: str | None) -> list[Example]:
    if not (path := source.path or path):
        raise InputError("the config names no dataset: give its folder with --data")
    knowledge = source.knowledge or recipe.knowledge
    dataset = open_dataset(path, format=source.format, split=source.split, images=source.images, knowledge=knowledge)
    dataset.check_images()
    paths = {spoken("/".join(label)): label for label in dataset.vocabulary.countable} if source.without else {}
    if unknown := [name for name in source.without if spoken(name) not in paths]:
        raise InputError(f"without: {path} has no label {unknown[0]!r}: name a part by its path, as in car/wheel")
    without = frozenset(paths[spoken(name)] for name in source.without)
    return [Example(dataset, index, source.exhaustive, source.keep, without) for index in range(len(dataset))]


def _labels(example: Example) -> dict[LabelPath, bool]:
    """Those that its dataset teaches, and whether each is countable."""
    return {
        path: countable
        for path, countable in example.dataset.vocabulary.countable.items()
        if not any(path[: len(gone)] == gone for gone in example.without)
    }
