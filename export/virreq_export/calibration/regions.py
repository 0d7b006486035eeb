"""Fits how the default Type-I family judges labels, in scenes and inside objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from virreq_export.calibration.fitting import choice, fit, log_odds, shifted, table
from virreq_sdk.arrays import Floats
from virreq_sdk.formats.dataset import Dataset
from virreq_sdk.labels import Label
from virreq_sdk.masks import Mask
from virreq_sdk.models.base import Question
from virreq_sdk.models.clip_dino import PARTS_DOUBT, ClipDino
from virreq_sdk.models.formula import Formula
from virreq_sdk.tree import Node

SCENE_PRESENCE = [
    *("margin", "smooth", "lead", "smooth_lead", "kin", "foreground", "like_margin", "like_lead", "clarity"),
    *("background", "thingness", "thingness_gap", "own_thingness", "margin_mean", "margin_peak", "lead_peak"),
    *("smooth_lead_peak", "kin_peak", "foreground_peak", "whole", "whole_lead", "whole_kin", "commonness", "nearest"),
    "stuffness",
]
SCENE_COVER = ["margin", "smooth", "margin_mean", "like_lead", "thingness_gap", "presence", "kin", "smooth_lead"]
SCENE_RANK = ["presence", "margin", "smooth", "lead", "margin_mean", "margin_peak", "whole", "like_margin"]
# There are few part names to learn from. With more cues, or rectified terms, the fit learns those names by heart and
# does worse on others.
PARTS_PRESENCE = ["smooth_lead", "lead_drop", "like_lead", "kin", "bare"]
PARTS_RANK = ["margin", "smooth", "margin_mean", "lead", "like_margin", "bare"]
PARTS_GATE = ["lead_peak", "margin_peak", "bare_peak", "belonging", "whole", "nearest"]

# Log-odds are moved by this much: the best overlap comes from taking cells that are less likely than not.
SCENE_JOIN, PARTS_JOIN = 1.2, 1.2
SCENE_PEAK = 0.7  # a label is there if its presence passes this somewhere
STUFF_PEAK = 0.3  # and this times its stuffness more, since absent stuff passes three times as often as things do

WIDE_WORDS = {
    "animal": "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe",
    "vehicle": "bicycle, car, motorcycle, airplane, bus, train, truck, boat",
    "food": "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake",
    "fruit": "banana, apple, orange",
    "furniture": "chair, couch, bed, dining table, bench",
    "electronic device": "tv, laptop, mouse, remote, keyboard, cell phone",
    "appliance": "microwave, oven, toaster, refrigerator",
    "tableware": "wine glass, cup, fork, knife, spoon, bowl",
}
SURROUNDINGS = """sky, wall, floor, ceiling, road, grass, trees, water, snow, sand, building, mountain, fence, dirt,
    curtain, cabinet, table""".replace(",", " ").split()
# Objects, parts that they nearly always show, and parts that they never have.
ANATOMY = [
    ("dog, cat, horse, cow, sheep, elephant, bear, zebra, giraffe", "head, ear, leg", "wheel, door, keyboard, handle"),
    ("bird", "head, wing, beak", "wheel, door, window, screen"),
    ("bus, truck, car", "wheel, window", "head, leg, wing, tail, keyboard, leaf, drawer"),
    ("motorcycle, bicycle", "wheel, seat", "beak, ear, paw, hair, leaf"),
    ("airplane", "wing, tail", "beak, ear, paw, hair, leaf"),
    ("laptop, tv", "screen", "beak, ear, paw, wheel, leaf"),
    ("refrigerator, oven", "door", "beak, ear, paw, hair, wing"),
    ("couch, chair", "seat, backrest", "beak, ear, paw, hair, screen"),
    ("potted plant", "leaf", "wheel, ear, door, beak"),
    ("person", "", "wheel, wing, tail, beak, door, handle, horn, screen"),
]
HAS = {thing: has.split(", ") for things, has, _ in ANATOMY if has for thing in things.split(", ")}
LACKS = {thing: lacks.split(", ") for things, _, lacks in ANATOMY for thing in things.split(", ")}


@dataclass
class Example:
    """One request on one node, cut down to the cells inside it."""

    cues: dict[str, Floats]  # (labels, cells), or broadcast to that
    truth: Floats  # (labels, cells): the share of each cell that a label covers
    rivalling: int  # this many of the labels exclude each other; the rest are wide words or impossible parts


def example(family: ClipDino, node: Node, truth: dict[str, Mask], rivalling: int) -> Example:
    assert node.scene.photo
    question = Question(list(map(Label, truth)), node.path, node.shape, others=True)
    handle = family.encode(node.scene.photo, family.window(node.scene.box, node.box))
    context = family.context(handle, question)
    batches, inside = list(family.judge(context, question)), context.outside == 0
    # A cue of one row is the same for all labels.
    cues = {
        name: np.concatenate([b[name] for b in batches]) if len(cue) > 1 else cue for name, cue in batches[0].items()
    }
    shares = np.stack([mask.coverage(handle.window, handle.cells).ravel()[inside] for mask in truth.values()])
    return Example({name: cue[:, inside] if cue.shape[1] > 1 else cue for name, cue in cues.items()}, shares, rivalling)


def masks_of(node: Node, names: Sequence[str]) -> Mask:
    return Mask.union(child.shape for child in node.children if child.label in names)


def scene_examples(family: ClipDino, dataset: Dataset, count: int) -> Iterator[Example]:
    names = [concept.label.name for concept in dataset.knowledge.concepts]
    kinds = {
        word: members.split(", ") for word, members in WIDE_WORDS.items() if set(members.split(", ")) <= set(names)
    }
    for index in spread(dataset, count):
        scene = dataset[index]
        truth = {name: masks_of(scene, members) for name, members in ({name: [name] for name in names} | kinds).items()}
        yield example(family, scene, truth, len(names))


def surroundings_examples(family: ClipDino, dataset: Dataset, count: int) -> Iterator[Example]:
    """Model-labelled stuff: what is no labelled object goes to the word that CLIP prefers there.

    Objects alone would teach that large, plain areas are never asked for.
    """
    words = family.texts.embed(SURROUNDINGS)
    for index in spread(dataset, count):
        scene = dataset[index]
        assert scene.photo
        handle = family.encode(scene.photo, scene.box)
        objects = Mask.union(child.shape for child in scene.children).coverage(scene.box, handle.cells).ravel()
        truth = np.eye(len(words), dtype=np.float32)[(handle.features.smooth @ words.T).argmax(axis=1)].T * (
            1 - objects
        )
        clear = (truth.mean(axis=1) > 0.08) | ~truth.any(axis=1)  # a small share is as often CLIP's mistake
        names = [word for word, kept in zip(SURROUNDINGS, clear, strict=True) if kept]
        yield replace(example(family, scene, dict.fromkeys(names, scene.shape), len(names)), truth=truth[clear])


def fit_thing(family: ClipDino, dataset: Dataset) -> list[float]:
    """Ridge regression from a cell's DINOv2 feature to the share of it that any labelled object covers."""
    features, shares = [], []
    for scene in dataset:
        assert scene.photo
        handle = family.encode(scene.photo, scene.box)
        features.append(handle.features.dino[::3])
        shares.append(
            Mask.union(child.shape for child in scene.children).coverage(scene.box, handle.cells).ravel()[::3]
        )
    x, y = (rows - rows.mean(axis=0) for rows in map(np.concatenate, (features, shares)))
    return [round(value, 3) for value in np.linalg.solve(x.T @ x + 10 * np.eye(x.shape[1]), x.T @ y).tolist()]


