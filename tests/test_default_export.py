"""The default bundle's files, the layers and variants that they are made with, and its first build."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from virreq_export.cpu_variant import int8_transformer
from virreq_export.layers import attend, stretch
from virreq_export.parity import relative_error
from virreq_export.sources import GraphSource, fixed
from virreq_export.writer import write_graph
from virreq_sdk import BundleError, Knowledge, Recognizer
from virreq_sdk.backends.cpu import CpuBackend, CpuGraph
from virreq_sdk.demo import installed_photo
from virreq_sdk.images import Photo
from virreq_sdk.models.clip_dino import patch_grid


def test_portable_graphs_are_standard_opset_18(recognizer):
    for name in recognizer.bundle.manifest.graphs:
        model = onnx.load(recognizer.bundle.graph_file(name, "fp32"))
        assert {(opset.domain, opset.version) for opset in model.opset_import} == {("", 18)}
        assert not model.functions and {node.domain for node in model.graph.node} == {""}


@pytest.mark.parametrize("name", ["clip_dino.image", "sam2.encoder", "sam2.decoder", "siglip2-b-16.text"])
def test_int8_sums_cannot_saturate_without_vnni(recognizer, name):
    model = onnx.load(recognizer.bundle.graph_file(name, "int8"))
    weights = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.data_type == each.INT8]
    assert len(weights) > 20
    assert 2 * 255 * max(np.abs(each.astype(int)).max() for each in weights) <= np.iinfo(np.int16).max


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = torch.nn.LayerNorm(128), torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in "qkv")

    def forward(self, x):
        normed = self.norm(x)
        return (attend(*(layer(normed) for layer in self.qkv), heads=4),)


def test_the_gate_passes_a_fused_variant_and_refuses_a_wrong_one(tmp_path):
    torch.manual_seed(0)
    samples = [{"x": torch.randn(2, 20, 128).numpy()} for _ in range(2)]

    def spoiled(model, calibration):
        model = int8_transformer(model, calibration)
        (attention,) = (node for node in model.graph.node if node.op_type == "MultiHeadAttention")
        attention.input[1], attention.input[2] = attention.input[2], attention.input[1]
        return model

    variants = {"int8": int8_transformer, "fp16": spoiled}
    source = GraphSource("block", Block(), {"x": fixed(2, 20, 128)}, ["y"], samples[:1], variants, samples[1:])
    with pytest.raises(BundleError, match="fp16 graph block disagrees with PyTorch"):
        write_graph(source, tmp_path)
    operators = [node.op_type for node in onnx.load(tmp_path / "block.int8.onnx").graph.node]
    assert operators.count("MatMulIntegerToFloat") == 3 and "Softmax" not in operators


def int8_of(module, folder):
    """The graph's nodes, and its error on an input that it has not seen."""
    *samples, unseen = ({"x": torch.randn(50, 128).numpy()} for _ in range(3))
    variants = {"int8": int8_transformer}
    write_graph(GraphSource("layer", module, {"x": fixed(50, 128)}, ["y"], samples[:1], variants, samples[1:]), folder)
    (expected,), file = module(torch.tensor(unseen["x"])), folder / "layer.int8.onnx"
    return onnx.load(file).graph, relative_error(CpuGraph(file)(unseen)["y"], expected.detach().numpy())


