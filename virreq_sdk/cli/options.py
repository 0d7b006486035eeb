"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.errors import InputError
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.models.base import Effort

BundleOption = Annotated[str | None, typer.Option("--bundle", help="A bundle's folder. Default: the default bundle.")]
DeviceOption = Annotated[str, typer.Option("--device", help="auto, cpu, cuda, cuda:N or tensorrt.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
KnowledgeOption = Annotated[str | None, typer.Option("--knowledge", help="A YAML or JSON file, or cpp or ade20k.")]
ThingsOption = Annotated[
    str | None, typer.Option("--things", help='Countable labels: "car\\[wheel\\[rim], door], dog".')
]
StuffOption = Annotated[str | None, typer.Option("--stuff", help='Labels that are not counted: "road, sky".')]
ThreadsOption = Annotated[int | None, typer.Option("--threads", min=1, help="CPU threads. Default: one for each core.")]
EffortOption = Annotated[Effort, typer.Option("--effort", help="Trades time for accuracy in the default bundle.")]
PictureOption = Annotated[bool, typer.Option("--picture/--no-picture", help="Write a picture beside each tree.")]

# For one request on an image or a saved tree
SourceArgument = Annotated[Path, typer.Argument(metavar="SOURCE", help="An image, or a saved tree (.json).")]
ImageOption = Annotated[Path | None, typer.Option("--image", help="A saved tree's image, if not in the tree's folder.")]
SaveOption = Annotated[Path | None, typer.Option("--out", help="Save the tree in this folder, or as this .json file.")]


def chosen_knowledge(knowledge: str | None, things: str | None, stuff: str | None) -> Knowledge:
    if (knowledge is None) == (things is None and stuff is None):
        raise InputError("say what to look for: either --knowledge, or --things and --stuff")
    return Knowledge(things, stuff) if knowledge is None else Knowledge.load(knowledge)
