"""The benchmark runs, its contenders do the same job, and it counts arithmetic rightly. No time is judged."""

import contextlib
import io
import json

import numpy as np
import onnx
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import arithmetic, efforts, features, graphs, inputs, plot, routes, runner, scaling
from benchmarks.bench import Bench
from benchmarks.contenders import Job, perform
from benchmarks.peers import glue
from benchmarks.peers.paper import stock_recognizer
from virreq_sdk import InputError, Recognizer
from virreq_sdk.backends.cpu import CpuBackend
from virreq_sdk.bundle import Bundle
from virreq_sdk.cli import run

pytestmark = pytest.mark.filterwarnings("ignore:.*UNTRAINED")
SIZE = 96, 64


@pytest.fixture(scope="module")
def bench(tiny_bundle, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("bench")
    small = {"sizes": (SIZE, (192, 128)), "labels": (1, 10), "instances": (1, 2), "repeats": 1, "examples": 1}
    bench = Bench(scratch, contenders=["api", "http"], threads=1, bundle=tiny_bundle, cache=scratch / "cache", **small)
    bench.paper = bench.default
    return bench


def table(capsys):
    """The cells of each printed row, by its first."""
    lines = (line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| "))
    return {first: rest for first, *rest in lines}


def test_features(bench, capsys):
    features.default(bench)
    rows = table(capsys)
    for title in ("Start-up, to the first answer", "First click", "10 known labels", "Parse, at 192x128"):
        assert all(float(cell.replace(",", "")) > 0 for cell in rows[title][:2]), title
    assert rows["… instances found"][0] == rows["… instances found"][1] != "0"
    assert [bool(cell) for cell in rows["Evaluate on 1 image"][:2]] == [True, False]  # HTTP has no such route


def test_scaling_efforts_and_graphs(bench, capsys, monkeypatch):
    monkeypatch.setattr(scaling, "MAX_MB", 1)
    monkeypatch.setattr(efforts, "EFFORTS", ["fast"])
    scaling.scaling(bench)
    efforts.efforts(bench)
    graphs.graph_rows(bench, bench.default, {"int8": 1e12, "fp32": 1e12})
    rows = table(capsys)
    assert {"Parse at 192x128", "Labels on an open scene: 10", "fast"} <= set(rows)
    assert "'Coins at 192x128: 2' stays under 2 GB" in bench.missed
    assert all(rows[f"`{name}`"][-1].endswith("%") for name in Bundle(bench.default).manifest.graphs)


def test_the_command_line_does_the_jobs_of_the_api(bench, monkeypatch):
    def in_this_process(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert run([*map(str, arguments), "--json"]) == 0
        return json.loads(out.getvalue())

    monkeypatch.setattr(routes, "virreq", in_this_process)
    jobs = [*features.on_a_photo(bench.photo(0, SIZE), SIZE).values(), Job("relabel", (inputs.many_labels(10),))]
    jobs += [Job("evaluate", (bench.dataset,)), Job("export", (bench.dataset,))]
    contenders = (bench.contender(name, bench.default)() for name in ("api", "cli"))
    api, cli = ([perform(contender, job).answer for job in jobs] for contender in contenders)
    assert api == cli and all(api)


@pytest.mark.parametrize(("kind", "agreement"), [("fp32", 0.999), ("bf16", 0.8)])
def test_stock_networks_answer_as_the_bundle(bench, tiny_checkpoints, tmp_path, kind, agreement):
    for checkpoint in tiny_checkpoints:
        checkpoint.save(tmp_path / f"{checkpoint.network.config.family}.safetensors")
    maps = []
    ours = Recognizer(CpuBackend(Bundle(bench.default), 1, "fp32"))
    for recognizer in (ours, stock_recognizer(bench.default, kind, tmp_path, None)):
        scene = recognizer.open(bench.photo(0, (384, 256)))
        scene.decompose(inputs.LABELS)
        scene.probe((40, 30), "person")
        maps.append(np.array(["", *(child.kind + child.label for child in scene.children)])[scene.label_map()])
    assert len(np.unique(maps[0])) > 2
    assert (maps[0] == maps[1]).mean() >= agreement


def test_a_stock_export_is_kept_until_its_code_changes(tmp_path, monkeypatch):
    code, bench, written = tmp_path / "stock.py", Bench(tmp_path, cache=tmp_path / "cache"), []
    monkeypatch.setattr("benchmarks.bench.STOCK_MODELS", code)
    monkeypatch.setattr("benchmarks.bench.write_stock", lambda out, *_: (out.mkdir(parents=True), written.append(out)))
    for text in ("old", "old", "new"):
        code.write_text(text)
        bench._stock(glue.MODELS, None)
    assert len(written) == 2 and list(bench.cache.iterdir()) == written[1:]


def test_the_peers_take_the_default_bundles_patch_counts_and_refuse_other_models(recognizer, tmp_path):
    peer, settings = glue.Glue(recognizer.bundle.folder, "onnx", tmp_path, 1), recognizer.type1.settings
    assert (peer.scene_patches, peer.part_patches) == (settings.scene.tokens, settings.parts.tokens)
    manifest = recognizer.bundle.manifest.model_copy(deep=True)
    manifest.type1.text_encoder = "clip-vit-b-16"
    manifest.save(tmp_path)
    with pytest.raises(InputError, match="the peers run other models"):
        Bench(tmp_path).contender("onnx", tmp_path)


def test_the_peers_upsampling_is_an_argmax():
    scores = np.random.default_rng(0).random((5, 7, 3), np.float32)
    winners, found = glue._winners(scores, (40, 63))
    upsampled = torch.nn.functional.interpolate(torch.tensor(scores).permute(2, 0, 1)[None], (40, 63), mode="bilinear")
    assert found == [0, 1, 2]
    assert (winners == upsampled[0].argmax(0).numpy()).mean() > 0.999


def test_operations_agree_with_torch(tiny_bundle, tiny_checkpoints):
    bundle, pixels = Bundle(tiny_bundle), np.zeros((128, 160, 3), np.uint8)
    for checkpoint, method in zip(tiny_checkpoints, ("features", "forward"), strict=True):
        network = checkpoint.network
        # Torch counts no attention that runs in its fused CPU kernel.
        plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        with FlopCounterMode(display=False) as oracle, plain:
            getattr(network, method)(torch.zeros(1, 3, *pixels.shape[:2]))
        for precision in ("fp32", "int8"):
            model = onnx.load(bundle.graph_file(f"{network.config.family}.image", precision))
            counts = arithmetic.count_operations(model, {"pixels": pixels})
            assert counts.total() == pytest.approx(oracle.get_total_flops(), rel=0.002)
            assert bool(counts["int8"]) == (precision == "int8")


def test_an_unknown_product_is_not_passed_over():
    model, given = arithmetic.product("fp32", 2, 3, 4)
    assert arithmetic.count_operations(model, given) == {"fp32": 2 * 2 * 3 * 4}
    model, given = arithmetic.product("fp32", 2, 3, 4)
    model.graph.node[0].CopyFrom(onnx.helper.make_node("Einsum", ["x", "weights"], ["y"], equation="ij,jk->ik"))
    with pytest.raises(NotImplementedError, match="Einsum"):
        arithmetic.count_operations(model, given)


def test_sections_are_chosen_by_name_and_a_missed_bound_fails(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONWARNINGS", "")
    monkeypatch.setattr(runner, "SECTIONS", {"a": lambda bench: bench.check(bench.repeats == 2, "two"), "b": print})
    for arguments, status in [(["a", "--repeats", "2"], 0), (["c"], 2), (["a", "--photos", "nowhere"], 2), (["a"], 1)]:
        with pytest.raises(SystemExit) as stop:
            runner.main(arguments)
        assert stop.value.code == status
        assert ("Missed: two." in capsys.readouterr().out) == (status == 1)


def test_the_plot_shows_every_measurement(tmp_path):
    measurements = plot.read(plot.DATA)
    drawn = [
        tuple(point) for axes in plot.draw(measurements).axes for line in axes.lines for point in line.get_xydata()
    ]
    assert sorted(drawn) == sorted((each.ms, each.percent) for each in measurements)
    plot.main(["--out", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