class Wild(torch.nn.Module):
    """One hidden channel is a thousand times the others, and the next layer gives it a like say."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)
        self.first.weight.data[7] *= 1000
        self.second.weight.data[:, 7] /= 100

    def forward(self, x):
        return (self.second(self.first(x).relu()),)


def test_int8_keeps_a_wild_channel_in_float_and_the_rest_of_its_layer_in_int8(tmp_path):
    torch.manual_seed(0)
    graph, error = int8_of(Wild(), tmp_path)
    constants = {each.name: onnx.numpy_helper.to_array(each).tolist() for each in graph.initializer}
    assert [constants[node.input[1]] for node in graph.node if node.op_type == "Gather"] == [[7]]
    assert [node.op_type for node in graph.node].count("MatMulIntegerToFloat") == 2
    assert error < 0.03


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(128, 128)

    def forward(self, x):
        return (self.layer(self.layer(x[None]).relu())[0],)


def test_int8_lowers_both_uses_of_one_weight(tmp_path):
    torch.manual_seed(0)
    graph, error = int8_of(Twice(), tmp_path)
    assert "Transpose" in {node.op_type for node in onnx.load(tmp_path / "layer.fp32.onnx").graph.node}
    assert [node.op_type for node in graph.node if "MatMul" in node.op_type] == ["MatMulIntegerToFloat"] * 2
    assert error < 0.03


@pytest.mark.parametrize("size", [(1, 1), (7, 20), (37, 30), (38, 29), (9, 109), (80, 61)])
@pytest.mark.parametrize("mode", ["antialiased", "bicubic", "bilinear"])
def test_stretching_by_products_is_interpolation(mode, size):
    grid = torch.randn(37, 30, 3, generator=torch.Generator().manual_seed(0))
    options = {"mode": "bicubic", "antialias": True} if mode == "antialiased" else {"mode": mode}
    expected = torch.nn.functional.interpolate(grid.permute(2, 0, 1)[None], size, **options)[0].flatten(1).T
    torch.testing.assert_close(stretch(grid, *size, mode), expected, atol=1e-4, rtol=0)


class Counting(CpuBackend):
    texts = 0

    def run(self, name, /, **inputs):
        self.texts += name.endswith(".text")
        return super().run(name, **inputs)


def test_presets_need_no_text_graph_and_a_new_label_needs_it_once(recognizer):
    backend = Counting(recognizer.bundle)
    scene = Recognizer(backend).open(installed_photo("chelsea.png"))
    for preset in ("cpp", "ade20k"):
        for path, concepts in Knowledge.load(preset).levels():
            node = scene.attach(scene.mask, path[-1], "instance") if path else scene
            node.decompose([concept.label for concept in concepts][:30])
    assert backend.texts == 0
    for _ in range(2):
        assert "tabby kitten" in scene.decompose(["tabby kitten"])
    assert backend.texts == 1


def test_a_large_photo_is_reduced_without_aliasing():
    large = np.tile(np.asarray(Image.open(installed_photo("gravel.png")).convert("RGB")), (5, 7, 1))
    expected = np.asarray(Image.fromarray(large).resize((448, 336), Image.Resampling.BOX), float)
    assert np.abs(Photo.open(large).resized((448, 336)) - expected).mean() < 2.5


@pytest.mark.parametrize("size", [(1, 1), (640, 480), (480, 640), (30000, 10), (3, 9000)])
def test_any_aspect_ratio_stays_inside_the_graphs_bounds(recognizer, size):
    inputs, finer = recognizer.bundle.graph("clip_dino.image").inputs, recognizer.type1.settings.finer
    for side in (side for tokens in (49, 400, 2048) for side in patch_grid(size, tokens)):
        for name, pixels in (("clip_pixels", 16 * side), ("dino_pixels", 14 * round(finer * side))):
            assert inputs[name].min[0] <= pixels <= inputs[name].max[0]


LOAD = [sys.executable, "-c", "from virreq_sdk.default_bundle import default_bundle; print(default_bundle())"]


def test_no_network_on_first_use_names_the_cause_and_leaves_nothing(tmp_path):
    env = os.environ | {"VIRREQ_CACHE": str(tmp_path / "cache"), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(LOAD, env=env, capture_output=True, text=True)
    assert done.returncode and "could not be downloaded" in done.stderr.splitlines()[-1]
    assert [path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"] == []


@pytest.fixture
def slow_builder(tmp_path):
    """An environment whose builder is the real process with a stand-in export, which waits for a file named go."""
    (tmp_path / "sitecustomize.py").write_text(
        f"""
import os, sys, time, types
from pathlib import Path

def write_bundle(out, *_):
    from virreq_sdk.files import new_folder
    with new_folder(out) as draft:
        Path({str(tmp_path)!r}, f"{{os.getpid()}}.started").touch()
        while not Path({str(tmp_path)!r}, "go").exists():
            time.sleep(0.02)
        (draft / "manifest.json").touch()

sys.modules["virreq_export.writer"] = types.SimpleNamespace(write_bundle=write_bundle)
sys.modules["virreq_export.default"] = types.SimpleNamespace(type1_source=None, type2_source=None)
"""
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    yield os.environ | {"VIRREQ_CACHE": str(tmp_path / "cache"), "PYTHONPATH": path}
    (tmp_path / "go").touch()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_two_first_builds_at_once_build_once(tmp_path, slow_builder):
    first = subprocess.Popen(LOAD, env=slow_builder, stdout=subprocess.PIPE, text=True)
    wait_for(lambda: any(tmp_path.glob("*.started")))
    second = subprocess.Popen(LOAD, env=slow_builder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "Waiting for another process" in second.stderr.readline()
    (tmp_path / "go").touch()
    assert first.communicate()[0] == second.communicate()[0]
    assert (first.returncode, second.returncode, len(list(tmp_path.glob("*.started")))) == (0, 0, 1)


def test_a_killed_first_build_leaves_no_bundle_and_the_next_one_clears_up(tmp_path, slow_builder):
    killed = subprocess.Popen(LOAD, env=slow_builder, stderr=subprocess.PIPE)
    wait_for(lambda: any(tmp_path.glob("*.started")))
    killed.send_signal(signal.SIGKILL)
    killed.communicate(timeout=120)  # the builder shares this pipe, so it has stopped too
    assert not any(path.is_dir() for path in (tmp_path / "cache").glob("default-*"))
    (tmp_path / "go").touch()
    subprocess.run(LOAD, env=slow_builder, check=True)
    assert [path.name for path in (tmp_path / "cache").rglob("*") if path.suffix != ".lock"][1:] == ["manifest.json"]
