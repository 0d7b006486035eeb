"""Type-II training: CondInst's four losses. With mask sampling, any cell on an instance learns to find it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from virreq_sdk.arrays import Bools, Floats, Ints
from virreq_sdk.errors import InputError
from virreq_sdk.evaluation.protocol import click
from virreq_sdk.formats.annotations import Annotation, fully_split, grow, merged, was_split
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.geometry import Box
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath, spoken
from virreq_sdk.masks import Mask
from virreq_sdk.metrics import Scorer
from virreq_sdk.models.condinst import network_input
from virreq_sdk.probe_loop import STRIDES, Heads, NumpyProbeLoop, Probes, Queries, level_shapes
from virreq_sdk.tree import Node, Scene
from virreq_training.augment import View
from virreq_training.condinst import CondInst, CondInstConfig, HeadOutputs, mask_logits
from virreq_training.data import asked_labels
from virreq_training.recipe import InstanceLoss
from virreq_training.task import Lexicon, Run, Task, Total

CENTRE_RADIUS = 1.5  # in strides
REACH = 8  # a level takes instances whose furthest edge lies from half of this to this many strides from the cell
MASK_STRIDE = 4

Outputs = tuple[HeadOutputs, Tensor, Tensor]  # and the labels' vectors and biases


class InstanceTargets(NamedTuple):
    """Of one image. Its positive cells are in random order, so that the first few are a fair sample."""

    taught: Tensor  # (cells, labels) bool: where a class score has a loss
    cells: Tensor  # (positives,)
    labels: Tensor  # (positives,)
    distances: Tensor  # (positives, 4) to the left, top, right and bottom of the box, in strides
    centres: Tensor  # (positives, 2) x and y
    strides: Tensor  # (positives,)
    owners: Tensor  # (positives,) indices of `masks`
    masks: Tensor  # (instances, rows, columns) bool at stride 4


class Cells:
    """All five levels over a crop, in the order of the network's outputs."""

    def __init__(self, crop: Box) -> None:
        shapes = level_shapes(crop.size)
        self.crop = crop
        self.strides: Ints = np.repeat(STRIDES, shapes.prod(axis=1))
        places = np.concatenate([np.indices(shape)[::-1].reshape(2, -1).T for shape in shapes])
        self.centres: Ints = places * self.strides[:, None] + self.strides[:, None] // 2

    def on(self, mask: Mask) -> Bools:
        x, y = self.centres.T
        on: Bools = mask.pixels(self.crop | Box(0, 0, x.max() + 1, y.max() + 1))[y, x]
        return on

    def distances(self, box: Box) -> Floats:
        pixels = np.hstack([self.centres - box[:2], box[2:] - self.centres])
        distances: Floats = (pixels / self.strides[:, None]).astype(np.float32)
        return distances

    def matching(self, mask: Mask, sampling: str) -> Bools:
        distances = self.distances(mask.box)
        furthest = distances.max(axis=1)
        large_enough = (furthest >= REACH / 2) | (self.strides == STRIDES[0])
        small_enough = (furthest <= REACH) | (self.strides == STRIDES[-1])
        if sampling == "mask":
            sampled = self.on(mask)
        else:
            centre = np.argwhere(mask.pixels()).mean(axis=0)[::-1] + mask.box[:2]
            sampled = np.abs(self.centres - centre).max(axis=1) < CENTRE_RADIUS * self.strides
        matching: Bools = sampled & large_enough & small_enough & (distances.min(axis=1) > 0)
        return matching


