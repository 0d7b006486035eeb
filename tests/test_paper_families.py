"""SegFormer and CondInst through the SDK, against the same networks in PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from tests.shapes import rectangle
from virreq_export.network_graphs import as_batch
from virreq_export.photos import parity_photos
from virreq_sdk import Knowledge, Label, Recognizer
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.bundle import Bundle
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_sdk.models import segformer
from virreq_sdk.models.base import Question
from virreq_sdk.models.condinst import PAD_COLOUR
from virreq_sdk.probe_loop import STRIDES
from virreq_training.condinst import aligned_upsample, mask_logits

NAMES = list({c.label.wordings[0]: None for _, level in Knowledge.load("ade20k").levels() for c in level})[:200]


@pytest.fixture(scope="module")
def exact(tiny_bundle):
    return Recognizer(CpuBackend(Bundle(tiny_bundle), precision="fp32"))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def picture(size):
    return parity_photos()[0].resized(size)


def winners(regions, labels, shape):
    """0 for others, then each label's number."""
    painted = np.zeros(shape, int)
    for label, region in regions.items():
        painted[region.mask] = 1 + labels.index(label)
    return painted


# The tiny bundle scales an image to fit 256 by 384, and has windows of 256.
@pytest.mark.parametrize("count", [1, 2, 200])
@pytest.mark.parametrize(
    ("size", "seen", "windows"),
    [
        ((1, 1), (64, 64), [0]),
        ((97, 201), (96, 192), [0]),
        ((224, 160), (224, 160), [0]),
        ((1001, 333), (384, 128), [0, 128]),
    ],
)
def test_segformer_agrees_with_pytorch(exact, tiny_checkpoints, size, seen, windows, count):
    photo, labels = Photo.open(picture(size)), NAMES[:count]
    image, embeddings = as_batch(torch.tensor(photo.resized(seen))), torch.tensor(exact.type1.texts.embed(labels))
    layers = torch.full((len(windows), 1 + count, seen[1] // 4, seen[0] // 4), torch.nan)
    for layer, x in zip(layers, windows, strict=True):
        layer[..., x // 4 : x // 4 + 64] = tiny_checkpoints[0].network(image[..., x : x + 256], embeddings)[0]
    expected = layers.nanmean(0)

    question = Question([Label(name) for name in labels], (), Mask.full(photo.box), others=True)
    np.testing.assert_allclose(
        exact.type1.scores(exact.type1.encode(photo, photo.box), question).maps, expected, atol=2e-3
    )
    found = winners(exact.open(photo.pixels).decompose(labels), labels, size[::-1])
    assert np.mean(found == interpolate(expected[None], size[::-1], mode="bilinear")[0].max(0).indices.numpy()) > 0.999


def test_int8_gives_nearly_the_same_regions_and_instances(exact, tiny_recognizer):
    scenes, labels = [each.open(picture((320, 224))) for each in (exact, tiny_recognizer)], NAMES[:8]
    first, second = (winners(scene.decompose(labels, others=False), labels, (224, 320)) for scene in scenes)
    assert len(np.unique(first)) > 2
    assert 0.9 < np.mean(first == second) < 1
    pairs = [[scene.probe((x, 100), "car").shape for scene in scenes] for x in range(20, 320, 20)]
    assert np.median([a.overlap(b) / (a | b).area for a, b in pairs]) > 0.95


def test_a_part_request_sees_what_the_whole_scene_sees(exact):
    scene, labels, inside = exact.open(picture((384, 256))), NAMES[:8], rectangle((256, 384), 101, 53, 290, 131)
    whole = winners(scene.decompose(labels), labels, inside.shape)
    part = winners(scene.attach(inside, "car").decompose(labels), labels, inside.shape)
    assert np.array_equal(part, whole * inside)


def test_synonyms_and_long_lists_give_each_cell_its_best_label(exact, monkeypatch):
    photo = Photo.open(picture((128, 96)))

    def scores(labels):
        return exact.type1.scores(
            exact.type1.encode(photo, photo.box), Question(labels, (), Mask.full(photo.box), True)
        )

    labels = [Label(name) for name in NAMES[:40]]
    whole = scores(labels)
    np.testing.assert_allclose(scores([Label(NAMES[0], NAMES[1:3])]).maps[1], whole.maps[1:4].max(axis=0), atol=1e-4)
    monkeypatch.setattr(segformer, "MAX_QUERIES", 7)
    monkeypatch.setattr(segformer, "CACHED_CELLS", 1)
    batched = scores(labels)
    assert len(batched.labels) < len(whole.labels)
    assert np.array_equal(*(np.take(each.labels, each.maps.argmax(axis=0)) for each in (whole, batched)))


def test_windows_cover_the_input_as_in_the_paper():
    assert segformer.Windows().over((2048, 1024)) == [Box(x, 0, x + 1024, 1024) for x in (0, 768, 1024)]
    assert segformer.Windows().over((640, 480)) == [Box(0, 0, 640, 480)]


@pytest.mark.parametrize("count", [1, 2, 200])
@pytest.mark.parametrize("size", [(33, 33), (97, 201), (224, 160), (383, 255)])
def test_condinst_agrees_with_pytorch(exact, tiny_checkpoints, size, count):
    network, (width, height), pixels = tiny_checkpoints[1].network, size, picture(size)
    padded = np.full((height + -height % 32, width + -width % 32, 3), PAD_COLOUR, np.uint8)
    padded[:height, :width] = pixels
    outputs = [output[0] for output in network(as_batch(torch.tensor(padded)))]
    for found, expected in zip(exact.backend.run("condinst.image", pixels=padded).values(), outputs, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)
    classes, _, centreness, controllers, features = outputs
    embeddings = exact.type2.texts.embed(NAMES[:count])
    vectors, biases = network.queries(torch.tensor(embeddings))
    queries = exact.backend.run("condinst.queries", embeddings=embeddings)
    np.testing.assert_allclose(np.c_[queries["vectors"], queries["biases"]], np.c_[vectors, biases], atol=1e-4)

    scene = exact.open(pixels)
    for x, y in [(0, 0), (width - 1, height - 1), (width // 3, height // 2)]:
        start, under = 0, []
        for stride in STRIDES:
            rows, columns = (-(-side // stride) for side in padded.shape[:2])
            under.append((start + y // stride * columns + x // stride, stride))
            start += rows * columns
        cell, stride = max(under, key=lambda each: classes[each[0]] @ vectors[-1])
        centre = (torch.tensor([[x // stride, y // stride]]) + 0.5) * stride
        logits = mask_logits(features, controllers[cell, None], centre, torch.tensor([stride]))
        instance = scene.probe((x, y), NAMES[count - 1])
        assert np.mean(instance.mask == (aligned_upsample(logits, 4)[0, :height, :width] > 0).numpy()) > 0.999
        score = (classes[cell] @ vectors[-1] + biases[-1]).sigmoid() * centreness[cell].sigmoid()
        assert instance.score == pytest.approx(score.sqrt().item(), abs=1e-3)


@pytest.mark.parametrize("size", [(1, 1), (3000, 5), (7, 900), (1500, 1100)])
def test_clicks_land_on_images_of_any_shape(tiny_recognizer, size):
    scene = tiny_recognizer.open(picture(size))
    for point in [(0, size[1] - 1), (size[0] - 1, 0)]:
        assert scene.probe(point, "car").shape.holds(point)


def test_a_click_without_a_label_takes_the_best_trained_thing(tiny_recognizer):
    scene = tiny_recognizer.open(picture((300, 200)))
    named = [scene.probe((150, 90), thing.label) for thing in Knowledge.load("cpp").things]
    best, unnamed = max(named, key=lambda instance: instance.score), scene.probe((150, 90))
    assert (unnamed.shape, unnamed.score) == (best.shape, pytest.approx(best.score))


def test_corrections_are_obeyed(tiny_recognizer):
    scene, random = tiny_recognizer.open(picture((300, 200))), np.random.default_rng(0)
    for _ in range(20):
        points = [tuple(point) for point in random.integers((40, 30), (260, 170), (5, 2))]
        instance = scene.probe(points[0], "car").refine((40, 30, 260, 170), include=points[1:3], exclude=points[3:])
        assert list(map(instance.shape.holds, points)) == [True, True, True, False, False]
        assert instance.box & Box(40, 30, 260, 170) == instance.box


def test_parse_finds_instances_on_any_grid(tiny_recognizer):
    pixels, knowledge = picture((320, 224)), Knowledge(things=NAMES[:6])
    for stride in (8, 16, 1000):  # the last has no point in the image, and each region still gets a probe
        scene = tiny_recognizer.parse(pixels, knowledge, stride=stride)
        assert any(node.kind == "instance" for node in scene.walk())
