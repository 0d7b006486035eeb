"""The table that tells which of many images need a look."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from virreq_sdk.files import write_file
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.labels import LabelPath
from virreq_sdk.tree import Scene

SUMMARY = "summary.virreq.csv"


@dataclass(frozen=True)
class Findings:
    counts: dict[LabelPath, int] = field(default_factory=dict)  # instances of countable labels, and regions of others
    missing: dict[LabelPath, int] = field(default_factory=dict)  # for each part, the instances that lack it
    lowest_score: float | None = None

    @classmethod
    def of(cls, scene: Scene, vocabulary: Vocabulary) -> "Findings":
        counts, missing = Counter[LabelPath](), Counter[LabelPath]()
        nodes = list(scene.walk())[1:]
        for node in nodes:
            path = node.path
            if node.kind == "instance" or not vocabulary.countable.get(path):
                counts[path] += 1
                found = {child.label for child in node.children}
                missing.update((*path, part) for part in vocabulary.children.get(path, ()) if part not in found)
        return cls(dict(counts), dict(missing), min((n.score for n in nodes if n.score is not None), default=None))

    def __str__(self) -> str:
        return (_listed(self.counts) or "nothing found") + f"; missing {_listed(self.missing)}" * bool(self.missing)


@dataclass(frozen=True)
class Row:
    name: str
    status: str  # the same whether or not a run was resumed: "failed", "ok" or "edited"
    findings: Findings
    error: str

    def urgency(self) -> tuple[int, int, float, str]:
        """Failures, then the most missing parts, then the lowest scores. What a person has corrected comes last."""
        place, found = ("failed", "ok", "edited").index(self.status), self.findings
        return place, -sum(found.missing.values()), found.lowest_score or 0, self.name


def write_summary(path: Path, rows: Iterable[Row], vocabulary: Vocabulary) -> None:
    text = io.StringIO()
    table = csv.writer(text)
    labels = [f"count {'/'.join(label)}" for label in vocabulary.countable]
    table.writerow(["image", "status", "lowest score", "missing parts", "which parts", *labels, "error"])
    for row in sorted(rows, key=Row.urgency):
        found = row.findings
        score = "" if found.lowest_score is None else f"{found.lowest_score:.3f}"
        counts = (found.counts.get(label, 0) for label in vocabulary.countable)
        cells = [score, sum(found.missing.values()), _as_text(_listed(found.missing)), *counts]
        cells = [""] * len(cells) if row.status == "failed" else cells
        table.writerow([_as_text(row.name), row.status, *cells, _as_text(row.error)])
    write_file(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark


def _listed(counts: dict[LabelPath, int]) -> str:
    return ", ".join("/".join(path) + f" x{count}" * (count > 1) for path, count in counts.items())


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
