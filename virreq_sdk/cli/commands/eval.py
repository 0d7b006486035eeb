"""`virreq eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from virreq_sdk.cli.dataset_options import DatasetArgument, FormatOption, ImagesOption, SplitOption, check_output
from virreq_sdk.cli.options import BundleOption, DeviceOption, EffortOption, JsonOption, KnowledgeOption, ThreadsOption
from virreq_sdk.errors import InputError
from virreq_sdk.evaluation import Protocol, evaluate, report
from virreq_sdk.files import write_file
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.metrics import Scores
from virreq_sdk.parsing import MIN_SCORE, STRIDE
from virreq_sdk.recognizer import Recognizer


def eval(
    dataset: DatasetArgument,
    bundle: BundleOption = None,
    predictions: Annotated[Path | None, typer.Option(help="Score this folder of saved trees, not a bundle.")] = None,
    knowledge: KnowledgeOption = None,
    gamma: Annotated[
        float | None, typer.Option(help="Probing: click each true instance, from 0 (its centre) to 1 (anywhere).")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the clicks.")] = 0,
    stride: Annotated[int, typer.Option(min=1, help="Non-probing: the spacing of a grid of probes.")] = STRIDE,
    min_score: Annotated[float, typer.Option(help="Non-probing: leave out instances below this.")] = MIN_SCORE,
    protocol: Annotated[
        Literal["default", "paper"], typer.Option(help="paper: instances are cut to their region.")
    ] = "default",
    from_truth: Annotated[
        Literal["regions", "instances"] | None, typer.Option(help="Start from these true masks of the scene.")
    ] = None,
    gate: Annotated[Literal["mask", "score"], typer.Option(help="What decides a match in HPQ.")] = "mask",
    html: Annotated[Path | None, typer.Option(help="Write a page with the worst images beside their truth.")] = None,
    worst: Annotated[int, typer.Option(min=0, help="How many images that page shows.")] = 10,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only the first so many images.")] = None,
    format: FormatOption = None,
    split: SplitOption = None,
    images: ImagesOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    effort: EffortOption = "balanced",
    as_json: JsonOption = False,
) -> None:
    """Score a bundle or saved trees on a dataset: HPQ, PQ, PartPQ, mask AP and mIoU."""
    if bundle and predictions:
        raise InputError("give either --bundle or --predictions, not both")
    asked = Protocol(gamma, stride, protocol == "paper", from_truth, seed, min_score)
    chosen = Knowledge.load(knowledge) if knowledge else None
    opened = open_dataset(dataset, format=format, split=split, knowledge=chosen, images=images)
    check_output(html, (".html", ".htm"), opened)
    if html or not predictions:
        opened.check_images()

    settings: dict[str, Any] = {"dataset": str(dataset), "format": opened.format, "split": split, "gate": gate}
    system = predictions or Recognizer.load(bundle, device, threads, effort)
    if isinstance(system, Recognizer):
        name = (bundle or "default") + ("" if system.bundle.trained else " (UNTRAINED)")
        settings |= {"bundle": name, "device": system.device, "effort": effort}
        settings |= {"protocol": protocol, "from_truth": from_truth}
        settings |= {"stride": stride, "min_score": min_score} if gamma is None else {"gamma": gamma, "seed": seed}
    else:
        settings["predictions"] = str(predictions)
    evaluation = evaluate(opened, system, knowledge=chosen, protocol=asked, gate=gate, limit=limit, worst=worst)

    if as_json:
        print(json.dumps({**asdict(evaluation.scores), "settings": settings}))
    else:
        _print_table(evaluation.scores, gate)
    if html:
        write_file(html, report.page(evaluation, opened, settings).encode(errors="replace"))


def _print_table(scores: Scores, gate: str) -> None:
    rows = [list(report.HEADINGS), *report.rows(scores)]
    width = max(len(row[0]) for row in rows)
    for name, *cells in rows:
        print(name.ljust(width) + "".join(cell.rjust(9) for cell in cells))
    print(f"\n{report.summary(scores)} ({scores.images:,} images, {gate} gate)\n{report.CAVEAT}")
