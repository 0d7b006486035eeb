"""An adapter adds a label to a trained network, from a few examples among the old images."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.bundles import load_untrained
from tests.shapes import iou
from tests.training.playground import SAN, SEGFORMER, save_config
from virreq_export.checkpoints import checkpoint_source
from virreq_export.sources import ExportedFamily
from virreq_export.writer import write_bundle
from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import run
from virreq_sdk.geometry import Box
from virreq_training.augment import View
from virreq_training.checkpoint import Checkpoint
from virreq_training.data import open_material
from virreq_training.loop import CHECKPOINT, task_of
from virreq_training.recipe import Recipe

OLD, NEW = {"without": ["crate"]}, {"shots": 20, "repeat": 2}


def train(folder, dataset, network, start=None, **settings):
    if start:
        settings["start"] = {"weights": str(start / CHECKPOINT), "layout": "checkpoint"}
    config = save_config(folder.with_suffix(".yaml"), network, **settings)
    assert run(["train", str(config), f"--data={dataset}", f"--out={folder}"]) == 0
    return folder


def changed(before, after):
    old, new = (safetensors.torch.load_file(folder / CHECKPOINT) for folder in (before, after))
    return {name for name in new if name not in old or not torch.equal(old[name], new[name])}


@pytest.fixture(scope="module")
def runs(playground_folder, tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("few-shot"), SEGFORMER | {"channels": 32}
    old = train(folder / "old", playground_folder, network, data=[OLD], steps=100)
    settings = {"data": [OLD, NEW], "steps": 120, "optimiser": {"rate": 0.03, "head_factor": 1}}
    return old, train(folder / "new", playground_folder, network | {"adapter": {"reduction": 2}}, old, **settings)


def test_only_the_adapter_trains(runs):
    assert changed(*runs) == {"adapter.down.weight", "adapter.up.weight"}


def test_an_adapter_goes_on_san_too(playground_runs, playground_folder, tmp_path):
    old, settings = playground_runs / "san", SAN | {"network": SAN["network"] | {"adapter": {}}, "held_back": 0}
    one, two = (train(tmp_path / f"{n}", playground_folder, start=old, **settings | {"steps": n}) for n in (1, 2))
    assert changed(old, one) == changed(one, two) == {"adapter.down.weight", "adapter.up.weight"}


def test_the_network_under_an_adapter_must_be_the_trained_one(runs, playground_folder, tmp_path, capsys):
    config, out = str(runs[1].with_suffix(".yaml")), f"--out={tmp_path / 'run'}"
    assert run(["train", config, f"--data={playground_folder}", out, "--set=network.stride=8"]) == 1
    assert "was trained with network.stride=4" in capsys.readouterr().err


def test_a_checkpoint_mentions_an_adapter_only_if_it_has_one(runs):
    for folder, mentioned in zip(runs, (False, True), strict=True):
        with safetensors.safe_open(folder / CHECKPOINT, "pt") as file:
            assert ("adapter" in json.loads(file.metadata()["virreq"])["config"]) == mentioned


def test_the_bundle_finds_the_new_label_and_keeps_the_old_ones(runs, tiny_bundle, playground_folder, unseen, tmp_path):
    old, new = (Checkpoint.load(folder / CHECKPOINT) for folder in runs)
    assert ["crate" in str(each.knowledge.to_dict()) for each in (old, new)] == [False, True]
    tiny = Bundle(tiny_bundle)
    source = checkpoint_source(new, [unseen[0].photo])
    write_bundle(tmp_path, lambda: source, partial(ExportedFamily, tiny, tiny.manifest.type2))
    recognizer, scores = load_untrained(tmp_path), {label: [] for label in ("crate", "ball", "sky", "grass")}
    texts, before = torch.tensor(recognizer.type1.texts.embed(list(scores))), []
    for truth in unseen:
        regions = recognizer.open(truth.photo).decompose(list(scores))
        logits = old.network(torch.tensor(truth.photo.pixels).permute(2, 0, 1)[None].float(), texts)
        for true in truth.children:
            scores[true.label].append(iou(regions[true.label].mask, true.mask) if true.label in regions else 0)
            if true.label == "crate":
                before.append(iou(logits[0].argmax(0).numpy() == 1, true.mask[2::4, 2::4]))
    assert np.mean(before) < 0.3
    assert min(map(np.mean, scores.values())) > 0.75


def test_the_new_images_repeat_among_old_ones_that_teach_nothing_of_the_new_label(playground_folder, tmp_path):
    recipe = Recipe.load(save_config(tmp_path / "c.yaml", SEGFORMER, data=[OLD, {"shots": 5, "repeat": 3}]))
    material = open_material(recipe, playground_folder)
    old, new = (Counter(each for each in material.training if bool(each.without) == kind) for kind in (True, False))
    assert (list(old.values()), list(new.values())) == ([1] * 36, [3] * 5)
    assert all(each.read().find("crate") for each in new)
    assert not {each.key for each in material.validation} & {each.key for each in material.training}

    task, view = task_of(recipe, material), View((128, 96), (128, 96), Box(0, 0, 128, 96), False, Box(0, 0, 128, 96))
    crate, shot = 1 + task.lexicon.number("crate"), next(iter(new))
    for example, taught in ((shot, True), (next(each for each in old if each.index == shot.index), False)):
        targets = task.targets(example.read(), view, np.random.default_rng(0))
        assert (targets.rivals[:, crate].any(), crate in targets.answers) == (taught, taught)


def test_too_few_examples_are_reported(playground_folder, tmp_path):
    data = [{"without": ["Ball/Spot"]}, {"shots": 99}]
    with pytest.warns(UserWarning, match=r"fewer than 99 images: ball/spot has \d\d"):
        open_material(Recipe.load(save_config(tmp_path / "c.yaml", SEGFORMER, data=data)), playground_folder)
