import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from tests.labelled import STREET, box, outline, random_tree, save_trees, stuff, thing, tree
from tests.shapes import bitmaps, disc
from virreq_sdk import InputError, Knowledge, Scene
from virreq_sdk.cli import run
from virreq_sdk.evaluation import Protocol, evaluate
from virreq_sdk.evaluation.protocol import click
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.writers import write_dataset
from virreq_sdk.masks import Mask
from virreq_sdk.metrics import Scorer

PORTRAIT = Knowledge(things="person[head[hair, face], torso], helmet", stuff="wall, flag")


def test_a_click_spreads_from_the_centre_with_gamma():
    mask, random = Mask.of(np.ones((21, 41), bool), 100, 50), np.random.default_rng(0)
    spreads = [{click(mask, gamma, random) for _ in range(600)} for gamma in (0, 0.5, 1)]
    assert spreads[0] == {(120, 60)}
    bounds = [(*np.min(list(points), axis=0), *np.max(list(points), axis=0)) for points in spreads[1:]]
    assert bounds == [(110, 55, 130, 65), (100, 50, 140, 70)]


def test_the_centre_of_a_ring_is_clicked_though_it_is_off_the_mask():
    ring = Mask.of(disc((41, 41), 20, 20, 20) & ~disc((41, 41), 20, 20, 10))
    assert click(ring, 0, np.random.default_rng(0)) == (20, 20)


@given(bitmaps().filter(np.any), st.floats(0, 1))
def test_a_click_lies_in_the_box_and_at_gamma_1_on_the_mask(pixels, gamma):
    mask, random = Mask.of(pixels, 3, 5), np.random.default_rng(0)
    assert mask.box.holds(click(mask, gamma, random)) and mask.holds(click(mask, 1, random))


@pytest.fixture
def saved(tmp_path):
    truths, predictions = ([random_tree(seed, jitter) for seed in range(6)] for jitter in (0, 1))
    scorer = Scorer(STREET)
    own = [scorer.add(*pair) for pair in zip(truths, predictions, strict=True)]
    save_trees(tmp_path / "truth", truths)
    for number, prediction in enumerate(predictions):
        prediction.save(tmp_path / "predictions" / (f"{number}.jpg.json" if number % 2 else f"{number}.json"))
    return ["eval", str(tmp_path / "truth"), "--predictions", str(tmp_path / "predictions")], scorer.scores(), own


def test_saved_trees_are_scored(saved, capsys):
    command, expected, _ = saved
    assert run([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    for name in ("hpq", "pq", "part_pq", "ap"):
        assert 1 < printed[name] < 99 and printed[name] == pytest.approx(getattr(expected, name))
    assert printed["images"] == 6 and printed["settings"]["gate"] == "mask"

    assert run([*command, "--limit", "2", "--gate", "score"]) == 0
    table = capsys.readouterr().out
    assert table.split()[:3] == ["Class", "Segments", "HPQ"] and "2 images, score gate" in table


def test_the_page_shows_the_worst_images_first(saved, tmp_path):
    command, _, own = saved
    assert run([*command, "--html", str(tmp_path / "page.html"), "--worst", "2"]) == 0
    page = (tmp_path / "page.html").read_text()
    titles = [part.split(":")[0] for part in page.split("<h3>")[1:]]
    assert titles == [str(n) for n in np.argsort(own, kind="stable")[:2]] and page.count("data:image/jpeg") == 4


def test_labels_stay_text_on_the_page(tmp_path):
    label = "<script>alert(1)</script>"
    folder = save_trees(tmp_path / "set", [tree(stuff(label, box(0, 0, 8, 8)))])
    assert run(["eval", str(folder), "--predictions", str(folder), "--html", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gamma", "0"], "scored as they are"),
        (["--gamma", "2"], "between 0 and 1"),
        (["--bundle", "b"], "not both"),
        (["--html", "0.json"], "must end in .html"),
    ],
)
def test_bad_options(options, message, saved, capsys):
    assert run([*saved[0], *options]) == 1
    assert message in capsys.readouterr().err


def test_no_image_is_skipped_and_no_label_is_dropped_silently(saved, tmp_path):
    dataset, folder = open_dataset(tmp_path / "truth"), tmp_path / "predictions"
    tree(thing("Car", box(0, 0, 8, 8))).save(folder / "2.json")
    with pytest.warns(UserWarning, match="lacks them: Car"):
        evaluate(dataset, folder)
    with pytest.raises(InputError, match="none of the dataset's classes"):
        evaluate(dataset, folder, knowledge=Knowledge("Car, dog"))
    Scene((8, 8)).save(folder / "2.json")
    with pytest.raises(InputError, match=r"2.json: the prediction is 8x8"):
        evaluate(dataset, folder)
    (folder / "2.json").unlink()
    with pytest.raises(InputError, match=r"no trees for 2.jpg"):
        evaluate(dataset, folder)


@pytest.fixture(scope="module")
def portrait(recognizer, tmp_path_factory):
    """A dataset whose truth is the default bundle's own parse of a photograph."""
    folder = tmp_path_factory.mktemp("portrait")
    Image.fromarray(data.astronaut()).save(folder / "astronaut.png")
    scene = recognizer.parse(folder / "astronaut.png", PORTRAIT)
    assert scene.find("person/head", "instance")
    scene.save(folder / "astronaut.json")
    PORTRAIT.save(folder / "knowledge.yaml")
    return folder


def predicted(recognizer, folder, knowledge=PORTRAIT, **protocol):
    evaluation = evaluate(open_dataset(folder), recognizer, knowledge=knowledge, protocol=Protocol(**protocol))
    return evaluation.scores, evaluation.worst[0].prediction


def test_non_probing_is_parse(portrait, capsys):
    assert run(["eval", str(portrait), "--knowledge", str(portrait / "knowledge.yaml"), "--device=cpu", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [printed[name] for name in ("hpq", "pq", "part_pq", "ap")] == pytest.approx([100] * 4)


def test_probing_is_seeded_and_the_paper_cuts_instances_to_their_region(recognizer, portrait):
    flat = Knowledge(things="person, helmet", stuff="wall, flag")
    first, again = (predicted(recognizer, portrait, flat, gamma=1, seed=1, strict=True)[1] for _ in range(2))
    assert outline(first) == outline(again) and first.find("person", "instance")
    regions = recognizer.open(portrait / "astronaut.png").decompose(["person", "helmet", "wall", "flag"])
    assert {region.label: region.shape for region in first.children} == {k: v.shape for k, v in regions.items()}


def test_probing_from_true_regions_reaches_the_parts(recognizer, portrait):
    scores, scene = predicted(recognizer, portrait, gamma=0, given="regions")
    assert scores.miou[1] == 100 and scene.find("person/head", "instance")


def test_from_true_instances_only_parts_can_be_wrong(recognizer, portrait):
    scores, _ = predicted(recognizer, portrait, Knowledge(things="person[head, torso]"), given="instances")
    assert (scores.pq, scores.ap) == (100, pytest.approx(100)) and scores.miou[2] > 50


def test_label_images_have_no_instances_to_click_and_their_regions_get_the_parts(recognizer, portrait, tmp_path):
    write_dataset(open_dataset(portrait), "labels", tmp_path)
    with pytest.raises(InputError, match="no instances"):
        predicted(recognizer, tmp_path, gamma=0)
    scores, scene = predicted(recognizer, tmp_path, Knowledge("person[head, torso]"), given="regions")
    assert (scores.pq, scores.ap) == (100, None)
    assert scene.find("person/head") and not scene.find("person", "instance")
