"""Both networks learn, are exported and score through the SDK. That bundle then teaches a student."""

import itertools
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.shapes import iou
from tests.training.playground import CONDINST, PLAYGROUND, SEGFORMER, save_config, save_playground
from virreq_export.distill.labelling import label
from virreq_export.sources import ExportedFamily
from virreq_export.writer import write_bundle
from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import run
from virreq_sdk.evaluation import Protocol, evaluate
from virreq_training import loop
from virreq_training.boundaries import boundary_iou


@pytest.fixture(scope="module")
def folder(playground_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    PLAYGROUND.save(folder / "knowledge.yaml")
    for name, network, steps in (("type1", SEGFORMER, 150), ("type2", CONDINST, 300)):
        config = save_config(folder / f"{name}.yaml", network, steps=steps, knowledge=str(folder / "knowledge.yaml"))
        assert run(["train", str(config), "--data", str(playground_folder), "--out", str(folder / name)]) == 0
    checkpoints = [f"--{name}={folder / name / loop.CHECKPOINT}" for name in ("type1", "type2")]
    photo = str(playground_folder / "0.png")
    assert run(["export", *checkpoints, "--calibrate", photo, "--out", str(folder / "bundle")]) == 0
    return folder


@pytest.fixture(scope="module")
def learnt(folder):
    return Recognizer.load(folder / "bundle", device="cpu")


def test_one_bundle_answers_both_levels_and_finds_the_instances(learnt, unseen):
    scores = evaluate(unseen, learnt).scores
    assert scores.miou[1] > 85 and scores.miou[2] > 70
    assert scores.pq > 80 and scores.ap > 60


def test_a_click_anywhere_on_an_instance_finds_it(learnt, unseen):
    assert evaluate(unseen, learnt, protocol=Protocol(gamma=1)).scores.pq > 80


def test_a_refiner_sharpens_the_instances_of_clicks_and_of_parse(learnt, san_bundle, unseen, tmp_path):
    plain, other = learnt.bundle, Bundle(san_bundle)
    families = (partial(ExportedFamily, plain, entry) for entry in plain.manifest.families)
    write_bundle(tmp_path, *families, refiner=partial(ExportedFamily, other, other.manifest.refiner))
    refined = Recognizer.load(tmp_path, device="cpu")
    assert refined.identity != learnt.identity

    def outlines(recognizer):
        clicked, parsed = [], []
        for truth in unseen:
            scene = recognizer.parse(truth.photo, PLAYGROUND)
            for true in (node for node in truth.walk() if node.kind == "instance"):
                found = [boundary_iou(n.shape, true.shape, truth.box) for n in scene.walk() if n.kind == "instance"]
                parsed.append(max(found, default=0))
                click = scene.probe(np.add(true.box[:2], true.box[2:]) / 2, true.label)
                clicked.append(boundary_iou(click.shape, true.shape, truth.box))
                click.discard()
        return np.mean([clicked, parsed], axis=1)

    assert (outlines(refined) > np.maximum(outlines(learnt) + 0.1, 0.8)).all()


def test_a_synonym_is_learnt_too(learnt, unseen):
    ball = next(ball for scene in unseen for ball in scene.find("ball"))
    learnt.adopt(ball.scene)
    [true] = ball.find("spot")
    assert iou(ball.decompose(["dot"])["dot"].mask, true.mask) > 0.7


@pytest.mark.parametrize(
    ("name", "losses", "figure"),
    [
        ("type1", ["level 1", "level 2"], "mIoU level 2"),
        ("type2", ["class", "box", "centreness", "mask"], "click IoU gamma 1"),
    ],
)
def test_tensorboard_has_falling_losses_and_the_validation(folder, name, losses, figure):
    events = EventAccumulator(str(folder / name / "tensorboard")).Reload()
    for loss in losses:
        values = [event.value for event in events.Scalars(f"loss/{loss}")]
        assert sum(values[-10:]) < sum(values[:10])
    assert events.Scalars(f"validation/{figure}")[-1].value > 70


def correct(recognizer, photo, tree):
    with recognizer.parse(photo, PLAYGROUND) as scene:
        scene.find("sky")[0].remove()
        scene.save(tree)
    return tree


def test_labelling_keeps_corrected_trees_and_reuses_its_own(learnt, tmp_path, capsys):
    photos = save_playground(tmp_path / "photos", range(5), trees=False)
    (photos / "broken.jpg").write_bytes(b"not an image")
    (photos / "4.json").write_text('{"camera": "another program wrote this"}')
    own, given = tmp_path / "own", tmp_path / "given"
    places = [photos / "0.json", given / "1.png.json", own / "2.png.json"]
    kept = {correct(learnt, photos / f"{n}.png", tree): tree.read_bytes() for n, tree in enumerate(places)}
    learnt.parse(photos / "3.png", PLAYGROUND).save(photos / "3.png.json")  # nobody has touched this one
    files = {path.relative_to(photos): path for path in sorted(photos.iterdir()) if path.suffix != ".json"}

    def labelled_at(knowledge):
        corrected, labelled = label(files, knowledge, learnt, own, given, print)
        assert [sample.annotation for sample in corrected.samples] == places
        assert [sample.annotation for sample in labelled.samples] == [own / "3.png.json", own / "4.png.json"]
        return [sample.annotation.stat().st_ino for sample in labelled.samples], labelled.knowledge

    assert labelled_at(PLAYGROUND) == labelled_at(PLAYGROUND)
    assert "broken.jpg" in capsys.readouterr().err
    assert labelled_at(Knowledge(stuff="sky"))[1] == Knowledge(stuff="sky")
    assert all(tree.read_bytes() == content for tree, content in kept.items())


@pytest.fixture
def distill(folder, tmp_path, monkeypatch, capsys):
    """A step takes one second of this clock, on any machine."""
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=itertools.count().__next__))

    def command(photos, *options):
        configs = [f"--{name}-config={folder / name}.yaml" for name in ("type1", "type2")]
        arguments = [str(photos), f"--teacher={folder / 'bundle'}", f"--out={tmp_path / 'student'}", "--device=cpu"]
        return run(["distill", *arguments, *configs, *options]), *capsys.readouterr()

    return command


