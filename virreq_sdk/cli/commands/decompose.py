"""`virreq decompose`."""

from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.cli import complain, options
from virreq_sdk.cli.results import Result
from virreq_sdk.cli.sources import chosen_nodes, open_scene
from virreq_sdk.errors import InputError
from virreq_sdk.knowledge import parse_labels, read_labels
from virreq_sdk.labels import checked_labels
from virreq_sdk.recognizer import Recognizer


def decompose(
    source: options.SourceArgument,
    labels: Annotated[list[str] | None, typer.Argument(help='Such as "car, road, sofa|couch".')] = None,
    label_file: Annotated[Path | None, typer.Option(help="A text file of labels, one on each line.")] = None,
    node: Annotated[str | None, typer.Option(help="What to split in a saved tree: an id, or a path.")] = None,
    others: Annotated[bool, typer.Option(help="Let pixels that fit no label stay without one.")] = True,
    image: options.ImageOption = None,
    out: options.SaveOption = None,
    picture: options.PictureOption = True,
    as_json: options.JsonOption = False,
    bundle: options.BundleOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    effort: options.EffortOption = "balanced",
) -> None:
    """Split an image, or nodes of a saved tree, into named regions."""
    if not (labels or label_file):
        raise InputError('name the labels, such as "car, road", or give --label-file')
    typed = [label for text in labels or [] for label in parse_labels(text)]
    asked = checked_labels(typed + (read_labels(label_file) if label_file else []))
    scene = open_scene(source, image)
    nodes = chosen_nodes(scene, node)
    result = Result.at(source, out, picture)
    result.check()

    Recognizer.load(bundle, device, threads, effort).adopt(scene)
    found = {name for each in nodes for name in each.decompose(asked, others)}
    result.deliver(scene, as_json)
    if missing := [label.name for label in asked if label.name not in found]:
        complain(f"not found: {', '.join(missing):.200}")
