"""`virreq demo`."""

from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.batch.results import is_tree_name
from virreq_sdk.cli import options
from virreq_sdk.cli.results import Result
from virreq_sdk.demo import KNOWLEDGE, PHOTO, installed_photo
from virreq_sdk.errors import InputError
from virreq_sdk.files import write_file
from virreq_sdk.progress import steps
from virreq_sdk.recognizer import Recognizer


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the photograph, its tree and a picture.")] = Path(
        "virreq-demo"
    ),
    as_json: options.JsonOption = False,
    bundle: options.BundleOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    effort: options.EffortOption = "balanced",
) -> None:
    """Parse a photograph of an astronaut, print its tree, and write a picture."""
    if is_tree_name(out):
        raise InputError(f"the demo writes three files, so --out is a folder, not {out}")
    # With a copy of the photograph beside it, the tree takes further requests.
    data, copy = installed_photo(PHOTO).read_bytes(), out / PHOTO
    if copy.exists() and copy.read_bytes() != data:
        raise InputError(f"{copy} is another image, which is not overwritten: choose another --out")
    result = Result.at(copy, out, picture=True)
    result.check()

    recognizer = Recognizer.load(bundle, device, threads, effort)
    write_file(copy, data)
    with steps() as announce:
        announce(f"Parsing on {recognizer.device}")
        scene = recognizer.parse(copy, KNOWLEDGE)
    result.deliver(scene, as_json)
