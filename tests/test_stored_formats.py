"""Files that version 1 of each format wrote still open, and a newer version is named. The samples never change.

The tree, the knowledge base and the lessons have theirs in test_tree.py, test_knowledge.py and test_teaching.py.
"""

import copy
import functools
import hashlib
import json
import lzma
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

from tests.bundles import load_untrained
from tests.shapes import ODD_VALUES, iou, noise, rectangle, snapshot, with_one_change
from virreq_sdk import BundleError, InputError, Knowledge, Recognizer, VirreqError
from virreq_sdk.backends import cpu
from virreq_sdk.bundle import MANIFEST, Bundle
from virreq_sdk.images import Photo
from virreq_sdk.teaching.storage import read_lessons
from virreq_sdk.texts import Texts, unit
from virreq_training.checkpoint import Checkpoint

SAMPLES = Path(__file__).with_name("samples")


def linked_copy(bundle, folder, manifest):
    shutil.copytree(bundle, folder, copy_function=os.link, ignore=shutil.ignore_patterns(MANIFEST))
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return folder


def answers(recognizer):
    scene = recognizer.open(noise(96, 64))
    scene.decompose(["car", "road"], others=False)
    scene.probe((40, 30), "car")
    return snapshot(scene)


def test_the_stored_manifest_runs_its_graphs(tiny_bundle, tiny_recognizer, tmp_path):
    stored, fresh = (json.loads((folder / MANIFEST).read_text()) for folder in (SAMPLES, tiny_bundle))
    # Only the hashes, and the name that holds one, differ from export to export.
    stored["files"] = fresh["files"]
    for name, encoder in stored["text_encoders"].items():
        encoder["embeddings"] = fresh["text_encoders"][name]["embeddings"]
    assert answers(load_untrained(linked_copy(tiny_bundle, tmp_path / "bundle", stored))) == answers(tiny_recognizer)


def test_a_default_bundle_of_version_1_answers_and_is_taught(recognizer, monkeypatch):
    """It was made from CLIP, whose vectors are 512 wide, and its settings state no `phrases` and no `finer`."""
    bundle, embed, seen = Bundle(recognizer.bundle.folder), Texts.embed, {"prompts": set()}
    settings = bundle.manifest.type1.settings
    del settings["phrases"], settings["finer"], settings["typical"][512:]

    class Narrow(cpu.CpuBackend):
        def run(self, name, /, **inputs):
            seen.update(inputs)
            return {key: unit(each[..., :512]) for key, each in recognizer.backend.run(name, **inputs).items()}

    def narrow_embed(_, prompts):
        seen["prompts"].update(prompts)
        stored = [each.replace(" on a ", " of a ") for each in prompts]  # which spares the text graph
        return unit(embed(recognizer.type1.texts, stored)[:, :512])

    monkeypatch.setattr(Texts, "embed", narrow_embed)
    old, image, box = Recognizer(Narrow(bundle)), noise(96, 96) // 4, rectangle((96, 96), 20, 30, 70, 80)
    image[box] = 255, 0, 0
    scene = old.open(image)
    assert scene.attach(box, "car", "instance").decompose(["wheel"], others=False)["wheel"].area == box.sum()
    assert seen["dino_pixels"].shape[0] // 14 == round(1.4 * (seen["clip_pixels"].shape[0] // 16))
    assert {"wheel of a car", "wheel on a car"} <= seen["prompts"] and "car wheel" not in seen["prompts"]

    example = old.open(image)
    example.attach(box, "zorp")
    assert iou(old.teach([example]).open(image).decompose(["zorp"])["zorp"].mask, box) > 0.8


def test_a_newer_manifest_is_named_whatever_else_it_holds(tmp_path):
    (tmp_path / MANIFEST).write_text('{"format_version": 99, "graphs": "elsewhere"}')
    with pytest.raises(BundleError, match="version 99, newer than this virreq reads: upgrade"):
        Bundle(tmp_path)


@pytest.mark.parametrize("family", ["segformer", "condinst"])
def test_the_stored_checkpoints_open(family, tmp_path):
    """Each tensor is filled with the length of its name, so the files pack into a few kilobytes."""
    data, path = lzma.decompress((SAMPLES / f"{family}.safetensors.xz").read_bytes()), tmp_path / "checkpoint"
    path.write_bytes(data)
    loaded = Checkpoint.load(path, family)
    assert (loaded.knowledge, loaded.trained, loaded.weights[0].licence) == (
        Knowledge("car[door*]", "café"),
        False,
        "CC0",
    )
    assert all((tensor == len(name)).all() for name, tensor in loaded.network.state_dict().items())

    path.write_bytes(data.replace(rb"\"format_version\":1", rb"\"format_version\":9", 1))
    with pytest.raises(InputError, match="version 9, newer than this virreq reads: upgrade"):
        Checkpoint.load(path)


def test_a_file_that_is_no_graph_or_the_wrong_one_gets_one_line(tiny_bundle, tmp_path):
    for number, (file, cause) in enumerate([("tokenizer.json", "cannot be loaded"), ("scores.fp32.onnx", "failed")]):
        manifest = json.loads((tiny_bundle / MANIFEST).read_text())
        manifest["graphs"]["segformer.image"]["variants"]["int8"] = next(tiny_bundle.glob(f"*.{file}")).name
        with pytest.raises(BundleError, match=rf"the graph segformer\.image of .* {cause}"):
            answers(load_untrained(linked_copy(tiny_bundle, tmp_path / str(number), manifest)))