class InstanceTask(Task[InstanceTargets]):
    unit = "an instance"

    def __init__(
        self, config: CondInstConfig, settings: InstanceLoss, knowledge: Knowledge, gammas: Sequence[float] = ()
    ) -> None:
        self.config, self.settings, self.knowledge, self.gammas = config, settings, knowledge, gammas
        things = [(path, concept) for path, level in knowledge.levels() for concept in level if concept.countable]
        if not things:
            raise InputError("CondInst learns countable things, and the knowledge base has none: train SegFormer")
        self.lexicon = Lexicon(concept for _, concept in things)
        self.numbers = {_spoken((*path, c.label.name)): self.lexicon.number(c.label.name) for path, c in things}

    def teaches(self, tree: Scene) -> bool:
        return bool(self._instances(tree))

    def suits(self, tree: Scene, view: View) -> bool:
        instances = self._instances(tree)
        return not instances or any(view.mask(node.shape, STRIDES[0]) for node in instances)

    def targets(self, tree: Scene, view: View, random: np.random.Generator) -> InstanceTargets:
        cells = Cells(view.crop)
        seen = [(mask, node) for node in self._instances(tree) if (mask := view.mask(node.shape))]
        seen.sort(key=lambda pair: -pair[0].box.area)  # the smallest box is the last to claim a cell
        owners, distances = np.full(len(cells.strides), -1), np.zeros((len(cells.strides), 4), np.float32)
        masks = np.zeros((len(seen), *(side // MASK_STRIDE for side in view.crop.shape)), bool)
        for index, (mask, _) in enumerate(seen):
            matching = cells.matching(mask, self.settings.sampling)
            owners[matching], distances[matching] = index, cells.distances(mask.box)[matching]
            masks[index] = mask.pixels(view.crop)[MASK_STRIDE // 2 :: MASK_STRIDE, MASK_STRIDE // 2 :: MASK_STRIDE]
        positive = random.permutation(np.flatnonzero(owners >= 0))
        labels = np.array([self.numbers[_spoken(node.path)] for _, node in seen], np.int64)[owners[positive]]
        taught = self._taught(tree, view, cells)
        taught[positive, labels] = True
        places = (values[positive].astype(np.float32) for values in (distances, cells.centres, cells.strides))
        return InstanceTargets(*map(torch.from_numpy, (taught, positive, labels, *places, owners[positive], masks)))

    def _instances(self, tree: Scene) -> list[Node]:
        return [node for node in tree.walk() if node.kind == "instance" and _spoken(node.path) in self.numbers]

    def _taught(self, tree: Scene, view: View, cells: Cells) -> Bools:
        """A cell is no example of a label where nobody was asked for it, or where its instances were not told apart."""
        taught = np.ones((len(cells.strides), len(self.lexicon)), bool)
        asked_for = set[int]()
        for node in tree.walk():
            path, asked = _spoken(node.path), set(map(spoken, asked_labels(node)))
            below = [(each[len(path) :], label) for each, label in self.numbers.items() if each[: len(path)] == path]
            asked_for |= {label for rest, label in below if len(rest) == 1 and rest[0] in asked}
            if node.kind == "region" and not fully_split(node):
                crowd = node.shape - merged([child.shape for child in node.children if child.in_own_region])
                unknown, place = [label for rest, label in below if not rest or rest[0] not in asked], crowd
            elif node.parent and not was_split(node):
                unknown, place = [label for rest, label in below if rest and rest[0] not in asked], node.shape
            else:
                continue
            if unknown:
                taught[:, unknown] &= ~cells.on(view.mask(place))[:, None]
        return taught & np.isin(np.arange(len(self.lexicon)), list(asked_for))

    def forward(self, network: CondInst, images: Tensor, embeddings: Tensor) -> Outputs:
        return network(images), *network.queries(embeddings)

    def losses(self, outputs: Outputs, targets: Sequence[InstanceTargets], total: Total) -> dict[str, Tensor]:
        heads, vectors, biases = outputs
        images = torch.cat([torch.full_like(each.cells, index) for index, each in enumerate(targets)])
        cells, labels, distances = (
            torch.cat([getattr(each, name) for each in targets]) for name in ("cells", "labels", "distances")
        )
        near, far = distances.view(-1, 2, 2).aminmax(dim=1)
        centreness = (near / far).prod(dim=1).sqrt()

        logits = heads.classes @ vectors.T + biases
        truth = torch.zeros_like(logits)
        truth[images, cells, labels] = 1
        signs = distances.new_tensor([-1, -1, 1, 1])  # a box around its own cell
        sums = {
            "class": (sigmoid_focal_loss(logits, truth) * torch.stack([each.taught for each in targets])).sum(),
            "box": generalized_box_iou_loss(heads.distances[images, cells] * signs, distances * signs) @ centreness,
            "centreness": binary_cross_entropy_with_logits(
                heads.centreness[images, cells], centreness, reduction="sum"
            ),
            "mask": (dice := torch.cat([self._dice(heads, *pair) for pair in enumerate(targets)])).sum(),
        }
        counts = total(logits.new_tensor([len(cells), float(centreness.sum()), len(cells), len(dice)]))
        counts = counts.where(counts > 0, 1)
        return {name: value / count for (name, value), count in zip(sums.items(), counts, strict=True)}

    def _dice(self, heads: HeadOutputs, image: int, targets: InstanceTargets) -> Tensor:
        few = slice(self.settings.masks)
        controllers = heads.controllers[image, targets.cells[few]]
        found = mask_logits(heads.mask_features[image], controllers, targets.centres[few], targets.strides[few])
        found, true = found.flatten(1).sigmoid(), targets.masks[targets.owners[few]].flatten(1).float()
        return 1 - 2 * (found * true).sum(dim=1) / (found.square().sum(dim=1) + true.sum(dim=1) + 1e-5)

    def validate(self, run: Run, truths: Iterable[Scene]) -> dict[str, float]:
        """One labelled click on each true instance, through the SDK's probe loop: its mean IoU, and the SDK's AP."""
        vocabulary = Vocabulary(self.knowledge)
        scorers = {gamma: Scorer(self.knowledge, metrics=["ap"]) for gamma in self.gammas}
        ious: dict[float, list[float]] = {gamma: [] for gamma in self.gammas}
        for index, truth in enumerate(truths):
            if not (instances := self._instances(truth)):
                continue
            loop, queries = self._probe_loop(run, truth)
            labels = np.array([self.numbers[_spoken(node.path)] for node in instances])
            for gamma, scorer in scorers.items():
                random = np.random.default_rng(index)
                picks = loop.pick(queries, Probes(np.array([click(n.shape, gamma, random) for n in instances]), labels))
                found = []
                for node, mask, score in zip(instances, loop.masks(picks.cells), picks.scores, strict=True):
                    ious[gamma].append(mask.overlap(node.shape) / (mask | node.shape).area)
                    found += [Annotation(node.label, mask, "instance", score=float(score))] * (len(node.path) == 1)
                grow(prediction := Scene(truth.box.size), found, vocabulary)
                scorer.add(truth, prediction)
        figures = {f"click IoU gamma {gamma:g}": 100 * float(np.mean(each)) for gamma, each in ious.items() if each}
        aps = {f"AP gamma {gamma:g}": scorer.scores().ap for gamma, scorer in scorers.items()}
        return figures | {name: value for name, value in aps.items() if value is not None}

    def _probe_loop(self, run: Run, truth: Scene) -> tuple[NumpyProbeLoop, Queries]:
        assert truth.photo
        pixels, size = network_input(truth.photo, self.config.sizing)
        heads, vectors, biases = run(pixels)
        arrays = {name: tensor[0].contiguous().cpu().numpy() for name, tensor in heads._asdict().items()}
        loop = NumpyProbeLoop(Heads(**arrays, size=size, image=truth.box.size))
        return loop, Queries(vectors.cpu().numpy(), biases.cpu().numpy())


def _spoken(path: LabelPath) -> LabelPath:
    return tuple(map(spoken, path))
