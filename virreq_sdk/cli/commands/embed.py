"""`virreq embed`."""

import json
from typing import Annotated

import typer

from virreq_sdk.cli import options
from virreq_sdk.errors import InputError
from virreq_sdk.progress import steps
from virreq_sdk.recognizer import Recognizer


def embed(
    knowledge: Annotated[str | None, typer.Argument(help="A YAML or JSON file, or cpp or ade20k.")] = None,
    things: options.ThingsOption = None,
    stuff: options.StuffOption = None,
    as_json: options.JsonOption = False,
    bundle: options.BundleOption = None,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Store a vocabulary's text embeddings in a bundle, so that its labels never need the text graph."""
    if (knowledge is None) == (things is None and stuff is None):
        raise InputError("say what to embed: either a knowledge file, or --things and --stuff")
    chosen = options.chosen_knowledge(knowledge, things, stuff)
    recognizer = Recognizer.load(bundle, device, threads)
    with steps() as announce:
        announce("Embedding the labels")
        added = recognizer.embed(chosen)
    folder = recognizer.bundle.folder
    print(json.dumps({"bundle": str(folder), "added": added}) if as_json else f"Added {added} embeddings to {folder}")