@pytest.mark.parametrize("length", [0, 600])
def test_lessons_that_were_cut_short_get_one_line(length, recognizer, tmp_path):
    data, manifest = (SAMPLES / "lessons.npz").read_bytes()[:length], recognizer.bundle.manifest.model_copy(deep=True)
    (tmp_path / "lessons.npz").write_bytes(data)
    manifest.lessons, manifest.files["lessons.npz"] = "lessons.npz", hashlib.sha256(data).hexdigest()
    manifest.save(tmp_path)
    with pytest.raises(BundleError, match=r"the lessons .* cannot be used"):
        read_lessons(Bundle(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_opens(encoding, tmp_path):
    (tmp_path / MANIFEST).write_text((SAMPLES / MANIFEST).read_text(), encoding, newline="\r\n")
    assert Bundle(tmp_path).manifest == Bundle(SAMPLES).manifest


def test_a_manifest_with_any_value_changed_answers_or_is_refused(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "CpuGraph", functools.cache(cpu.CpuGraph))
    manifest = json.loads((tiny_bundle / MANIFEST).read_text())
    folder = linked_copy(tiny_bundle, tmp_path / "bundle", manifest)

    @given(with_one_change(manifest))
    def check(changed):
        (folder / MANIFEST).write_text(json.dumps(changed))
        with suppress(VirreqError):
            assert len(answers(load_untrained(folder))) > 1

    check()


@pytest.mark.parametrize("family", ["type1", "refiner"])
def test_odd_settings_of_san_and_the_refiner_answer_or_are_refused(family, san_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "CpuGraph", functools.cache(cpu.CpuGraph))
    manifest = json.loads((san_bundle / MANIFEST).read_text())
    folder = linked_copy(san_bundle, tmp_path / "bundle", manifest)
    assert len(answers(load_untrained(folder))) > 1

    @given(with_one_change(manifest[family]["settings"]))
    def check(changed):
        (folder / MANIFEST).write_text(json.dumps(manifest | {family: manifest[family] | {"settings": changed}}))
        with suppress(VirreqError):
            assert len(answers(load_untrained(folder))) > 1

    check()


def each_with_one_change(data):
    """Every copy in which one value is missing or odd. A list's first item stands for all, as most are weights."""
    if isinstance(data, (dict, list)):
        for key in list(data) if isinstance(data, dict) else range(min(1, len(data))):
            for value in (..., *ODD_VALUES, *each_with_one_change(data[key])):
                changed = copy.copy(data)
                changed[key] = value
                if value is ...:
                    del changed[key]
                yield changed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # huge weights overflow
@pytest.mark.parametrize("family", ["type1", "type2"])
def test_odd_settings_of_the_default_families_answer_or_are_refused(family, recognizer, monkeypatch):
    bundle, outputs, car = Bundle(recognizer.bundle.folder), {}, recognizer.type1.texts.embed(["car"])
    bundle.manifest.text_encoders[bundle.manifest.type1.text_encoder].embeddings = None
    monkeypatch.setattr(
        Texts, "embed", lambda _, prompts: unit(car + noise(car.size, len(prompts))[..., 0] / np.float32(1e4))
    )

    class Repeating(cpu.CpuBackend):
        def run(self, name, /, **inputs):
            if (key := (name, *(each.shape for each in inputs.values()))) not in outputs:
                outputs[key] = recognizer.backend.run(name, **inputs)
            return outputs[key]

    def ask():
        opened, image = Recognizer(Repeating(bundle), "fast"), noise(32, 32)
        assert getattr(opened, family).settings  # most changes are refused here, before any work
        scene = opened.open(image)
        if family == "type2":
            return scene.probe((9, 9)), scene.probe((20, 20), "car")
        whole = scene.attach(scene.mask, "car", "instance")
        opened.type1.teachable(opened.type1.encode(photo := Photo.open(image), photo.box))
        return [node.decompose(["wheel"], others) for node in (whole, scene) for others in (True, False)]

    assert any(ask())
    entry = getattr(bundle.manifest, family)
    for changed in each_with_one_change(entry.settings):
        entry.settings = changed
        with suppress(VirreqError):
            ask()


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("templates", [], "templates: List should have at least 1"),
        ("embeddings", "segformer.scores.fp32.onnx", "holds no embeddings"),
        ("tokenizer", "segformer.scores.fp32.onnx", "is no tokenizer"),
    ],
)
def test_a_text_encoder_that_cannot_work_is_named(key, value, cause, tiny_bundle, tmp_path):
    manifest = json.loads((tiny_bundle / MANIFEST).read_text())
    manifest["text_encoders"]["clip-vit-b-32"][key] = value
    with pytest.raises(BundleError, match=cause):
        load_untrained(linked_copy(tiny_bundle, tmp_path / "bundle", manifest)).open(noise(9, 9)).decompose(["okapi"])
