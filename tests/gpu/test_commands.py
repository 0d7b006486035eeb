"""`virreq profile`, `virreq trtexec` and the hardware check."""

import json
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks import gpu_check
from benchmarks.synthetic import synthetic_scene
from virreq_sdk import InputError, trtexec
from virreq_sdk.bundle import ShapeRange
from virreq_sdk.cli import build_app
from virreq_sdk.probe_loop import NumpyProbeLoop, Probes

pytestmark = pytest.mark.filterwarnings("ignore:.*UNTRAINED")

# Written from trtexec's source. It refuses the options that its version lacks.
TRTEXEC = r"""#!{python}
import sys
known = ["onnx", "minShapes", "optShapes", "maxShapes", "stronglyTyped", "percentile", *{flags}]
given = [argument[2:].split("=")[0] for argument in sys.argv[1:]]
say = lambda text: print("[01/02/2026-10:00:00] " + text)
print("&&&& RUNNING TensorRT.trtexec [TensorRT v{version}] [b26] # trtexec")
if sorted(given) != sorted(known):
    say("[E] Unknown option")
    sys.exit("&&&& FAILED TensorRT.trtexec")
times = "min = 1 ms, max = 9 ms, mean = 2 ms, median = 2 ms, percentile(50%) = %s ms, percentile(95%) = 3 ms, "
say("[I] Throughput: 1.5e+03 qps")
for label, median in [("Latency", "7"), ("GPU Compute Time", "2.5e-02"), ("D2H Latency", "8")]:
    say("[I] " + label + ": " + times.replace("%s", median) + "percentile(99%) = 4.25 ms")
say("[I] Total GPU Compute Time: 3.0 s")
print("&&&& PASSED TensorRT.trtexec")
"""


