"""`virreq train`. This module stays light, since `virreq --help` imports it."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.batch.results import check_writable
from virreq_sdk.cli.options import JsonOption
from virreq_sdk.errors import require
from virreq_sdk.progress import steps

TRAIN_MODULES = ("torch", "torchvision", "timm", "open_clip", "safetensors", "accelerate", "tensorboard", "scipy")


def train(
    config: Annotated[str, typer.Argument(help="A YAML file, or a preset such as laptop-segformer.")],
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: runs/ and the config's name.")] = None,
    data: Annotated[str | None, typer.Option(help="The dataset, where the config names none.")] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", help="Change a setting, as in optimiser.rate=1e-4. Repeatable.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the folder's last save, if it has one.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Train SegFormer, CondInst, SAN, an adapter or a refiner on a dataset, and print the checkpoint's path."""
    require(*TRAIN_MODULES, extra="train")
    out = out or Path("runs", Path(config).stem)
    check_writable(out)
    from virreq_training import loop
    from virreq_training.data import open_material
    from virreq_training.recipe import Recipe

    recipe = Recipe.load(config, changes or ())
    material = open_material(recipe, data)
    with steps() as report:
        outcome = loop.train(recipe, material, out, device=device, resume=resume, report=report)
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first process speaks for all
        return
    if as_json:
        print(json.dumps(asdict(outcome), default=str))
    else:
        print(*(f"{name}: {value:.1f}" for name, value in outcome.validation.items()), outcome.checkpoint, sep="\n")
