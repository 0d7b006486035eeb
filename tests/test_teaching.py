"""Teaching the default bundle, on drawn scenes whose labels no text encoder can know."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from virreq_sdk import BundleError, InputError, Knowledge, Recognizer
from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import run
from virreq_sdk.demo import installed_photo
from virreq_sdk.geometry import Box
from virreq_sdk.masks import Mask
from virreq_sdk.models.lessons import RIDGE, Lessons, Sums
from virreq_sdk.teaching.examples import examples_of
from virreq_sdk.tree import Prompt, Request, Scene

SIZE = (96, 72)  # small images take few tokens


def iou(a, b):
    return (a & b).sum() / (a | b).sum()


def drawing(seed):
    """A red disc with a yellow core, and a blue square, on gravel: the picture and each one's mask."""
    rng = np.random.default_rng(seed)
    (x, u), (y, v) = rng.permutation([rng.integers(4, 10), rng.integers(52, 58)]), rng.integers(4, 32, 2)
    picture = Image.open(installed_photo("gravel.png")).convert("RGB").crop((seed * 9, 0, seed * 9 + 96, 72))
    shapes = {
        "zorp": ("ellipse", (x, y, x + 36, y + 36), "red"),
        "nub": ("ellipse", (x + 10, y + 10, x + 26, y + 26), "yellow"),
        "quib": ("rectangle", (u, v, u + 30, v + 30), "blue"),
    }
    masks = {}
    for label, (shape, box, colour) in shapes.items():
        mask = Image.new("1", SIZE)
        getattr(ImageDraw.Draw(mask), shape)(box, fill=1)
        picture.paste(colour, mask=mask)
        masks[label] = np.asarray(mask)
    return picture, masks


def labelled(recognizer, seed, labels=("zorp", "quib")):
    picture, masks = drawing(seed)
    scene = recognizer.open(picture)
    for label in labels:
        node = scene.attach(masks[label], label)
        if label == "zorp":
            node.attach(masks["zorp"], "zorp", "instance").attach(masks["nub"], "nub")
    return scene


@pytest.fixture(scope="module")
def student(recognizer):
    return recognizer.teach([labelled(recognizer, seed) for seed in range(4)])


def test_teaching_finds_things_and_parts_and_leaves_the_teacher_as_it_was(recognizer, student):
    picture, masks = drawing(10)
    assert student.taught == {"quib": 4, "zorp": 4, "zorp/nub": 4} and recognizer.taught == {}
    assert student.identity != recognizer.identity
    before = recognizer.open(picture).decompose(["zorp"])
    assert "zorp" not in before or iou(before["zorp"].mask, masks["zorp"]) < 0.6
    scene = student.parse(picture, Knowledge("zorp[nub], quib"))
    for path in ("zorp", "quib", "zorp/nub"):
        (node,) = scene.find(path)
        assert iou(node.mask, masks[path.split("/")[-1]]) > 0.7


def test_a_taught_label_steers_a_click(student):
    picture, masks = drawing(11)
    scene, centre = student.open(picture), np.argwhere(masks["nub"]).mean(axis=0)[::-1]
    assert iou(scene.probe(centre, "zorp").mask, masks["zorp"]) > 0.8


def test_one_example_helps(recognizer):
    picture, masks = drawing(12)
    regions = recognizer.teach([labelled(recognizer, 0)]).open(picture).decompose(["zorp", "quib"])
    assert all(iou(regions[label].mask, masks[label]) > 0.6 for label in ("zorp", "quib"))


def test_taught_and_untaught_labels_mix_and_others_still_works(recognizer, student):
    photo = installed_photo("camera.png")
    regions = student.open(photo).decompose(["zorp", "person", "quib", "bus"])
    assert list(regions) == ["person"]
    assert iou(regions["person"].mask, recognizer.open(photo).decompose(["person"])["person"].mask) > 0.9


def test_teaching_in_two_steps_equals_teaching_at_once(recognizer, student):
    first = recognizer.teach(labelled(recognizer, seed) for seed in (0, 1))
    second = first.teach([labelled(recognizer, seed) for seed in (2, 3)])
    for path, weights in student.lessons.weights.items():
        np.testing.assert_allclose(second.lessons.weights[path], weights, atol=1e-3)


def test_a_new_label_leaves_the_old_ones_as_they_were(recognizer):
    old = recognizer.teach([labelled(recognizer, seed, ["quib"]) for seed in (0, 1)])
    new = old.teach([labelled(recognizer, 2, ["zorp"])])
    picture, masks = drawing(13)
    before, after = (each.open(picture).decompose(["quib"])["quib"].mask for each in (old, new))
    assert (before == after).all() and iou(after, masks["quib"]) > 0.7


def test_a_removed_region_is_a_counter_example(recognizer):
    scene = recognizer.open(installed_photo("motorcycle_left.png"))
    scene.decompose(["motorcycle"])["motorcycle"].remove()
    other_view = installed_photo("motorcycle_right.png")
    area = recognizer.open(other_view).decompose(["motorcycle"])["motorcycle"].area
    regions = recognizer.teach([scene]).open(other_view).decompose(["motorcycle"])
    assert sum(region.area for region in regions.values()) < area / 10


def test_one_class_is_given_the_parts_of_another(student):
    picture, masks = drawing(14)
    node = student.lend_parts("zorp", "caravan").open(picture).attach(masks["zorp"], "caravan", "instance")
    assert iou(node.decompose(["nub"])["nub"].mask, masks["nub"]) > 0.7
    with pytest.raises(InputError, match="no parts of 'quib'"):
        student.lend_parts("quib", "caravan")


