"""`virreq export`, the parity gate and the int8 variant of convolutions."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn

from tests.bundles import load_untrained
from virreq_export import checkpoints, segformer_graphs
from virreq_export.parity import relative_error
from virreq_export.photos import calibration_photos, parity_photos
from virreq_export.sources import FamilySource, GraphSource, fixed
from virreq_export.untrained import named_config, untrained
from virreq_export.writer import write_bundle, write_graph
from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.backends.cpu import CpuGraph
from virreq_sdk.bundle import Bundle, FamilyEntry
from virreq_sdk.cli import run
from virreq_sdk.demo import installed_photo
from virreq_sdk.errors import BundleError
from virreq_sdk.sizing import Sizing
from virreq_training.importers import import_encoder
from virreq_training.segformer import SegFormerConfig


def test_the_tiny_bundle_has_three_precisions_and_says_that_it_is_untrained(tiny_bundle):
    graphs = Bundle(tiny_bundle).manifest.graphs
    assert set(graphs["segformer.image"].variants) == set(graphs["condinst.image"].variants) == {"fp32", "fp16", "int8"}
    with pytest.warns(UserWarning, match="UNTRAINED"):
        assert Recognizer.load(tiny_bundle, device="cpu").open(np.zeros((8, 8, 3), np.uint8)).untrained


@pytest.mark.parametrize("graph", ["segformer.image", "condinst.image"])
def test_int8_sums_cannot_saturate_without_vnni(tiny_bundle, graph):
    model = onnx.load(Bundle(tiny_bundle).graph_file(graph, "int8"))
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    weights = [constants[node.input[3]] for node in model.graph.node if node.op_type == "QLinearConv"]
    assert {weight.dtype for weight in weights} == {np.dtype(np.int8)}
    assert 2 * 255 * max(int(np.abs(weight).max()) for weight in weights) < 2**15


@pytest.mark.parametrize("graph", ["segformer.image", "condinst.image"])
def test_fp16_holds_in_real_half_arithmetic(tiny_bundle, graph):
    bundle = Bundle(tiny_bundle)
    half, full = ReferenceEvaluator(str(bundle.graph_file(graph, "fp16"))), CpuGraph(bundle.graph_file(graph, "fp32"))
    for pixels in (
        *(np.full((64, 64, 3), shade, np.uint8) for shade in (0, 255)),
        parity_photos()[0].resized((64, 64)),
    ):
        for found, expected in zip(half.run(None, {"pixels": pixels}), full({"pixels": pixels}).values(), strict=True):
            assert 0 < relative_error(found, expected) < 0.01


def test_an_imagenet_encoder_passes_the_gate_in_int8(tmp_path):
    sizing = Sizing(short_side=192, long_side=288)
    network = untrained(SegFormerConfig(encoder="resnet18", decoder_width=32, stride=8, sizing=sizing)).network
    import_encoder(network, "timm/resnet18.a1_in1k")
    entry = write_graph(segformer_graphs.graphs(network, calibration_photos())[0], tmp_path)
    operators = [node.op_type for node in onnx.load(tmp_path / entry.variants["int8"]).graph.node]
    assert operators.count("QLinearConv") > 1  # the decoder's, and some of the encoder's
    assert CpuGraph(tmp_path / entry.variants["int8"])({"pixels": np.zeros((64, 96, 3), np.uint8)})[
        "lengths"
    ].shape == (96,)


class Double(nn.Module):
    def forward(self, x):
        return (2 * x,)


@pytest.mark.parametrize("factor", [3, np.nan])
def test_a_variant_that_disagrees_leaves_no_bundle(tmp_path, factor):
    def spoil(model, calibration):
        [constant] = model.graph.initializer
        constant.CopyFrom(numpy_helper.from_array(np.array(factor, np.float32), constant.name))
        return model

    graph = GraphSource(
        "toy.double", Double(), {"x": fixed(2)}, ["y"], [{"x": np.ones(2, np.float32)}], {"int8": spoil}
    )
    source = FamilySource(FamilyEntry(family="toy"), [graph])
    with pytest.raises(BundleError, match=r"int8 graph toy\.double disagrees"):
        write_bundle(tmp_path / "out", lambda: source, lambda: source)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "encoder"),
    [("segformer-b5", "mit_b5"), ("segformer-resnet18", "resnet18"), ("condinst-r101", "resnet101")],
)
def test_names_of_random_networks(name, encoder):
    assert named_config(name, name.split("-")[0]).encoder == encoder


def test_names_of_random_sans():
    configs = [named_config(name, ("segformer", "san")) for name in ("san", "san-144", "san-l14")]
    assert [(each.clip, each.width) for each in configs] == [
        ("ViT-B-16", 240),
        ("ViT-B-16", 144),
        ("ViT-L-14-336", 240),
    ]


def test_random_networks_are_seeded_and_leave_the_callers_seed_alone(tiny_checkpoints):
    network, state = tiny_checkpoints[1].network, torch.get_rng_state()
    torch.testing.assert_close(untrained(network.config).network.state_dict(), network.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def saved(tiny_checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replace(tiny_checkpoints[1], knowledge=Knowledge("okapi"), trained=True).save("instances.safetensors")
    torch.save({}, "old.pth")
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "mine.txt").touch()


def test_a_checkpoint_beside_the_default_family(saved, recognizer, capsys):
    photo = str(installed_photo("chelsea.png"))
    assert run(["export", "--type2", "instances.safetensors", "--out", "new", "--calibrate", photo, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["trained"]
    mixed, default = load_untrained("new"), recognizer.bundle.manifest
    manifest = mixed.bundle.manifest
    assert (manifest.type1, manifest.type2.family) == (default.type1, "condinst")
    assert not any(name.startswith("sam2") for name in manifest.files)
    assert mixed.embed(Knowledge("okapi")) == 0
    scene = mixed.open(parity_photos()[1].pixels)
    assert scene.probe((200, 150)).shape.holds((200, 150))
    assert "cat" in scene.decompose(["cat", "car"])


def test_the_default_bundle_is_the_cached_one(recognizer, capsys):
    assert run(["export", "default"]) == 0
    assert capsys.readouterr().out.strip() == str(recognizer.bundle.folder)


def test_int8_can_be_left_out(tiny_checkpoints):
    for checkpoint in tiny_checkpoints:
        assert list(checkpoints.checkpoint_source(checkpoint, int8=False).graphs[0].variants) == ["fp16"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "say what to export"),
        ("default --random segformer-b0+condinst-r50", "say what to export"),
        ("instances.safetensors", "--type1 or --type2"),
        ("--type2 instances.safetensors", "--out"),
        ("--type1 instances.safetensors --out new", "instances.safetensors cannot be used: it holds a condinst"),
        ("--type1 old.pth --out new", "old.pth cannot be used: it is a pickle"),
        ("--type2 instances.safetensors --out full", "already exists"),
        ("--random segformer-b0 --out new", "two networks"),
        ("--random condinst-r50+segformer-b0 --out new", "does not name a segformer"),
        ("--random san-huge+default --out new", "does not name a segformer or san"),
        ("--random san-100+default --out new", "multiple of the heads"),
        ("--refiner instances.safetensors --out new", "where a bpr one is needed"),
        ("--random segformer-b9+default --out new", "unknown encoder"),
    ],
)
def test_mistakes_get_one_line(saved, tmp_path, capsys, line, cause):
    before = sorted(tmp_path.rglob("*"))
    assert run(["export", *line.split()]) != 0
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
    assert sorted(tmp_path.rglob("*")) == before
