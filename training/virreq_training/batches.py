"""A step's batch follows from the seed and the step's number alone, whatever the processes, workers and restarts."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from virreq_sdk.arrays import Ints
from virreq_sdk.images import Photo
from virreq_sdk.tree import Scene
from virreq_training.augment import View
from virreq_training.data import Example
from virreq_training.recipe import Recipe
from virreq_training.task import Task

VIEW_TRIES = 10

Batch = tuple[Tensor, list[Any]]  # (batch, ..., height, width, channels) uint8 inputs, and each image's targets


class Draws(Dataset[tuple[Tensor, Any]]):
    """Item n is the n-th image of the whole run, in a view of its own. Each epoch shows every example once."""

    def __init__(self, examples: Sequence[Example], task: Task[Any], recipe: Recipe) -> None:
        self.examples, self.task, self.recipe = examples, task, recipe
        self._cache: dict[int, Scene] = {}
        self._room = (recipe.cache_mb << 20) // max(1, recipe.workers)

    def __getitem__(self, number: int) -> tuple[Tensor, Any]:
        recipe, (epoch, place) = self.recipe, divmod(number, len(self.examples))
        tree = self._tree(int(_order(len(self.examples), recipe.seed, epoch)[place]))
        random = np.random.default_rng([recipe.seed, 1, number])
        for _ in range(VIEW_TRIES):
            view = View.draw(tree.box.size, recipe.network.sizing.scaled(tree.box.size), recipe.augmentation, random)
            if self.task.suits(tree, view):
                break
        assert tree.photo
        pixels = view.pixels(tree.photo, recipe.augmentation.jitter, random)
        targets = self.task.targets(tree, view, random)
        return torch.from_numpy(self.task.inputs(pixels, targets)), targets

    def _tree(self, index: int) -> Scene:
        """Its photo is no larger than any view needs. The first to be read stay: in random order, any are as good."""
        if index in self._cache:
            return self._cache[index]
        tree = self.examples[index].read()
        assert tree.photo
        scale = max(self.recipe.augmentation.scales)
        width, height = (max(1, round(side * scale)) for side in self.recipe.network.sizing.scaled(tree.box.size))
        if width < tree.box.width:
            tree.photo = Photo(tree.photo.resized((width, height)))
        size = tree.photo.pixels.nbytes + sum(node.shape.bits.nbytes for node in tree.walk())
        if size <= self._room:
            self._cache[index] = tree
            self._room -= size
        return tree


def batches(draws: Draws, first_step: int, process: int, processes: int, pinned: bool) -> Iterator[Batch]:
    """This process's share of every step from `first_step` on, without end."""
    size = draws.recipe.batch
    numbers = (list(range(step * size + process, (step + 1) * size, processes)) for step in count(first_step))
    workers = draws.recipe.workers
    return iter(DataLoader(draws, batch_sampler=numbers, num_workers=workers, collate_fn=_collate, pin_memory=pinned))


def _collate(items: Sequence[tuple[Tensor, Any]]) -> Batch:
    return torch.stack([pixels for pixels, _ in items]), [targets for _, targets in items]


@lru_cache(2)
def _order(examples: int, seed: int, epoch: int) -> Ints:
    return np.random.default_rng([seed, 0, epoch]).permutation(examples)
