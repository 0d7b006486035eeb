"""The exact rules of `parse` and of corrections, on families whose answers are written down here."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.shapes import scene_of
from virreq_sdk import InputError, Knowledge
from virreq_sdk.geometry import Box
from virreq_sdk.masks import Mask
from virreq_sdk.models.base import Instance
from virreq_sdk.parsing import Parser
from virreq_sdk.partition import OTHERS, Scores, partition
from virreq_sdk.responder import ModelResponder

WIDTH = 200  # the image is one row, so a mask is a range of columns
REGIONS = {"car": (0, 40), "dog": (40, 60), "road": (60, 90), "sky": (90, 93), "wheel": (30, 50)}
KNOWLEDGE = Knowledge("car[wheel], dog", "road, sky")


def span(start, stop):
    return Mask.full(Box(start, 0, stop, 1))


class Scripted:
    """Both families at once."""

    backend, effort = SimpleNamespace(partition=partition), "balanced"

    def __init__(self, **instances):
        self.instances = {label: [Instance(span(a, b), score) for a, b, score in v] for label, v in instances.items()}
        self.prompts = []

    def window(self, image, box):
        return image

    def encode(self, *_):
        return self

    def scores(self, _, question):
        maps = np.zeros((len(question.labels) + 1, 1, WIDTH), np.float32)
        maps[0] = 1 if question.others else -1
        for row, label in zip(maps[1:], question.labels, strict=True):
            row[0, slice(*REGIONS[label.name])] = 9
        return Scores(maps, (OTHERS, *range(len(question.labels))), Box(0, 0, WIDTH, 1))

    def discover(self, _, regions, stride):
        return [self.instances.get(target.label.name, []) for target, _ in regions]

    def probe(self, _, prompt, target):
        self.prompts.append(prompt)
        return self.instances[target.label.name].pop(0)


def parsed(family, **options):
    scene = scene_of(np.zeros((1, WIDTH, 3), np.uint8))
    scene.responder = ModelResponder(family, family, scene.photo)
    Parser(scene.responder, KNOWLEDGE.version, **{"min_area": 4, **options}).expand(scene, KNOWLEDGE.concepts)
    return scene


def spans(scene):
    assert all(node.area == node.box.width for node in scene.walk())
    return [(node.label, node.kind, node.box.x0, node.box.x1) for node in scene.walk()][1:]


def test_the_higher_score_wins_a_pixel_and_regions_follow_their_instances():
    assert spans(parsed(Scripted(car=[(10, 48, 0.9)], dog=[(44, 70, 0.6)]))) == [
        ("car", "region", 0, 48),
        ("car", "instance", 10, 48),
        ("wheel", "region", 30, 48),  # asked after the car had grown
        ("dog", "region", 48, 70),
        ("dog", "instance", 48, 70),
        ("road", "region", 70, 90),
    ]


def test_strict_cuts_instances_to_their_region():
    assert spans(parsed(Scripted(car=[(10, 48, 0.9)], dog=[(44, 70, 0.6)]), strict=True)) == [
        ("car", "region", 0, 40),
        ("car", "instance", 10, 40),
        ("wheel", "region", 30, 40),
        ("dog", "region", 40, 60),
        ("dog", "instance", 44, 60),
        ("road", "region", 60, 90),
    ]


def test_weak_small_and_repeated_instances_are_left_out():
    scene = parsed(Scripted(car=[(0, 25, 0.7), (0, 20, 0.8), (26, 29, 0.9), (30, 40, 0.4)]), min_score=0.5)
    assert [node.shape for node in scene.find("car")] == [span(0, 20)]


def test_a_region_that_loses_every_pixel_goes():
    assert [node.label for node in parsed(Scripted(car=[(0, 60, 0.9)])).children] == ["car", "road"]


@pytest.mark.parametrize("options", [{"min_score": 30}, {"min_score": np.nan}, {"min_area": -1}, {"stride": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        parsed(Scripted(), **options)


def test_a_correction_may_leave_its_region_and_survives_asking_again():
    family = Scripted(car=[(10, 36, 0.9)])
    scene = parsed(family)
    [car] = scene.find("car")
    family.instances["car"] = [Instance(span(33, 50), 0.8)]
    car.refine(include=[(45, 0)])
    assert car.prompt.include[-1] == (45, 0)
    assert span(10, 36).holds(car.prompt.include[0])  # stands in for the click that nobody made
    corrected = [("car", "region", 0, 50), ("car", "instance", 33, 50), ("wheel", "region", 33, 36)]
    assert spans(scene)[:4] == [*corrected, ("dog", "region", 50, 60)]
    scene.decompose(["car", "dog"])
    assert spans(scene) == [*corrected, ("dog", "region", 50, 60)]


def test_corrections_add_up_and_the_newest_counts():
    family = Scripted()
    scene = parsed(family)
    family.instances["dog"] = [Instance(span(100, 200), 0.5)] * 4 + [None]
    dog = scene.probe((110, 0), "dog").refine(exclude=[(190, 0)]).refine(include=[(190, 0)]).refine(exclude=[(110, 0)])
    assert [(prompt.include, prompt.exclude) for prompt in family.prompts[1:]] == [
        (((110, 0),), ((190, 0),)),
        (((110, 0), (190, 0)), ()),
        (((190, 0),), ((110, 0),)),
    ]
    with pytest.raises(InputError, match="stays as it was"):
        dog.refine(box=(0, 0, 5, 1))
    assert (dog.shape, dog.prompt) == (span(100, 200), family.prompts[3])