def virreq(*arguments):
    return CliRunner().invoke(build_app(arguments[0]), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def install_trtexec(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(trtexec, "JETSON_FOLDER", str(tmp_path))

    def install(version, flags):
        (tmp_path / "trtexec").write_text(TRTEXEC.format(python=sys.executable, version=version, flags=flags))
        (tmp_path / "trtexec").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("version", "flags"), [("100300", ["noDataTransfers", "useSpinWait"]), ("110100", ["noCudaGraph"])]
)
def test_trtexec_gathers_the_gpus_times(toy, install_trtexec, version, flags):
    install_trtexec(version, flags)
    times = {"runs_per_s": 1500, "p50_ms": 0.025, "p95_ms": 3, "p99_ms": 4.25}
    assert json.loads(virreq("trtexec", toy.folder, "--json").stdout) == {"graphs": {"double": times}}
    row = virreq("trtexec", toy.folder).stdout.splitlines()[2]
    assert row.replace("|", "").split() == ["double", "0.025", "3.000", "4.250", "1500.000"]


def test_a_graph_that_fails_in_trtexec_is_named(toy, install_trtexec):
    install_trtexec("110100", ["other"])
    result = virreq("trtexec", toy.folder)
    assert result.exit_code == 1 and "failed" in result.stdout and "double: Unknown option" in result.stderr


def test_without_trtexec_the_commands_are_printed(toy, install_trtexec):
    result = virreq("trtexec", toy.folder)
    shapes = ["--minShapes=x:1x4", "--optShapes=x:8x4", "--maxShapes=x:64x4"]
    onnx = f"--onnx={toy.graph_file('double', 'fp16')}"
    assert shlex.split(result.stdout) == ["trtexec", onnx, "--stronglyTyped", *shapes, "--percentile=50,95,99"]
    assert result.exit_code == 0 and "not on the PATH" in result.stderr
    assert "double.fp32.onnx" in virreq("trtexec", toy.folder, "--fp32").stdout
    toy.graph("double").inputs["x"] = ShapeRange(min=(8, 4), usual=(8, 4), max=(8, 4))
    assert "Shapes" not in str(trtexec.commands(toy))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_profile_has_every_stage_and_adds_up(tiny_bundle, tmp_path, request, device):
    if device == "cuda":
        request.getfixturevalue("provider")
    options = "--size", "96x64", "--things", "car, person, bus", "--frames", 1, "--device", device
    report = json.loads(virreq("profile", tiny_bundle, *options, "--json", "--trace", tmp_path / "t.json").stdout)
    assert report["device"].startswith(device) and (report["size"], report["trained"]) == ([96, 64], False)

    stages = {name: row["p50_ms"] for name, row in report["stages"].items()}
    frame, _ = stages.pop("frame to tree"), stages.pop("click on the open scene")
    graphs = {"graph segformer.image", "graph condinst.image"}
    assert {"decode", "preprocess", *graphs, "partition", "probe loop", "postprocess"} <= stages.keys()
    assert min(stages.values()) > 0 and sum(stages.values()) == pytest.approx(frame)

    whole, decode, *_ = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert (whole["name"], whole["ph"], whole["dur"]) == ("frame to tree", "X", pytest.approx(1000 * frame))
    assert decode["name"] == "decode" and whole["ts"] <= decode["ts"] < decode["ts"] + decode["dur"] < whole["dur"]


def test_a_profile_is_a_table_and_marks_nvtx_ranges(tiny_bundle, monkeypatch):
    nvtx = pytest.importorskip("nvtx")
    ranges, annotate = [], nvtx.annotate
    monkeypatch.setattr(nvtx, "annotate", lambda name, **options: ranges.append(name) or annotate(name, **options))
    lines = virreq("profile", tiny_bundle, "--size", "64x64", "--frames", 3, "--device", "cpu").stdout.splitlines()
    assert lines[0] == "3 frames of 64x64 on cpu, with an UNTRAINED bundle" and "p99 (ms)" in lines[2]
    assert ranges.count("frame to tree") == ranges.count("decode") == 3


def test_profile_refuses_bad_options_before_loading(tmp_path):
    (tree := tmp_path / "tree.json").write_text("{}")
    for options, message in [
        (("--size", "big"), "WIDTHxHEIGHT"),
        (("--trace", tree), "not overwritten"),
        (("--trace", tmp_path), r"a \.json file"),
        (("--image", tree), "not an image"),
    ]:
        with pytest.raises(InputError, match=message):
            virreq("profile", tmp_path / "no bundle", *options)


@pytest.fixture(scope="module")
def scene():
    return synthetic_scene((256, 128), instances=6, labels=2, channels=32)


def test_the_hardware_check_runs_whole(gpu, provider, scene, tiny_bundle, install_trtexec, monkeypatch):
    monkeypatch.setattr(gpu_check, "EXIT_TRIAL", "import sys; sys.stderr.write('a context was left')")
    monkeypatch.setattr(gpu_check, "THREADS", 2)
    monkeypatch.setattr(gpu_check, "RANDOM_CASES", 2)
    monkeypatch.setattr(gpu_check, "cuda_torch", lambda: None)
    monkeypatch.setattr(gpu_check, "frame", partial(gpu_check.frame, (64, 64)))
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    report = gpu_check.run_checks(gpu, scene, tiny_bundle, repeats=1)
    text = "\n".join(report.parts)
    assert report.failures == 1 and "**FAIL**: a process" in text and "a context was left" in text, text
    assert text.count("PASS") == 5 and text.count("NOT RUN") == 2 and "6 instances" in text and "frame to tree" in text


def test_the_hardware_check_judges_an_h100():
    report, tasks = gpu_check.Report(), (gpu_check.CLICK, gpu_check.GRID)
    times = {"kernels": (61, 500), "eager PyTorch": (610, 4999), "torch.compile": (122, 1000)}
    gpu_check.judge_times(
        "NVIDIA H100", {name: dict(zip(tasks, row, strict=True)) for name, row in times.items()}, report
    )
    assert ["PASS" in part for part in report.parts] == [False, True, True, True, False, True]


def test_the_pytorch_rival_finds_numpys_masks(scene, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    loop, click = NumpyProbeLoop(scene.heads), Probes(*(part[:1] for part in scene.clicks))
    probes = {gpu_check.CLICK: click, gpu_check.GRID: scene.grid()}
    expected = {
        gpu_check.CLICK: loop.masks(loop.pick(scene.queries, click).cells),
        gpu_check.GRID: loop.masks(loop.discover(scene.queries, scene.grid()).cells),
    }
    assert gpu_check.time_rival("eager PyTorch", "cpu", scene, probes, expected, repeats=1).keys() == probes.keys()
    expected[gpu_check.GRID].pop()
    with pytest.raises(AssertionError, match="other masks"):
        gpu_check.time_rival("eager PyTorch", "cpu", scene, probes, expected, repeats=1)


def test_the_hardware_check_starts_from_a_checkout_without_the_extras(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"
    absent = ["pycuda", "tensorrt", "onnxruntime", "onnx", "torch", "open_clip", "nvtx", "skimage"]
    run = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))\n"
    run += f"runpy.run_path({str(script)!r}, None, '__main__')"
    ended = subprocess.run([sys.executable, "-c", run], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1 and ended.stderr.startswith("gpu_check: pycuda") and "'gpu' extra" in ended.stderr
