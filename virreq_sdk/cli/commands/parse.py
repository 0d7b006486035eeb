"""`virreq parse`."""

from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.cli import complain, options
from virreq_sdk.cli.results import EditedTreeError, Result, check_writable, is_tree_name
from virreq_sdk.cli.sources import image_files
from virreq_sdk.errors import InputError
from virreq_sdk.images import Photo
from virreq_sdk.parsing import MIN_AREA, MIN_SCORE
from virreq_sdk.progress import track
from virreq_sdk.recognizer import Recognizer


def parse(
    sources: Annotated[list[Path], typer.Argument(help="Images, and folders to search for images.", readable=False)],
    things: options.ThingsOption = None,
    stuff: options.StuffOption = None,
    knowledge: options.KnowledgeOption = None,
    out: Annotated[Path, typer.Option(help="The folder for results, or a .json file for one.")] = Path(
        "virreq-results"
    ),
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Leave out instances that score less.")] = MIN_SCORE,
    min_area: Annotated[int, typer.Option(min=0, help="Leave out nodes of fewer pixels.")] = MIN_AREA,
    strict: Annotated[bool, typer.Option("--strict", help="Cut instances to their region, as the paper does.")] = False,
    picture: options.PictureOption = True,
    as_json: options.JsonOption = False,
    bundle: options.BundleOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Find the whole tree of each image: regions, instances, and their parts."""
    chosen = options.chosen_knowledge(knowledge, things, stuff)
    results = [Result.at(file, out, picture, name) for name, file in image_files(sources).items()]
    many = len(results) > 1
    if many and is_tree_name(out):
        raise InputError(f"--out names one file, but there are {len(results)} images: name a folder")
    check_writable(out)
    recognizer = cache(lambda: Recognizer.load(bundle, device, threads))
    if many:
        recognizer()  # before the bar appears, since a first build shows its own progress
    failed = 0
    for result in track(results, "Parsing") if many else results:
        try:
            result.check()
            photo = Photo.open(result.source)
            with recognizer().parse(photo, chosen, min_score=min_score, min_area=min_area, strict=strict) as scene:
                result.deliver(scene, as_json)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            kept = isinstance(error, EditedTreeError)
            failed += not kept
            complain(error)
            if as_json:
                result.print_outcome("kept" if kept else "error", error)
    if failed and many:
        complain(f"{failed} of {len(results)} images failed")
    raise typer.Exit(1 if failed else 0)
