"""Type-I training: on every level, a softmax over "others" and the labels that the annotator was asked."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate

from virreq_sdk.arrays import Floats
from virreq_sdk.formats.annotations import settled_labels
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import spoken
from virreq_sdk.masks import Mask
from virreq_sdk.metrics import Scorer
from virreq_sdk.models.segformer import Settings
from virreq_sdk.partition import OTHERS, Scores, partition
from virreq_sdk.tree import Node, Scene
from virreq_training.augment import View
from virreq_training.data import asked_labels
from virreq_training.recipe import Level, RegionLoss
from virreq_training.segformer import SegFormer, SegFormerConfig
from virreq_training.task import Lexicon, Run, Targets, Task, Total
from virreq_training.text import BARE_NAMES, TextModel

COARSE = 8  # the stride at which a crop's classes are counted

Ask = Callable[[Node, Sequence[str]], Scores]


class Lesson(NamedTuple):
    """What some pixels teach. Labels are channels of the logits, where "others" is 0."""

    mask: Mask
    rivals: frozenset[int]  # beside "others"
    answer: int = 0
    weight: float = 1.0


class RegionTargets(NamedTuple):
    places: Tensor  # (levels, rows, columns) each pixel's lesson, or -1
    rivals: Tensor  # (lessons, 1 + labels) bool
    answers: Tensor  # (lessons,)
    weights: Tensor  # (lessons,)


class TypeITask(Task[Targets]):
    def __init__(self, knowledge: Knowledge, text: TextModel = BARE_NAMES) -> None:
        self.knowledge = knowledge
        self.lexicon = Lexicon((concept for _, concepts in knowledge.levels() for concept in concepts), text)
        self.children = Vocabulary(knowledge).children
        self.channels = {
            tuple(map(spoken, path)): {spoken(name): 1 + self.lexicon.number(name) for name in names}
            for path, names in self.children.items()
        }

    def teaches(self, tree: Scene) -> bool:
        return bool(self._known(tree, [child.label for child in tree.children]))

    @abstractmethod
    def asker(self, run: Run, photo: Photo) -> Ask:
        """Runs the network on a photo, to answer requests as the SDK would."""

    def validate(self, run: Run, truths: Iterable[Scene]) -> dict[str, float]:
        """The SDK's mIoU. Parts are asked of the regions that the network itself found."""
        scorer = Scorer(self.knowledge, instances=False, metrics=["iou"])
        for truth in truths:
            assert truth.photo
            prediction = Scene(truth.box.size)
            self._decompose(prediction, self.asker(run, truth.photo))
            scorer.add(truth, prediction)
        return {f"mIoU level {level}": value for level, value in scorer.scores().miou.items() if value is not None}

    def _decompose(self, node: Node, ask: Ask) -> None:
        if names := self.children.get(node.path):
            masks = partition(ask(node, names), node.shape)
            for index, name in enumerate(names):
                if mask := masks.get(index):
                    self._decompose(node.add(mask, name, "region"), ask)

    def _known(self, node: Node, labels: Iterable[str]) -> dict[str, int]:
        """The channels of those labels that the knowledge base has under this node."""
        channels = self.channels.get(tuple(map(spoken, node.path)), {})
        return {label: channels[spoken(label)] for label in labels if spoken(label) in channels}


