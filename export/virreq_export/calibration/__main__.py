"""Refit constants.json: `python -m virreq_export.calibration --help`. docs/default-bundle.md names the data."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from virreq_export.calibration import instances, regions
from virreq_export.calibration.heads import fit_heads
from virreq_export.default import CONSTANTS, type1_settings
from virreq_sdk import Recognizer
from virreq_sdk.files import write_file
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.models import clip_dino, sam2
from virreq_sdk.models.formula import Formula
from virreq_sdk.progress import steps

OBJECT_IMAGES, SCENE_IMAGES, PART_IMAGES, PART_CLICK_IMAGES = 150, 30, 75, 20


def fit_regions(family: clip_dino.ClipDino, objects: Dataset, scenes: Dataset, parts: list[Dataset]) -> dict[str, Any]:
    thing = family.settings.thing = regions.fit_thing(family, objects)
    scene = regions.fit_scene(
        list(regions.scene_examples(family, objects, OBJECT_IMAGES)),
        list(regions.scene_examples(family, scenes, SCENE_IMAGES)),
        list(regions.surroundings_examples(family, objects, OBJECT_IMAGES)),
    )
    part_sets = [list(regions.part_examples(family, dataset, PART_IMAGES)) for dataset in parts]
    anatomy = list(regions.anatomy_examples(family, objects))
    return {
        "thing": thing,
        "typical": regions.typical_cell(family, objects),
        "scene": scene,
        "parts": regions.fit_parts(part_sets, anatomy),
    }


def fit_instances(recognizer: Recognizer, objects: Dataset, parts: list[Dataset]) -> dict[str, Formula]:
    """The score steers the search that it is fitted on, so this starts from the bundle's present one."""
    sam, rng = recognizer.type2, np.random.default_rng(0)
    assert isinstance(sam, sam2.Sam2)
    counts = [(objects, OBJECT_IMAGES), *((dataset, PART_CLICK_IMAGES) for dataset in parts)]
    scenes = (dataset[index] for dataset, count in counts for index in regions.spread(dataset, count))
    choosers = instances.fit_choosers([each for s in scenes for each in instances.clicks(recognizer.adopt(s), s, rng)])
    sam.settings = sam.settings.model_copy(update=choosers)
    names = [thing.label.name for thing in objects.knowledge.things]
    scenes = (objects[index] for index in regions.spread(objects, OBJECT_IMAGES))
    picks = [each for scene in scenes for each in instances.discoveries(recognizer.adopt(scene), scene, names)]
    return choosers | {"quality": instances.fit_quality(picks)}


def write_constants(constants: dict[str, Any]) -> None:
    text = json.dumps(json.loads(CONSTANTS.read_text()) | constants, indent=1, default=Formula.model_dump)
    write_file(CONSTANTS, re.sub(r"\[[^\[\]{}]*\]", lambda row: json.dumps(json.loads(row[0])), text).encode() + b"\n")


def main(
    objects: Annotated[Path, typer.Option(help="COCO instances.")],
    scenes: Annotated[Path, typer.Option(help="Scenes labelled with stuff.")],
    parts: Annotated[list[Path], typer.Option(help="The parts of one kind of object. Repeat it.")],
    heads: Annotated[bool, typer.Option(help="Fit those inside the graph; rebuild, then fit the rest.")] = False,
) -> None:
    """Fit the default families' constants, and write them into the source tree."""
    recognizer = Recognizer.load(device="cpu")
    assert isinstance(recognizer.type1, clip_dino.ClipDino)
    things, part_sets = open_dataset(objects), list(map(open_dataset, parts))
    with steps() as report:
        if heads:
            report("Fitting the graph's constants")
            write_constants({"heads": fit_heads(recognizer.type1, things, open_dataset(scenes), part_sets)})
            return
        report("Fitting the regions' constants")
        constants = fit_regions(recognizer.type1, things, open_dataset(scenes), part_sets)
        recognizer.type1.settings = type1_settings(constants)
        report("Fitting the instances' constants")
        write_constants(constants | {"instances": fit_instances(recognizer, things, part_sets)})


if __name__ == "__main__":
    typer.run(main)
