"""Options of the subcommands that read a dataset."""

from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.errors import InputError
from virreq_sdk.files import same_file
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.readers import READERS

DatasetArgument = Annotated[Path, typer.Argument(help="A dataset's folder, or one annotation file.")]
FormatOption = Annotated[
    str | None, typer.Option("--format", help=f"One of {', '.join(READERS)}. Default: told from the files.")
]
SplitOption = Annotated[str | None, typer.Option("--split", help="Which of several splits to read, or all.")]
ImagesOption = Annotated[Path | None, typer.Option("--images", help="The images' folder, if it lies elsewhere.")]


def check_output(out: Path | None, suffixes: tuple[str, ...], dataset: Dataset, *inputs: str | None) -> None:
    """Refuse, before the work is done, a file of the wrong kind or one that the command reads."""
    if out is None:
        return
    if out.suffix.lower() not in suffixes:
        raise InputError(f"{out} must end in {' or '.join(suffixes)}")
    read = {*(sample.annotation for sample in dataset.samples), *map(Path, filter(None, inputs))}
    if out.name == "task.json" or any(same_file(out, path) for path in read):
        raise InputError(f"{out} is an input of this command: name another file to write")
