"""Scores for people: the cells of the table, and a page that needs no other file."""

import base64
import io
from collections.abc import Mapping
from html import escape

from virreq_sdk.evaluation import Evaluation
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.metrics import METRICS, Scores
from virreq_sdk.tree import Scene

HEADINGS = ("Class", "Segments", "HPQ", "PQ", "PartPQ", "AP", "IoU")
CAVEAT = "HPQ is rebuilt from the paper's appendix, whose code was never published: do not compare it with the paper's."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; padding: 0 1rem; max-width: 110rem; color: #18181b }
table { border-collapse: collapse } th, td { padding: .1rem .8rem; text-align: right }
th:first-child, td:first-child { text-align: left } tr:nth-child(even) { background: #f4f4f5 }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem } figure { margin: 0 } img { width: 100% }
.note { color: #52525b }
"""


def summary(scores: Scores) -> str:
    levels = " / ".join(map(_figure, scores.miou.values()))
    means = zip(HEADINGS[2:], (scores.hpq, scores.pq, scores.part_pq, scores.ap), strict=False)
    return ", ".join([*(f"{name} {_figure(value)}" for name, value in means), f"mIoU by level {levels}"])


def rows(scores: Scores) -> list[list[str]]:
    return [
        ["/".join(row.path), "" if row.segments is None else str(row.segments)]
        + [_figure(getattr(row, name)) if len(row.path) == 1 or name == "iou" else "" for name in METRICS]
        for row in scores.classes
    ]


def page(evaluation: Evaluation, dataset: Dataset, settings: Mapping[str, object]) -> str:
    """The scores, the worst images beside their truth, and the table."""
    described = ", ".join(f"{key}: {value}" for key, value in settings.items() if value is not None)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>virreq eval</title><style>{_STYLE}</style><h1>{escape(summary(evaluation.scores))}</h1>",
        f'<p class="note">{evaluation.scores.images} images. {escape(described)}<br>{escape(CAVEAT)}</p>',
        "<h2>The worst images</h2>",
    ]
    for case in evaluation.worst:
        sample, truth = dataset.samples[case.index], dataset.tree(case.index)
        truth.photo = case.prediction.photo = dataset.photo(case.index, truth)
        pictures = _picture(truth, "Truth") + _picture(case.prediction, "Prediction")
        case.prediction.photo = None
        parts.append(f'<h3>{escape(sample.name)}: HPQ {case.hpq:.1f}</h3><div class="pair">{pictures}</div>')
    parts.append("<h2>Classes</h2><table>")
    for tag, row in [("th", list(HEADINGS)), *(("td", row) for row in rows(evaluation.scores))]:
        parts.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return "\n".join([*parts, "</table></html>"])


def _picture(scene: Scene, caption: str) -> str:
    data = io.BytesIO()
    scene.render().save(data, "JPEG", quality=85)
    source = f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
