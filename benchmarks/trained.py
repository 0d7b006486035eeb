"""The accuracy of SAN, of an adapter and of a refiner, as docs/san.md, few-shot.md and outlines.md report it."""

from collections.abc import Iterable, Mapping
from itertools import islice
from statistics import mean
from typing import Annotated

import numpy as np
import typer

from benchmarks.measuring import header, row
from virreq_sdk import Recognizer, Scene
from virreq_sdk.evaluation.protocol import click
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.labels import Label
from virreq_sdk.masks import EMPTY
from virreq_sdk.metrics.iou import PixelIou
from virreq_sdk.models.bpr import Refined
from virreq_sdk.tree import Prompt
from virreq_training.boundaries import boundary_iou
from virreq_training.data import Example, hold_back, open_material
from virreq_training.recipe import Recipe

MIN_AREA = 1024  # of a class over all images, and of an instance

app = typer.Typer(help=__doc__, add_completion=False)


def class_ious(
    recognizer: Recognizer, dataset: Dataset, asked: Mapping[str, str], limit: int | None = None
) -> dict[str, float]:
    """In percent, from one request with `others=False`. `asked` has the words for each of the dataset's labels."""
    counts, areas = PixelIou(dataset.vocabulary), dict.fromkeys(asked, 0)
    for truth in islice(dataset, limit):
        prediction = Scene(truth.box.size)
        with recognizer.open(truth.photo) as scene:
            regions = scene.decompose(list(asked.values()), others=False)
        for label, words in asked.items():
            areas[label] += sum(node.area for node in truth.children if node.label == label)
            if words in regions:
                prediction.add(regions[words].shape, label, "region")
        counts.add(truth, prediction)
    return {label: 100 * (counts.value((label,)) or 0) for label in asked if areas[label] >= MIN_AREA}


def own_names(dataset: Dataset) -> dict[str, str]:
    return {label: label for label in dataset.vocabulary.children[()]}


@app.command()
def names(
    bundle: str,
    dataset: str,
    instead: Annotated[str | None, typer.Option(help="Other words for all the labels, in order, with commas.")] = None,
    without: Annotated[list[str] | None, typer.Option(help="A label to leave out of the mean.")] = None,
    split: str | None = None,
    limit: int | None = None,
    threads: int | None = None,
) -> None:
    """Each class's IoU, asked for by the dataset's names or by others."""
    opened = open_dataset(dataset, split=split)
    asked = own_names(opened)
    if instead:
        asked = dict(zip(asked, map(str.strip, instead.split(",")), strict=True))
    ious = class_ious(Recognizer.load(bundle, "cpu", threads), opened, asked, limit)
    header(f"{bundle} on {dataset}", ["Class", "Asked as", "IoU"])
    for label, iou in ious.items():
        row(label, asked[label], f"{iou:.1f}")
    counted = [iou for label, iou in ious.items() if label not in (without or ())]
    row(f"Mean of {len(counted)}", "", f"{mean(counted):.1f}")


@app.command()
def few_shot(
    config: str, before: str, after: str, dataset: str, split: str | None = None, threads: int | None = None
) -> None:
    """The bundles before and after an adapter's config, and the default bundle before and after `teach`."""
    material, opened = open_material(Recipe.load(config)), open_dataset(dataset, split=split)
    newest = material.training[-1].dataset
    shots = list(dict.fromkeys(each for each in material.training if each.dataset is newest))
    old = {label: label for label in own_names(opened) if (label,) not in material.training[0].without}
    default = Recognizer.load(None, "cpu", threads)
    systems = {
        "Trained network": Recognizer.load(before, "cpu", threads),
        "With the adapter": Recognizer.load(after, "cpu", threads),
        "Default bundle": default,
        "After `teach`": default.teach(example.read() for example in shots),
    }
    header(f"{len(shots)} examples", ["System", "New classes", "Old classes, beside the new", "Each class"])
    for name, recognizer in systems.items():
        ious = class_ious(recognizer, opened, own_names(opened))
        means = (mean(iou for label, iou in ious.items() if (label in old) == is_old) for is_old in (False, True))
        row(name, *(f"{each:.1f}" for each in means), ", ".join(f"{label} {iou:.0f}" for label, iou in ious.items()))


@app.command()
def outlines(bundle: str, dataset: str, held_back: float = 0.1, threads: int | None = None) -> None:
    """One click on the centre of each instance of the held-back images, without and with the bundle's refiner."""
    recognizer, opened = Recognizer.load(bundle, "cpu", threads), open_dataset(dataset)
    if not isinstance(refined := recognizer.type2, Refined):
        raise typer.BadParameter("the bundle has no refiner: export it with --refiner")
    _, examples = hold_back([Example(opened, index) for index in range(len(opened))], held_back)
    scores = np.array([each for example in examples for each in _clicks(recognizer, refined, example.read())])
    header(f"{bundle} on {len(examples)} images", ["Instances", "Boundary IoU", "Refined", "IoU", "Refined"])
    for name, chosen in (("all", scores), ("found with an IoU over 0.5", scores[scores[:, 2] > 0.5])):
        row(f"{len(chosen)}, {name}", *(f"{100 * each:.1f}" for each in chosen.mean(axis=0)))


def _clicks(recognizer: Recognizer, refined: Refined, truth: Scene) -> Iterable[list[float]]:
    responder, random = recognizer.adopt(truth), np.random.default_rng(0)
    for true in truth.walk():
        if true.kind == "instance" and true.area >= MIN_AREA:
            handle, target = responder.instance_features(), responder.target(truth, Label(true.label))
            prompt = Prompt(include=(click(true.shape, 0, random),))
            found = refined.coarse.probe(handle[0], prompt, target), refined.probe(handle, prompt, target)
            masks = [each.mask if each else EMPTY for each in found]
            yield [
                *(boundary_iou(mask, true.shape, truth.box) for mask in masks),
                *(mask.overlap(true.shape) / (mask | true.shape).area for mask in masks),
            ]


if __name__ == "__main__":
    app()
