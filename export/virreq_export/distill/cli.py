"""`virreq distill`. This module stays light, since `virreq --help` imports it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from virreq_sdk.batch.sources import image_files
from virreq_sdk.cli import options
from virreq_sdk.default_bundle import EXPORT_MODULES
from virreq_sdk.errors import require
from virreq_sdk.progress import steps
from virreq_training.cli import TRAIN_MODULES


def distill(
    source: Annotated[Path, typer.Argument(help="A folder of photographs.")],
    out: Annotated[Path, typer.Option(help="A new folder for the student's bundle.")],
    minutes: Annotated[float, typer.Option(help="Of training. Labelling and export come on top.")] = 15,
    things: options.ThingsOption = None,
    stuff: options.StuffOption = None,
    knowledge: options.KnowledgeOption = None,
    teacher: Annotated[str | None, typer.Option(help="The bundle that labels. Default: the default bundle.")] = None,
    trees: Annotated[
        Path | None, typer.Option(help="A folder with corrected trees, if they do not lie beside their photographs.")
    ] = None,
    work: Annotated[Path | None, typer.Option(help="The folder for labels and checkpoints. Default: OUT-work.")] = None,
    type1_config: Annotated[str, typer.Option(help="SegFormer's training config.")] = "laptop-segformer",
    type2_config: Annotated[str, typer.Option(help="CondInst's training config.")] = "laptop-condinst",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Label photographs with a teacher, train small networks on that, and export them as a fast bundle."""
    chosen, photos = options.chosen_knowledge(knowledge, things, stuff), image_files([source])
    require(*dict.fromkeys([*EXPORT_MODULES, *TRAIN_MODULES]), extra="train")
    from virreq_export.distill.job import Job

    work = work or out.resolve().with_name(f"{out.resolve().name}-work")
    job = Job(photos, chosen, minutes, out, work, teacher, trees, (type1_config, type2_config), device, threads)
    with steps() as report:
        comparison = job.run(report)
    if as_json:
        print(json.dumps({"bundle": str(out.absolute()), **asdict(comparison)}))
    else:
        print(f"{comparison}\n{out.absolute()}")
