"""The student beside its teacher, on photographs that it has not seen."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from virreq_sdk.knowledge import Knowledge
from virreq_sdk.metrics import Scorer
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.tree import Scene
from virreq_training.data import Example

TIMED = 7  # photographs


@dataclass(frozen=True)
class Row:
    measure: str
    teacher: float | None  # None against its own trees, where it would score 100
    student: float


@dataclass(frozen=True)
class Comparison:
    trained_on: int
    held_back: int
    corrected: int  # of both
    rows: list[Row]

    def __str__(self) -> str:
        table = [("", "teacher", "student")]
        table += [(r.measure, "-" if r.teacher is None else f"{r.teacher:.1f}", f"{r.student:.1f}") for r in self.rows]
        width = max(len(measure) for measure, *_ in table)
        counts = f"{self.trained_on:,} photographs trained and {self.held_back:,} were held back"
        lines = [f"{measure:<{width}}{teacher:>10}{student:>10}" for measure, teacher, student in table]
        return "\n".join([f"{counts}; {self.corrected:,} of them had corrected trees.", *lines])


def compare(
    teacher: Recognizer,
    student: Recognizer,
    knowledge: Knowledge,
    corrected: Sequence[Example],
    labelled: Sequence[Example],
) -> list[Row]:
    """Only corrected trees tell how right either one is. The teacher's tell how well the student imitates it."""
    theirs = _figures(teacher, knowledge, corrected)
    rows = [
        Row(f"{name} against corrected trees", theirs.get(name), value)
        for name, value in _figures(student, knowledge, corrected).items()
    ]
    rows += [Row(f"{name} against the teacher", None, v) for name, v in _figures(student, knowledge, labelled).items()]
    timed = [each.read() for each in [*labelled, *corrected][:TIMED]]
    return [*rows, Row("ms a photograph", *(_milliseconds(each, knowledge, timed) for each in (teacher, student)))]


def _parse(recognizer: Recognizer, knowledge: Knowledge, truth: Scene) -> Scene:
    assert truth.photo
    with recognizer.parse(truth.photo, knowledge) as scene:
        return scene


def _figures(recognizer: Recognizer, knowledge: Knowledge, examples: Sequence[Example]) -> dict[str, float]:
    scorer = Scorer(knowledge, metrics=["iou", "hpq"])
    for truth in (example.read() for example in examples):
        scorer.add(truth, _parse(recognizer, knowledge, truth))
    scores = scorer.scores()
    figures = {f"mIoU level {level}": value for level, value in scores.miou.items()} | {"HPQ": scores.hpq}
    return {name: value for name, value in figures.items() if value is not None}


def _milliseconds(recognizer: Recognizer, knowledge: Knowledge, truths: Sequence[Scene]) -> float:
    """The median of a whole parse, after one that loads the graphs."""
    times = []
    for truth in (truths[0], *truths):
        start = time.perf_counter()
        _parse(recognizer, knowledge, truth)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])