def typical_cell(family: ClipDino, dataset: Dataset) -> list[float]:
    means = [family.encode(scene.photo, scene.box).features.sharp.mean(axis=0) for scene in dataset if scene.photo]
    return [round(value, 4) for value in np.mean(means, axis=0).tolist()]


def part_examples(family: ClipDino, dataset: Dataset, count: int) -> Iterator[Example]:
    (thing,) = dataset.knowledge.things
    names = [part.label.name for part in thing.parts]
    for index in spread(dataset, count):
        for node in dataset[index].children:
            truth = {name: masks_of(node, [name]) for name in (*names, *LACKS.get(node.label, []))}
            yield example(family, node, truth, len(names))


def anatomy_examples(family: ClipDino, dataset: Dataset, each: int = 4) -> Iterator[Example]:
    """Objects with no labelled parts, which still teach the gate: a part that they have is taken to be everywhere."""
    left = dict.fromkeys(HAS, each)
    for scene in dataset:
        for node in scene.walk():
            if node.kind == "instance" and node.area > 5000 and left.get(node.label):
                left[node.label] -= 1
                truth = dict.fromkeys(HAS[node.label], node.shape) | dict.fromkeys(LACKS[node.label], Mask.union([]))
                yield example(family, node, truth, len(HAS[node.label]))


