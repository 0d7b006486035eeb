"""`virreq convert`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from virreq_sdk.cli.dataset_options import DatasetArgument, FormatOption, ImagesOption, SplitOption
from virreq_sdk.cli.options import JsonOption, KnowledgeOption
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.writers import WRITERS, Choice, write_dataset


def convert(
    source: DatasetArgument,
    to: Annotated[str, typer.Option(help=f"One of {', '.join(WRITERS)}.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    format: FormatOption = None,
    split: SplitOption = None,
    images: ImagesOption = None,
    knowledge: KnowledgeOption = None,
    level: Annotated[int | None, typer.Option(min=1, help="Only this level: 1 is the scene, 2 the parts.")] = None,
    kind: Annotated[
        Literal["region", "instance"] | None, typer.Option(help="Default: instances where there are any, else regions.")
    ] = None,
    simplify: Annotated[float, typer.Option(min=0, help="How many pixels a polygon may stray from its mask.")] = 0,
    copy_images: Annotated[bool, typer.Option(help="Put the images beside the annotations.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Write a dataset, or a folder of saved trees, in another format."""
    dataset = open_dataset(source, format=format, split=split, knowledge=knowledge, images=images)
    written = write_dataset(dataset, to, out, Choice(level, kind, simplify), copy_images)
    if as_json:
        print(json.dumps({"from": dataset.format, "to": to, "out": str(out), **asdict(written)}))
        return
    print(f"{dataset.format} -> {to}: {written.images:,} images and {written.masks:,} masks are in {out}")
    if written.cannot_hold:
        print(f"This format cannot hold {written.cannot_hold}.")
    for loss, count in written.losses.items():
        print(f"{count:,} {loss}.")
