"""What an image teaches. The losses are held to the paper's formulas, written out pixel by pixel and cell by cell."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.labelled import random_tree, save_trees, stuff, thing, tree
from tests.shapes import disc, rectangle
from virreq_sdk import Knowledge
from virreq_sdk.formats.annotations import settled_labels
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_training.augment import View
from virreq_training.condinst import CondInstConfig, HeadOutputs, mask_logits
from virreq_training.data import open_material, thin
from virreq_training.instances import InstanceTask
from virreq_training.recipe import Augmentation, InstanceLoss, Level, Recipe, RegionLoss
from virreq_training.regions import RegionTask
from virreq_training.segformer import SegFormerConfig

SIZE = 64, 64
ROADS = Knowledge(things="car[wheel*, window], person[head]", stuff="road, sky")
CHANNELS = ["others", "car", "person", "road", "sky", "wheel", "window", "head"]


def box(*corners, size=SIZE):
    return rectangle(size[::-1], *corners)


def whole(size=SIZE):
    return View(size, size, Box(0, 0, *size), False, Box(0, 0, *size))


def targets_of(task, scene):
    return task.targets(scene, whole(scene.box.size), np.random.default_rng(0))


def street(knowledge=ROADS, exhaustive=False):
    """A car with a wheel, a car without parts, a person with a head, a road, and an uncovered strip."""
    return tree(
        thing("car", box(0, 0, 32, 16), thing("wheel", box(0, 0, 8, 16))),
        thing("car", box(32, 0, 64, 16)),
        thing("person", box(0, 16, 64, 32), stuff("head", box(0, 16, 16, 32))),
        stuff("road", box(0, 32, 64, 48)),
        knowledge=knowledge,
        exhaustive=exhaustive,
        size=SIZE,
    )


def region_losses(scene, logits, *levels, **settings):
    task = RegionTask(SegFormerConfig(), RegionLoss(levels=levels or (Level(),), **settings), ROADS)
    return task.losses(logits, [targets_of(task, scene)], lambda count: count)


def random_logits():
    return torch.randn(1, len(CHANNELS), *SIZE, generator=torch.Generator().manual_seed(0), requires_grad=True)


def errors(logits, pixels, answer, rivals):
    """The sum of the cross-entropies of some pixels."""
    powers = {name: np.exp(logits[0, CHANNELS.index(name)].detach().numpy()[pixels]) for name in ["others", *rivals]}
    return -np.log(powers[answer] / sum(powers.values())).sum()


@pytest.mark.parametrize(("exhaustive", "weight"), [(False, 0.01), (True, 1)])
def test_uncovered_pixels_are_others(exhaustive, weight):
    logits, labels = random_logits(), CHANNELS[1:5]
    strips = [errors(logits, box(0, 16 * n, 64, 16 * n + 16), name, labels) for n, name in enumerate(labels[:3])]
    expected = (sum(strips) + weight * errors(logits, box(0, 48, 64, 64), "others", labels)) / 64**2
    assert region_losses(street(exhaustive=exhaustive), logits)["level 1"].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("rivals", "in_car", "in_person"),
    [("asked", ["wheel", "window"], ["head"]), ("labelled", ["wheel"], ["head"]), ("all", CHANNELS[5:], CHANNELS[5:])],
)
def test_parts_compete_as_the_level_says(rivals, in_car, in_person):
    logits, car, person = random_logits(), box(0, 0, 32, 16), box(0, 16, 64, 32)
    wheel, head, rest = box(0, 0, 8, 16), box(0, 16, 16, 32), ~(car | person) & (rivals == "all")
    labelled = errors(logits, wheel, "wheel", in_car) + errors(logits, head, "head", in_person)
    bare = errors(logits, car & ~wheel | rest, "others", in_car) + errors(logits, person & ~head, "others", in_person)
    losses = region_losses(street(), logits, Level(), Level(weight=3, unlabelled=0.1, rivals=rivals))
    assert losses["level 2"].item() == pytest.approx(
        3 * (labelled + 0.1 * bare) / (car | person | rest).sum(), rel=1e-5
    )


def test_an_image_teaches_nothing_of_a_label_that_it_was_not_asked():
    older, logits = Knowledge(things="car[wheel*], person[head]", stuff="road"), random_logits()
    sum(region_losses(street(older, exhaustive=True), logits).values()).backward()
    assert [name for name, each in zip(CHANNELS, logits.grad[0], strict=True) if not each.any()] == ["sky", "window"]


def test_a_users_region_lies_on_top_and_an_unknown_one_is_others():
    scene, logits = street(), random_logits()
    for node in scene.walk():
        node.origin = "model"
    scene.attach(box(0, 32, 8, 48), "Sky")
    scene.attach(box(8, 32, 16, 48), "puddle")
    scene.attach(box(16, 32, 24, 48), "shadow", kind="instance")
    region_losses(scene, logits)["level 1"].backward()
    assert [CHANNELS[logits.grad[0, :, 40, x].argmin()] for x in (4, 12, 20)] == ["sky", "others", "road"]


def test_balance_weighs_classes_alike_and_keeps_the_sum():
    scene = tree(stuff("road", box(0, 0, 64, 56)), stuff("sky", box(0, 56, 64, 64)), knowledge=ROADS, size=SIZE)
    logits = random_logits()
    means = [errors(logits, node.mask, node.label, CHANNELS[1:5]) / node.area for node in scene.children]
    assert region_losses(scene, logits, balance=1)["level 1"].item() == pytest.approx(np.mean(means), rel=1e-5)


def instance_task(sampling="mask"):
    return InstanceTask(CondInstConfig(), InstanceLoss(sampling=sampling), ROADS)


def cells_of(size):
    for stride in (8, 16, 32, 64, 128):
        for row, column in product(*(range(math.ceil(side / stride)) for side in size[::-1])):
            yield column * stride + stride // 2, row * stride + stride // 2, stride


def random_heads(size):
    torch.manual_seed(0)
    cells = len(list(cells_of(size)))
    shapes = (cells, 6), (cells, 4), (cells,), (cells, 169), (8, size[1] // 8, size[0] // 8)
    tensors = [torch.randn(1, *shape) / 2 for shape in shapes]
    tensors[1] = tensors[1].abs() * 4
    return HeadOutputs(*(each.requires_grad_() for each in tensors)), torch.randn(3, 6), torch.randn(3)


@pytest.mark.parametrize("sampling", ["mask", "centre"])
def test_the_four_losses_follow_the_paper(sampling):
    size = 288, 192
    ring = disc(size[::-1], 100, 96, 90) & ~disc(size[::-1], 100, 96, 30)
    masks = [("car", ring), ("person", box(200, 10, 270, 150, size=size)), ("person", box(210, 60, 250, 99, size=size))]
    scene = tree(*(thing(*each) for each in masks), knowledge=Knowledge("car, person"), size=size)
    heads, vectors, biases = outputs = random_heads(size)
    task = instance_task(sampling)
    losses = task.losses(outputs, [targets_of(task, scene)], lambda count: count)

    ranges = {8: (0, 64), 16: (64, 128), 32: (128, 256), 64: (256, 512), 128: (512, math.inf)}
    focal, gious, centres, crossed, dices = 0, [], [], [], []
    for cell, (x, y, stride) in enumerate(cells_of(size)):
        matches = []
        for label, mask in masks:
            rows, columns = np.nonzero(mask)
            sides = np.array([x - columns.min(), y - rows.min(), columns.max() + 1 - x, rows.max() + 1 - y])
            near = max(abs(x - columns.mean()), abs(y - rows.mean())) < 1.5 * stride
            fits = sides.min() > 0 and ranges[stride][0] <= sides.max() <= ranges[stride][1]
            if fits and (mask[y, x] if sampling == "mask" else near):
                matches.append((np.ptp(rows) * np.ptp(columns), label, sides / stride, mask))
        _, label, sides, mask = min(matches, key=lambda match: match[0], default=[None] * 4)
        for name, p in zip(
            ["car", "person"], (heads.classes[0, cell] @ vectors.T + biases).sigmoid().tolist(), strict=False
        ):
            focal -= 0.25 * (1 - p) ** 2 * math.log(p) if name == label else 0.75 * p**2 * math.log(1 - p)
        if label:
            guess = heads.distances[0, cell].detach().numpy()
            own, true, common, hull = (
                (s[0] + s[2]) * (s[1] + s[3])
                for s in (guess, sides, np.minimum(guess, sides), np.maximum(guess, sides))
            )
            union = own + true - common
            gious.append(common / union - (hull - union) / hull)
            centres.append(t := math.sqrt(min(sides[::2]) / max(sides[::2]) * min(sides[1::2]) / max(sides[1::2])))
            p = heads.centreness[0, cell].sigmoid().item()
            crossed.append(-t * math.log(p) - (1 - t) * math.log(1 - p))
            place = torch.tensor([[x, y]]).float(), torch.tensor([stride]).float()
            p = mask_logits(heads.mask_features[0], heads.controllers[0, [cell]], *place)[0].sigmoid().detach().numpy()
            q = mask[2::4, 2::4]
            dices.append(1 - 2 * (p * q).sum() / ((p**2).sum() + q.sum() + 1e-5))
    assert len(dices) > 10
    expected = [focal / len(dices), 1 - np.average(gious, weights=centres), np.mean(crossed), np.mean(dices)]
    assert [loss.item() for loss in losses.values()] == pytest.approx(expected, rel=1e-4)


def test_class_scores_are_not_taught_in_crowds_or_where_nobody_asked():
    scene = tree(
        thing("car", box(0, 0, 32, 16), stuff("window", box(0, 0, 8, 16))),
        thing("car", box(32, 0, 64, 16)),
        thing("person", box(0, 16, 64, 32), role="crowd"),
        knowledge=ROADS,
        size=SIZE,
    )
    cars, people, wheels = targets_of(instance_task(), scene).taught[:64].numpy().T.reshape(3, 8, 8)
    assert cars.all()
    assert (people == ~box(0, 2, 8, 4, size=(8, 8))).all()
    assert (wheels == ~box(4, 0, 8, 2, size=(8, 8))).all()
    older = tree(thing("car", box(0, 0, 32, 16)), knowledge=Knowledge("car"), size=SIZE)
    assert targets_of(instance_task(), older).taught.any(dim=0).tolist() == [True, False, False]


def test_an_image_without_masks_has_finite_losses_that_reach_every_output():
    """Under torchrun, a process whose weights get no gradient would stall the others."""
    scene, task = tree(knowledge=ROADS, size=SIZE), instance_task()
    outputs, logits = random_heads(SIZE), random_logits()
    losses = task.losses(outputs, [targets_of(task, scene)], lambda count: count) | region_losses(scene, logits)
    sum(losses.values()).backward()
    assert all(each.grad.isfinite().all() for each in (*outputs[0], logits))
    assert losses["mask"] == losses["level 2"] == 0 < losses["class"]


@given(st.integers(0, 10_000), st.sampled_from([1, 2, 4]))
def test_masks_follow_the_pixels_through_any_view(seed, stride):
    random = np.random.default_rng(seed)
    size = tuple(random.integers(60, 200, 2).tolist())
    mask = disc(size[::-1], *random.integers(10, 60, 2), 25)
    view = View.draw(size, size, Augmentation(crop=(96, 64)), random)
    seen = view.pixels(Photo(np.dstack([mask * np.uint8(255)] * 3)), 0, random)[..., 0]
    means = seen.reshape(64 // stride, stride, 96 // stride, stride).mean(axis=(1, 3))
    moved = view.mask(Mask.of(mask), stride).pixels(Box(0, 0, 96 // stride, 64 // stride))
    assert moved[means > 245].all() and not moved[means < 10].any()


def test_incomplete_annotation_keeps_its_shares_and_leaves_pixels_unlabelled():
    def regions(keep):
        scenes = [random_tree(seed, exhaustive=True) for seed in range(150)]
        for seed, scene in enumerate(scenes):
            before = len(scene.children)
            thin(scene, keep, np.random.default_rng(seed))
            assert bool(settled_labels(scene)) == (len(scene.children) == before)
        levels = [len(node.path) for scene in scenes for node in scene.walk() if node.kind == "region"]
        return np.bincount(levels)[1:3]

    assert regions([1, 0.3]) / regions([]) == pytest.approx([1, 0.3], abs=0.06)
    assert regions([0.5, 0.5]) / regions([]) == pytest.approx([0.5, 0.25], abs=0.06)


def test_an_image_in_two_versions_is_held_back_in_both(tmp_path):
    versions = {"old": Knowledge(stuff="road"), "new": Knowledge("car", "road")}
    for name, knowledge in versions.items():
        save_trees(
            tmp_path / name, [tree(stuff("road", box(0, 0, 9, 9)), knowledge=knowledge, size=SIZE) for _ in range(10)]
        )
    data = [{"path": str(tmp_path / name)} for name in versions]
    material = open_material(Recipe(network=SegFormerConfig(), data=data, steps=1, held_back=0.3))
    trained, held = ({each.index for each in side} for side in (material.training, material.validation))
    assert (len(material.validation), len(held), trained & held) == (6, 3, set())
    assert {concept.label.name for concept in material.knowledge.concepts} == {"car", "road"}
