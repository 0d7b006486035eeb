"""The images of a run: which train and which validate, and how they are read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from virreq_sdk.errors import InputError
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.vocabulary import knowledge_of
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.tree import Node, Scene
from virreq_training.recipe import Recipe, Source

MAX_HELD_BACK = 200


@dataclass(frozen=True)
class Example:
    dataset: Dataset
    index: int
    exhaustive: bool = False  # these two are `Source`'s
    keep: tuple[float, ...] = ()

    @property
    def key(self) -> int:
        """As good as random, but the same for an image in every run, and under every version of its labels."""
        name = self.dataset.samples[self.index].image.name
        return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8], "big")

    def read(self) -> Scene:
        scene = self.dataset[self.index]
        if self.exhaustive:
            scene.requests = [replace(request, exhaustive=True) for request in scene.requests]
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
    training = [each for source in recipe.data for each in _examples(source, recipe, path)]
    validation = [each for source in recipe.validation for each in _examples(source, recipe, path)]
    datasets = list(dict.fromkeys(example.dataset for example in training))
    if not validation:
        training, validation = hold_back(training, recipe.held_back)
    if recipe.knowledge:
        knowledge = Knowledge.load(recipe.knowledge)
    elif len(datasets) == 1:
        knowledge = datasets[0].knowledge
    else:
        paths = [pair for dataset in datasets for pair in dataset.vocabulary.countable.items()]
        counted = {path for path, countable in paths if countable}
        knowledge = knowledge_of({path: path in counted for path, _ in paths})
    return Material(training, [replace(example, keep=()) for example in validation], knowledge)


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
    return [Example(dataset, index, source.exhaustive, source.keep) for index in range(len(dataset))]