def spread(dataset: Dataset, count: int) -> range:
    return range(0, len(dataset), max(1, len(dataset) // count))


def fit_scene(objects: list[Example], scenes: list[Example], surroundings: list[Example]) -> dict[str, Formula]:
    sets = [(objects, 1), (scenes, 0.15), (surroundings, 0.3)]  # street scenes are much alike, and model labels noisy
    presence = shifted(_fit_presence(sets, SCENE_PRESENCE, absent=15, hidden=24), SCENE_JOIN)
    return {
        "presence": presence,
        "gate": Formula(cues=["presence_peak", "stuffness"], linear=[1, -STUFF_PEAK, -SCENE_PEAK]),
        "rank": _fit_rank([objects, scenes], SCENE_RANK, presence),
        "cover": _fit_rank([scenes], SCENE_COVER, presence),
    }


def fit_parts(sets: Sequence[list[Example]], anatomy: list[Example]) -> dict[str, Formula]:
    presence = shifted(_fit_presence([(each, 1) for each in sets], PARTS_PRESENCE, absent=0), PARTS_JOIN)
    rows = []
    for examples in (*sets, anatomy):
        for each in examples:
            visible = each.truth.sum(axis=1) >= 1
            known = visible | (np.arange(len(visible)) >= each.rivalling)
            rows.append(
                (table(each.cues, PARTS_GATE)[known, 0], visible[known], np.full(known.sum(), 1 / len(examples)))
            )
    inputs, targets, weights = map(np.concatenate, zip(*rows, strict=True))
    gate = fit(PARTS_GATE, inputs, targets, weights, log_odds)
    rank = _fit_rank(sets, PARTS_RANK, presence)
    return {"presence": presence, "gate": shifted(gate, PARTS_DOUBT), "rank": rank, "cover": rank}


def _fit_presence(
    sets: Sequence[tuple[list[Example], float]], names: list[str], absent: float, hidden: int = 0
) -> Formula:
    """A small object counts nearly as much as a large one, and an image's absent labels as `absent` large ones."""
    rng, rows = np.random.default_rng(0), []
    for examples, weight in sets:
        for each in examples:
            inputs, present = table(each.cues, names), each.truth.sum(axis=1) > 0.3
            for label, truth in enumerate(each.truth):
                size = truth.mean() + 0.01
                chances = (truth / size + 1) / (truth / size + 1).sum()  # small objects would else be missed
                cells = rng.choice(len(truth), 250 if present[label] else 20, p=chances)
                importance = size**-0.5 if present[label] else absent / (~present).sum()
                weights = weight / len(examples) * importance / (chances[cells] * len(truth) * len(cells))
                rows.append((inputs[label, cells], truth[cells], weights))
    inputs, targets, weights = map(np.concatenate, zip(*rows, strict=True))
    return fit(names, inputs, targets, weights, log_odds, hidden, 1.5e-3)


def _fit_rank(sets: Sequence[list[Example]], names: list[str], presence: Formula) -> Formula:
    """The sets count alike. Within one, a rare label counts for more than its area."""
    rng, rows, width = np.random.default_rng(0), [], max(examples[0].rivalling for examples in sets)
    for examples in sets:
        rarity = (sum(each.truth[: each.rivalling].sum(axis=1) for each in examples) + np.float32(20)) ** -0.75
        importance = [rarity @ each.truth[: each.rivalling] for each in examples]
        total = sum(cells.sum() for cells in importance)
        for each, chances in zip(examples, importance, strict=True):
            if chances.any():
                cells = rng.choice(len(chances), 60, p=chances / chances.sum())
                inputs = table(each.cues | {"presence": presence(each.cues)}, names)[: each.rivalling, cells]
                truth, spare = each.truth[: each.rivalling, cells], width - each.rivalling
                targets = np.pad((truth / truth.sum(axis=0)).T, [(0, 0), (0, spare)], constant_values=np.nan)
                inputs = np.pad(inputs.swapaxes(0, 1), [(0, 0), (0, spare), (0, 0)], mode="wrap")
                rows.append((inputs, targets, np.full(len(cells), chances.sum() / total)))
    inputs, targets, weights = map(np.concatenate, zip(*rows, strict=True))
    return fit(names, inputs, targets, weights, choice)