def test_the_object_that_fits_no_label_is_left_to_others(recognizer):
    scene = recognizer.open(installed_photo("motorcycle_left.png"))
    scene.decompose(["floor", "wall", "shelf", "box", "bench"])
    assert scene.others[240:330, 300:420].mean() > 0.95 and scene.others[450:495, 20:400].mean() < 0.1


def test_the_command_saves_a_bundle_that_answers_alike_and_only_fits_its_own_model(recognizer, student, tmp_path):
    for seed in range(4):
        drawing(seed)[0].save(tmp_path / f"{seed}.png")
        scene = labelled(recognizer, seed)
        scene.photo.path = tmp_path / f"{seed}.png"
        scene.save(tmp_path / f"{seed}.png.json")
    out = tmp_path / "bundle"
    assert run(["teach", str(tmp_path), "--out", str(out), "--device", "cpu"]) == 0
    loaded, picture = Recognizer.load(out, device="cpu"), drawing(10)[0]
    assert loaded.taught == student.taught
    assert iou(*(each.open(picture).decompose(["zorp"])["zorp"].mask for each in (loaded, student))) > 0.99
    assert run(["teach", str(tmp_path), "--out", str(out)]) == 1  # it is not overwritten

    manifest = Bundle(out).manifest
    manifest.files["clip_dino.image.fp32.onnx"] = "0" * 64
    manifest.save(out)
    with pytest.raises(BundleError, match="taught on another model"):
        Recognizer.load(out, device="cpu")
    for file in out.glob("*.onnx"):
        file.unlink()  # over a gigabyte, and pytest keeps its folders


def test_bad_examples_are_refused_with_the_cause(recognizer, tiny_recognizer):
    scene, wrong_size = recognizer.open(drawing(0)[0]), recognizer.open(drawing(0)[0])
    wrong_size.add(Mask.full(Box(0, 0, 200, 200)), "zorp", "region")
    for examples, cause in [
        ([], "no labelled region"),
        ([scene], "no labelled region"),
        (scene, "list of scenes"),
        (["a.jpg"], "not str"),
        ([Scene(SIZE)], "needs each tree's image"),
        ([wrong_size], "does not fit its 96x72 image"),
    ]:
        with pytest.raises(InputError, match=cause):
            recognizer.teach(examples)
    with pytest.raises(InputError, match="only the default Type-I family"):
        tiny_recognizer.teach([scene])


def test_a_users_masks_overrule_the_models():
    scene, strip = Scene((40, 10)), lambda x0, x1: Mask.full(Box(x0, 0, x1, 10))
    cars = scene.add(strip(0, 30), "Car", "region", 0.9)
    cars.add(strip(0, 10), "Car", "instance", 0.9).remove()
    scene.attach(strip(25, 35), "dog", "instance")
    scene.requests.append(Request("regions", ("Car", "bus"), exhaustive=True))
    (example,) = examples_of(scene)
    assert example.regions == {"car": strip(10, 25), "dog": strip(25, 35)}
    assert example.mistakes == {"car": strip(0, 10)} and example.complete == {"car", "bus"}


def test_what_a_correction_cut_away_is_not_taught_as_the_label():
    scene, strip = Scene((40, 10)), lambda x0, x1: Mask.full(Box(x0, 0, x1, 10))
    car = scene.add(strip(0, 30), "car", "region", 0.9).add(strip(0, 10), "car", "instance", 0.9, origin="user")
    car.prompt = Prompt(include=((5, 5),), exclude=((20, 5),))
    (example,) = examples_of(scene)
    assert example.regions == {"car": strip(0, 10)} and example.doubtful == strip(0, 30) and not example.mistakes


def test_without_others_an_absent_untaught_label_does_not_take_the_rest(recognizer):
    labels, scene = ["person", "flag", "wall"], recognizer.open(installed_photo("astronaut.png"))
    scene.decompose(labels)
    scenes = [each.open(installed_photo("coffee.png")) for each in (recognizer, recognizer.teach([scene] * 3))]
    for each in scenes:
        each.decompose([*labels, "giraffe"], others=False)
    before, after = (sum(node.area for node in each.find("giraffe")) / each.area for each in scenes)
    assert after < before + 0.1 and not scenes[1].others.any()


def test_the_solution_is_ridge_regression_on_what_the_text_leaves():
    from sklearn.linear_model import Ridge

    rng = np.random.default_rng(0)
    features, text = np.column_stack([rng.normal(size=(50, 3)), np.ones(50)]), rng.random(50)
    truth = np.ones(50)  # a label that is everywhere is not rare
    lessons = Lessons().extended(
        {((), frozenset("a")): features.T @ features}, {("a",): Sums(truth @ features, text @ features, 1, 50, 50)}
    )
    expected = Ridge(RIDGE, fit_intercept=False).fit(features, truth - text).coef_
    np.testing.assert_allclose(lessons.correction((), "A")[0], expected, atol=1e-6)


def test_stored_lessons_open_and_a_newer_version_is_named(tmp_path):
    sample = Path(__file__).with_name("samples") / "lessons.npz"
    weights, trust = Lessons.read(sample, "sample").correction(("car",), "wheel")
    assert weights.tolist() == [0.5, -0.25] and trust == 1
    np.savez(tmp_path / "new.npz", header=json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="version 2 is newer"):
        Lessons.read(tmp_path / "new.npz", "sample")
