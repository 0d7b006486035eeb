"""Scores predicted trees against true ones: HPQ, PQ, PartPQ, mask AP and mIoU. docs/evaluation.md has the rules."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from virreq_sdk.errors import InputError
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath
from virreq_sdk.metrics import panoptic
from virreq_sdk.metrics.average_precision import AveragePrecision
from virreq_sdk.metrics.iou import PixelIou
from virreq_sdk.metrics.matching import Comparison, Tally, compare, mean
from virreq_sdk.metrics.panoptic import Gate
from virreq_sdk.metrics.segments import Segment
from virreq_sdk.tree import Scene

__all__ = ["METRICS", "ClassScores", "Gate", "Scorer", "Scores"]

METRICS = ("hpq", "pq", "part_pq", "ap", "iou")


@dataclass(frozen=True)
class ClassScores:
    """A part has only its IoU: it enters the other metrics through its parent."""

    path: LabelPath
    segments: int | None  # true ones
    hpq: float | None
    pq: float | None
    part_pq: float | None
    ap: float | None
    iou: float | None


@dataclass(frozen=True)
class Scores:
    """In percent. None where nothing could be scored, such as AP without instances."""

    hpq: float | None
    pq: float | None
    part_pq: float | None
    ap: float | None
    miou: dict[int, float | None]  # by level
    images: int
    classes: list[ClassScores]


class Scorer:
    """Adds up image after image, and keeps none of them. Only the labels of the knowledge base are scored."""

    def __init__(
        self, knowledge: Knowledge, *, gate: Gate = "mask", instances: bool = True, metrics: Collection[str] = METRICS
    ) -> None:
        """Without `instances`, things are compared as whole regions, for a truth that does not tell them apart."""
        if gate not in ("mask", "score"):
            raise InputError(f"the gate is 'mask' or 'score', not {gate!r}")
        if unknown := set(metrics) - set(METRICS):
            raise InputError(f"the metrics are {', '.join(METRICS)}, not {unknown.pop()!r}")
        self.vocabulary, self.instances, self.metrics = Vocabulary(knowledge), instances, metrics
        self.images = 0
        self._rules: dict[str, Callable[[Comparison], Tally]] = {
            "hpq": partial(panoptic.hpq, gate=gate),
            "pq": panoptic.pq,
            "part_pq": panoptic.part_pq,
        }
        self._tallies: defaultdict[tuple[str, LabelPath], Tally] = defaultdict(Tally)
        self._segments = Counter[LabelPath]()
        self._ap: defaultdict[LabelPath, AveragePrecision] = defaultdict(AveragePrecision)
        self._iou = PixelIou(self.vocabulary)

    def add(self, truth: Scene, prediction: Scene) -> float | None:
        """Count one image. Returns its own HPQ."""
        if truth.box != prediction.box:
            sizes = [f"{scene.box.width}x{scene.box.height}" for scene in (prediction, truth)]
            raise InputError(f"the prediction is {sizes[0]}, but the truth is {sizes[1]}")
        self.images += 1
        if "iou" in self.metrics:
            self._iou.add(truth, prediction)
        own = []
        true, guessed = (Segment([scene], (), self.vocabulary, self.instances) for scene in (truth, prediction))
        for comparison in compare(true, guessed):
            path = (comparison.label,)
            self._segments[path] += len(comparison.truths)
            tallies = {name: rule(comparison) for name, rule in self._rules.items() if name in self.metrics}
            for name, tally in tallies.items():
                self._tallies[name, path] += tally
            own.append(tallies.get("hpq", Tally()).value)
            if "ap" in self.metrics and true.counted(comparison.label):
                self._ap[path].add(comparison)
        return _percent(mean(own))

    def scores(self) -> Scores:
        rows = []
        for path in self.vocabulary.countable:
            values = [*(self._tallies[name, path].value for name in self._rules), self._ap[path].value]
            values.append(self._iou.value(path))
            if any(value is not None for value in values):
                rows.append(ClassScores(path, self._segments.get(path), *map(_percent, values)))
        order = {path: place for place, path in enumerate(self.vocabulary.countable)}
        rows.sort(key=lambda row: [order[row.path[: end + 1]] for end in range(len(row.path))])  # parts under parents
        return Scores(
            hpq=mean(row.hpq for row in rows),
            pq=mean(row.pq for row in rows),
            part_pq=mean(row.part_pq for row in rows),
            ap=mean(row.ap for row in rows),
            miou={
                level: mean(row.iou for row in rows if len(row.path) == level)
                for level in sorted({len(path) for path in order})
            },
            images=self.images,
            classes=rows,
        )


def _percent(value: float | None) -> float | None:
    return None if value is None else 100 * value
