"""`virreq profile`."""

import importlib.util
import io
import json
import re
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from virreq_sdk import demo
from virreq_sdk.batch.results import check_writable, is_tree_name
from virreq_sdk.cli import options
from virreq_sdk.errors import InputError
from virreq_sdk.files import write_file
from virreq_sdk.images import Photo
from virreq_sdk.profiling import TRACE_KEY, profile_frames, stage_table
from virreq_sdk.recognizer import Recognizer


def profile(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle's folder, or default.")],
    image: Annotated[Path | None, typer.Option(help="The frame. Default: the demo's photograph.")] = None,
    size: Annotated[str | None, typer.Option(help="Stretch the frame to WIDTHxHEIGHT, as a JPEG.")] = None,
    knowledge: options.KnowledgeOption = None,
    things: options.ThingsOption = None,
    stuff: options.StuffOption = None,
    frames: Annotated[int, typer.Option(min=1, help="How many to time, after warming up.")] = 20,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this .json file.")] = None,
    as_json: options.JsonOption = False,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    effort: options.EffortOption = "balanced",
) -> None:
    """Measure the latency from frame to tree, and of each stage. The labels are the demo's unless given."""
    named = (knowledge, things, stuff) != (None, None, None)
    labels = options.chosen_knowledge(knowledge, things, stuff) if named else demo.KNOWLEDGE
    data, (width, height) = _frame(image, size)
    if trace:
        _check_trace(trace)

    recognizer = Recognizer.load(bundle, device, threads, effort)
    profiler = profile_frames(recognizer, data, labels, frames)
    if trace:
        write_file(trace, json.dumps(profiler.trace()).encode())
    if as_json:
        facts = {"device": recognizer.device, "effort": effort, "size": [width, height], "frames": frames}
        print(json.dumps({**facts, "trained": recognizer.bundle.trained, "stages": profiler.stages()}))
    else:
        untrained = "" if recognizer.bundle.trained else ", with an UNTRAINED bundle"
        print(f"{frames} frames of {width}x{height} on {recognizer.device}{untrained}\n")
        print(stage_table(profiler.stages()))


def _frame(image: Path | None, size: str | None) -> tuple[bytes, tuple[int, int]]:
    """The encoded image, so that decoding is timed and the disk is not."""
    if not (image or importlib.util.find_spec("skimage")):
        raise InputError("the demo's photograph comes with the 'export' extra: name a frame with --image")
    path = image or demo.installed_photo(demo.PHOTO)
    photo = Photo.open(path)
    if size is None:
        return path.read_bytes(), photo.box.size
    if not (sides := re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", size)):
        raise InputError(f"--size is WIDTHxHEIGHT with sides under 10000, such as 2048x1024, not {size!r}")
    stretched, buffer = Image.fromarray(photo.resized((int(sides[1]), int(sides[2])))), io.BytesIO()
    stretched.save(buffer, "JPEG", quality=90)
    return buffer.getvalue(), stretched.size


def _check_trace(path: Path) -> None:
    if not is_tree_name(path):
        raise InputError(f"--trace is a .json file, not {path}")
    if path.exists() and not path.read_bytes().startswith(f'{{"{TRACE_KEY}"'.encode()):
        raise InputError(f"{path} is not a trace, and is not overwritten: choose another --trace")
    check_writable(path)