class RegionTask(TypeITask[RegionTargets]):
    def __init__(self, config: SegFormerConfig, settings: RegionLoss, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self.config, self.settings = config, settings
        depth = 1 + max(map(len, self.children))
        self.levels = [settings.levels[min(level, len(settings.levels) - 1)] for level in range(depth)]

    def suits(self, tree: Scene, view: View) -> bool:
        if self.settings.max_share == 1 or len(tree.children) < 2:
            return True
        areas = [view.mask(child.shape, COARSE).area for child in tree.children]
        return max(areas) < self.settings.max_share * sum(areas)

    def targets(self, tree: Scene, view: View, random: np.random.Generator) -> RegionTargets:
        stride = self.settings.stride
        places = np.full((len(self.levels), view.crop.height // stride, view.crop.width // stride), -1, np.int32)
        lessons: list[Lesson] = []
        for depth, level in enumerate(self.levels):
            parents = [node for node in tree.walk() if len(node.path) == depth]
            for lesson in self._lessons(tree, parents, level, view):
                places[depth][lesson.mask.box.slices()][lesson.mask.pixels()] = len(lessons)
                lessons.append(lesson)
        rivals = np.zeros((len(lessons), 1 + len(self.lexicon)), bool)
        for row, lesson in zip(rivals, lessons, strict=True):
            row[[0, *lesson.rivals]] = True
        return RegionTargets(
            torch.from_numpy(places),
            torch.from_numpy(rivals),
            torch.tensor([lesson.answer for lesson in lessons], dtype=torch.long),
            torch.tensor([lesson.weight for lesson in lessons], dtype=torch.float),
        )

    def _lessons(self, tree: Scene, parents: Sequence[Node], level: Level, view: View) -> Iterator[Lesson]:
        """Later lessons lie on top of earlier ones."""
        stride = self.settings.stride
        asked = {node: self._known(node, asked_labels(node)) for node in parents}
        every = frozenset(channel for known in asked.values() for channel in known.values())
        if level.rivals == "all" and every:
            yield Lesson(view.mask(tree.shape, stride), every, weight=level.unlabelled)
        for node, known in asked.items():
            # A region that is none of our labels is "others". An instance may be anything, such as someone's shirt.
            children = [c for c in node.children if not c.in_own_region and (c.label in known or c.kind == "region")]
            children.sort(key=lambda child: (child.origin == "user", child.label in known))
            masks = [(view.mask(child.shape, stride), known.get(child.label, 0)) for child in children if known]
            labelled = frozenset(answer for mask, answer in masks if mask and answer)
            rivals = {"asked": frozenset(known.values()), "labelled": labelled, "all": every}[level.rivals]
            if not (known and rivals):
                continue
            whole = view.mask(node.shape, stride)
            if settled := frozenset(self._known(node, settled_labels(node)).values()):
                yield Lesson(whole, settled)
            else:
                yield Lesson(whole, rivals, weight=level.unlabelled)
            yield from (Lesson(mask, rivals, answer) for mask, answer in masks)

    def forward(self, network: SegFormer, images: Tensor, embeddings: Tensor) -> Tensor:
        logits: Tensor = network(images, embeddings)
        return logits

    def losses(self, outputs: Tensor, targets: Sequence[RegionTargets], total: Total) -> dict[str, Tensor]:
        maps, *tables = zip(*targets, strict=True)
        rivals, answers, weights = map(torch.cat, tables)
        starts = np.cumsum([0, *(len(each.answers) for each in targets)])
        places = torch.stack([each + (each >= 0) * start for each, start in zip(maps, starts[:-1], strict=True)], dim=1)
        logits = outputs.contiguous(memory_format=torch.channels_last)
        logits = interpolate(logits, places.shape[2:], mode="bilinear").permute(0, 2, 3, 1).flatten(0, 2)
        barred = torch.where(rivals, 0.0, -torch.inf)

        losses = {}
        for depth, (level, lessons) in enumerate(zip(self.levels, places.flatten(1), strict=True), 1):
            pixels = (lessons >= 0).nonzero()[:, 0]
            lessons = lessons[pixels].long()
            answer, weight = answers[lessons], weights[lessons]
            if self.settings.balance:
                counts = total(weight.new_zeros(logits.shape[1]).index_add(0, answer, weight))
                weight = weight * _balanced(counts, self.settings.balance)[answer]
            errors = cross_entropy(logits.index_select(0, pixels) + barred[lessons], answer, reduction="none")
            count = total(weight.new_tensor(len(pixels))).clamp(min=1)
            losses[f"level {depth}"] = level.weight * (errors * weight).sum() / count
        return losses

    def asker(self, run: Run, photo: Photo) -> Ask:
        logits = self._logits(run, photo)

        def ask(node: Node, names: Sequence[str]) -> Scores:
            return Scores(logits[[0, *self._known(node, names).values()]], (OTHERS, *range(len(names))), photo.box)

        return ask

    def _logits(self, run: Run, photo: Photo) -> Floats:
        config = self.config
        inputs = Settings(stride=config.stride, sizing=config.sizing, windows=config.windows).inputs(photo)
        cells = reduce(or_, inputs)
        sums, counts = np.zeros((1 + len(self.lexicon), *cells.shape), np.float32), np.zeros(cells.shape, np.float32)
        for box, pixels in inputs.items():
            sums[(slice(None), *box.slices())] += run(pixels)[0].cpu().numpy()
            counts[box.slices()] += 1
        return sums / counts


def _balanced(counts: Tensor, power: float) -> Tensor:
    """Class weights that favour the rare, and leave the sum over all pixels as it was."""
    # The floor keeps a few stray pixels from outweighing the batch.
    weights = counts.clamp(min=1e-3 * float(counts.sum()) + 1e-6) ** -power
    return weights * counts.sum() / (weights * counts).sum().clamp(min=1e-6)
