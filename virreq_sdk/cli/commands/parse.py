"""`virreq parse`."""

import json
import sys
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from virreq_sdk.batch import Batch, Outcome
from virreq_sdk.cli import complain, options
from virreq_sdk.cli.results import print_tree
from virreq_sdk.parsing import MIN_AREA, MIN_SCORE
from virreq_sdk.recognizer import Recognizer


def parse(
    sources: Annotated[list[Path], typer.Argument(help="Images, videos, folders and quoted globs.", readable=False)],
    things: options.ThingsOption = None,
    stuff: options.StuffOption = None,
    knowledge: options.KnowledgeOption = None,
    out: Annotated[Path, typer.Option(help="The folder for results, or a .json file for one.")] = Path(
        "virreq-results"
    ),
    every: Annotated[int | None, typer.Option(min=1, help="Take every Nth frame of videos, in folders too.")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Leave out instances that score less.")] = MIN_SCORE,
    min_area: Annotated[int, typer.Option(min=0, help="Leave out nodes of fewer pixels.")] = MIN_AREA,
    strict: Annotated[bool, typer.Option("--strict", help="Cut instances to their region, as the paper does.")] = False,
    picture: options.PictureOption = True,
    workers: Annotated[int | None, typer.Option(min=1, help="Images in the models at once, or Ray actors.")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run on Ray Data: locally, or where RAY_ADDRESS says.")] = False,
    ray_address: Annotated[str | None, typer.Option(help="Run on this Ray cluster, such as auto.")] = None,
    as_json: options.JsonOption = False,
    bundle: options.BundleOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    effort: options.EffortOption = "balanced",
) -> None:
    """Find the whole tree of each image: regions, instances, and their parts. Run it again to resume."""
    chosen = options.chosen_knowledge(knowledge, things, stuff)
    batch = Batch(
        sources, chosen, out, every=every, picture=picture, min_score=min_score, min_area=min_area, strict=strict
    )
    if ray or ray_address:
        outcomes = batch.run_on_ray(bundle, device, threads, effort, workers=workers, address=ray_address)
    else:
        recognizer = cache(lambda: Recognizer.load(bundle, device, threads, effort))
        if batch.many:
            recognizer()  # before the bar appears, since a first build shows its own progress
        outcomes = batch.run(recognizer, workers)
    counts, stdout = Counter[str](), sys.stdout
    with redirect_stdout(sys.stderr) if as_json else nullcontext():  # Ray prints its news to stdout
        for outcome in outcomes:
            counts[outcome.status] += 1
            if outcome.message:
                complain(outcome.message)
            if as_json:
                print(json.dumps(_data(outcome)), file=stdout, flush=True)
            elif not outcome.message:
                _print(outcome, batch.many)
    if batch.summary and not as_json:
        print(f"Wrote {batch.summary}")
    if counts["current"] and batch.many:
        complain(f"{counts['current']} of {counts.total()} results were up to date")
    if counts["failed"] and batch.many:
        complain(f"{counts['failed']} of {counts.total()} images failed")
    raise typer.Exit(1 if counts["failed"] else 0)


def _data(outcome: Outcome) -> dict[str, Any]:
    head = {"files": outcome.files.names(), "status": outcome.status, "frame": outcome.frame}
    if outcome.message:
        return {**head, "kept" if outcome.status == "kept" else "error": outcome.message}
    assert outcome.files.tree
    return {**head, **json.loads(outcome.files.tree.read_bytes())}


def _print(outcome: Outcome, many: bool) -> None:
    if outcome.scene and not many:
        print_tree(outcome.files, outcome.scene, "Wrote" if outcome.status == "parsed" else "Up to date:")
    else:
        print(f"{outcome.name}: {outcome.findings}", flush=True)