def test_a_student_learns_from_photographs_and_a_few_corrected_trees(distill, folder, unseen, tmp_path):
    photos = save_playground(tmp_path / "photos", range(200, 236), trees=False)
    save_playground(photos, range(240, 244))
    status, out, _ = distill(photos, f"--knowledge={folder / 'knowledge.yaml'}", "--minutes=7", "--json")
    assert status == 0
    result = json.loads(out)
    assert (result["trained_on"], result["held_back"], result["corrected"]) == (35, 5, 4)
    rows = {row["measure"]: row for row in result["rows"]}
    assert min(rows["mIoU level 1 against corrected trees"][who] for who in ("teacher", "student")) > 75
    assert rows["mIoU level 1 against the teacher"]["student"] > 75
    assert rows["ms a photograph"]["student"] > 0
    scores = evaluate(unseen, Recognizer.load(result["bundle"], device="cpu")).scores
    assert scores.miou[1] > 80 and scores.pq > 70


def test_without_things_the_student_keeps_the_teachers_clicks(distill, learnt, tmp_path):
    photos = save_playground(tmp_path / "photos", range(200, 206), trees=False)
    status, out, _ = distill(photos, "--stuff=sky, grass", "--minutes=0.5")
    assert status == 0 and "mIoU level 1 against the teacher" in out
    assert [path.name for path in tmp_path.glob("student-work/run-*/*")] == ["segformer"]
    clicks = [
        each.open(photos / "200.png").probe((32, 48), "ball")
        for each in (learnt, Recognizer.load(tmp_path / "student", device="cpu"))
    ]
    assert clicks[0].shape == clicks[1].shape


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--minutes=0", "above 0"),
        ("--minutes=nan", "above 0"),
        ("--trees=nowhere", "not a folder"),
        ("--out=photos", "already exists"),
        ("--work=student/work", "inside the bundle"),
        ("--type1-config=laptop-condinst", "segformer is needed"),
        ("--minutes=1", "too few photographs"),
    ],
)
def test_distill_refuses_before_it_trains(distill, tmp_path, monkeypatch, option, cause):
    monkeypatch.chdir(tmp_path)
    status, _, err = distill(save_playground(tmp_path / "photos", [0], trees=False), "--stuff=sky", option)
    assert status == 1 and cause in err
    assert not list(tmp_path.glob("student-work/run-*")) and not (tmp_path / "student").exists()
