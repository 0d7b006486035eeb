"""`virreq export`. This module stays light, since `virreq --help` imports it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from virreq_sdk.bundle import Bundle
from virreq_sdk.cli.options import JsonOption
from virreq_sdk.default_bundle import EXPORT_MODULES, default_bundle
from virreq_sdk.errors import InputError, require
from virreq_sdk.images import Photo
from virreq_sdk.progress import steps

if TYPE_CHECKING:
    from virreq_export.writer import Load

DEFAULT = "default"
FAMILIES = {"type1": ("segformer", "san"), "type2": ("condinst",), "refiner": ("bpr",)}
SIDES = ("type1", "type2")


def export(
    bundle: Annotated[
        str | None, typer.Argument(help="`default`, or with --tensorrt the folder of an existing bundle.")
    ] = None,
    type1: Annotated[str | None, typer.Option(help="A SegFormer or SAN checkpoint, or `default`.")] = None,
    type2: Annotated[str | None, typer.Option(help="A CondInst checkpoint, or `default`.")] = None,
    refiner: Annotated[str | None, typer.Option(help="A BPR checkpoint, to redraw the instances' outlines.")] = None,
    random: Annotated[
        str | None,
        typer.Option(help="Untrained networks for latency work, such as segformer-b0+condinst-r50 or san+default."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder. The default bundle goes to the cache without.")
    ] = None,
    calibrate: Annotated[
        list[Path] | None, typer.Option(help="A photograph like those to come, to set int8's ranges. Repeatable.")
    ] = None,
    int8: Annotated[bool, typer.Option(help="Derive int8 graphs of the checkpoints, for CPUs.")] = True,
    tensorrt: Annotated[
        bool, typer.Option("--tensorrt", help="Also build the engines for this machine's GPU.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Make a bundle from public weights or checkpoints, and print its folder."""
    if [bundle is not None, bool(type1 or type2 or (refiner and random is None)), random is not None].count(True) != 1:
        raise InputError("say what to export: either `default`, or --type1 and --type2, or --random")
    if bundle is not None:
        if calibrate or not int8:
            raise InputError(
                "--calibrate and --no-int8 are for checkpoints: use them with --type1, --type2 or --random"
            )
        folder = _named_bundle(bundle, out, tensorrt)
    elif out is None:
        raise InputError("name the new bundle's folder with --out")
    else:
        names = [type1 or DEFAULT, type2 or DEFAULT] if random is None else random.split("+")
        if len(names) != len(SIDES):
            raise InputError(f"--random takes two networks, such as segformer-b0+condinst-r50, not {random!r}")
        require(*EXPORT_MODULES, "timm", "safetensors", extra="export")
        photos = [Photo.open(path) for path in calibrate or ()]
        loads = [_loader(side, name, random is not None, photos, int8) for side, name in zip(SIDES, names, strict=True)]
        folder = _write(out, loads[0], loads[1], _loader("refiner", refiner, False, photos, int8) if refiner else None)
    if tensorrt:
        from virreq_sdk.backends.tensorrt import build_engines

        build_engines(folder)
    trained = Bundle(folder).trained
    if not trained:
        typer.echo("This bundle is UNTRAINED: its timings are real, but its masks mean nothing.", err=True)
    typer.echo(json.dumps({"bundle": str(folder), "trained": trained}) if as_json else folder)


def _named_bundle(name: str, out: Path | None, tensorrt: bool) -> Path:
    if name != DEFAULT:
        if out or not tensorrt:
            raise InputError(f"{name!r} is not `default`: pass a checkpoint with --type1 or --type2")
        return Bundle(name).folder
    if out is None:
        return default_bundle()
    require(*EXPORT_MODULES, extra="export")
    from virreq_export import default

    return _write(out, default.type1_source, default.type2_source)


def _loader(side: str, name: str, random: bool, photos: list[Photo], int8: bool) -> "Load":
    """A checkpoint is read at once, so that a bad one is refused before the default bundle is built."""
    from virreq_export.checkpoints import checkpoint_source
    from virreq_export.sources import ExportedFamily
    from virreq_export.untrained import named_config, untrained
    from virreq_training.checkpoint import Checkpoint

    if name == DEFAULT and side in SIDES:
        return lambda: ExportedFamily(bundle := Bundle(default_bundle()), getattr(bundle.manifest, side))
    family = FAMILIES[side]
    checkpoint = untrained(named_config(name, family)) if random else Checkpoint.load(name, family)
    return lambda: checkpoint_source(checkpoint, photos, int8)


def _write(out: Path, type1: "Load", type2: "Load", refiner: "Load | None" = None) -> Path:
    from virreq_export.writer import write_bundle

    with steps() as report:
        write_bundle(out, type1, type2, report, refiner=refiner)
    return out.absolute()
