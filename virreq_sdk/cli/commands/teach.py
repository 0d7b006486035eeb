"""`virreq teach`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.batch.results import check_writable
from virreq_sdk.cli.dataset_options import DatasetArgument, FormatOption, ImagesOption, SplitOption
from virreq_sdk.cli.options import BundleOption, DeviceOption, EffortOption, JsonOption, KnowledgeOption, ThreadsOption
from virreq_sdk.files import check_free
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.progress import track
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.tree import Scene


@dataclass(frozen=True)
class _WithProgress:
    dataset: Dataset
    count: int

    def __iter__(self) -> Iterator[Scene]:
        return (self.dataset[index] for index in track(range(self.count), "Reading the examples"))


def teach(
    dataset: DatasetArgument,
    out: Annotated[Path, typer.Option(help="A new folder for the taught bundle.")],
    bundle: BundleOption = None,
    knowledge: KnowledgeOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first so many images.")] = None,
    format: FormatOption = None,
    split: SplitOption = None,
    images: ImagesOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    effort: EffortOption = "balanced",
    as_json: JsonOption = False,
) -> None:
    """Fit a bundle's labels to labelled examples. Teaching a taught bundle adds to what it knows."""
    check_free(out)
    check_writable(out)
    opened = open_dataset(dataset, format=format, split=split, knowledge=knowledge, images=images)
    opened.check_images()
    examples = _WithProgress(opened, min(len(opened), limit or len(opened)))
    student = Recognizer.load(bundle, device, threads, effort).teach(examples)
    student.save(out)
    if as_json:
        print(json.dumps({"bundle": str(out), "taught": student.taught}))
    else:
        print("\n".join([*(f"{path}: {count} example(s)" for path, count in student.taught.items()), f"Wrote {out}"]))
