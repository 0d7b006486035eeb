"""The GPU backends' host logic, on the emulator."""

import gc
import inspect
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np
import onnx
import onnxruntime
import pytest

from virreq_sdk import DeviceError, backends
from virreq_sdk.backends import cuda, open_backend
from virreq_sdk.backends.diagnosis import device_report
from virreq_sdk.backends.tensorrt import build_engines
from virreq_sdk.cuda.compiler import read_sealed, write_sealed
from virreq_sdk.files import sha256

BOTH = ["double.fp32.onnx", "double.fp16.onnx"]


def rows(count, value=1):
    return np.full((count, 4), value, np.float32)


def doubled(backend, x):
    return backend.run("double", x=x)["y"]


def test_outputs_stay_on_the_device_and_are_never_overwritten(toy, gpu_device, driver):
    backend = open_backend(toy, f"{gpu_device}:1", None)
    assert backend.device == f"{gpu_device}:1"
    first = doubled(backend, rows(3))
    driver.calls.clear()
    chained = doubled(backend, first)
    assert driver.calls["upload"] == driver.calls["download"] == 0
    others = [doubled(backend, rows(count, 5)) for count in (3, 1, 64)]
    assert np.array_equal(first, rows(3, 2)) and np.array_equal(chained, rows(3, 4))
    assert [np.asarray(other).tolist() for other in others] == [rows(count, 10).tolist() for count in (3, 1, 64)]


def test_the_fp16_graph_runs_on_inputs_of_any_strides(toy, gpu_device):
    x = np.arange(24, dtype=np.float32).reshape(4, 6).T[::2]
    assert np.array_equal(doubled(open_backend(toy, gpu_device, None), x), 2 * x)


def test_memory_levels_off_over_mixed_sizes(toy, gpu_device, driver):
    backend = open_backend(toy, gpu_device, None)
    for _ in range(2):
        driver.calls.clear()
        for count in range(1, 65):
            np.asarray(doubled(backend, rows(count)))
    assert not any(
        driver.calls[name] for name in ("mem_alloc", "pagelocked_empty", "Stream", "create_execution_context")
    )


def test_threads_get_their_own_answers(toy, gpu_device, driver, monkeypatch):
    backend, meeting = open_backend(toy, gpu_device, None), threading.Barrier(4, timeout=60)
    graph = backend.graph("double")
    stream_type = type(next(iter(driver.streams.values())))
    synchronize = stream_type.synchronize

    def meet_then_synchronize(stream):  # so that all four are in flight at once
        meeting.wait()
        synchronize(stream)

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as threads:
        patch.setattr(stream_type, "synchronize", meet_then_synchronize)
        results = list(threads.map(lambda n: graph({"x": rows(n, n)})["y"], range(1, 13)))
    assert all(np.array_equal(result, rows(n, 2 * n)) for n, result in enumerate(results, 1))
    assert len(driver.streams) == 4


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": rows(65)}, r"other shapes of 'x' than \(65, 4\) \(Set dimension.*device='cuda'"),
        ({"x": rows(2).astype(np.float64)}, "takes 'x' as float32, not float64"),
        ({"z": rows(2)}, r"takes \['x'\], not \['z'\]"),
    ],
)
def test_an_engine_refuses_inputs_that_it_was_not_built_for(toy, trt, inputs, message):
    backend = open_backend(toy, "tensorrt", None)
    with pytest.raises(DeviceError, match=message):
        backend.run("double", **inputs)
    assert np.array_equal(doubled(backend, rows(2)), rows(2, 2))


def test_engines_are_built_once_and_share_a_timing_cache(toy, trt):
    with ThreadPoolExecutor(3) as threads:
        (file,), *others = threads.map(build_engines, [toy.folder] * 3)
    doubled(open_backend(toy, "tensorrt", None), rows(1))
    assert others == [[file]] * 2 and not file.is_relative_to(toy.folder)
    assert (trt.built, trt.timings_seen) == (BOTH, [b"", b"+"])


@pytest.mark.parametrize("change", ["version", "gpu", "graph", "shapes", "truncated", "refused"])
def test_a_stale_engine_is_rebuilt(toy, trt, driver, change):
    (file,) = build_engines(toy.folder)
    backend, manifest = open_backend(toy, "tensorrt", None), toy.manifest
    if change == "version":
        trt.__version__ = "10.3.0"
    elif change == "gpu":
        backend.gpu.name = "Another GPU"
    elif change == "graph":
        with (toy.folder / BOTH[1]).open("ab") as graph:
            graph.write(onnx.ModelProto(doc_string="exported again").SerializeToString())
        manifest.files[BOTH[1]] = sha256(toy.folder / BOTH[1])
    elif change == "shapes":
        manifest.graphs["double"].inputs["x"].max = (99, 4)
    elif change == "truncated":
        file.write_bytes(file.read_bytes()[:-1])
    else:
        write_sealed(file, json.dumps({"version": "other"}).encode())
    assert np.array_equal(doubled(open_backend(toy, "tensorrt", None), rows(1)), rows(1, 2))
    assert len(trt.built) == 4


def test_a_timing_cache_that_is_refused_is_replaced(toy, trt):
    (file,) = build_engines(toy.folder)
    file.unlink()
    write_sealed(file.with_name("timings.cache"), b"foreign")
    build_engines(toy.folder)
    assert trt.timings_seen[2:] == [b"foreign", b"", b"+"] and read_sealed(file.with_name("timings.cache")) == b"++"


@pytest.mark.parametrize(("factor", "message"), [(np.inf, "'y' overflows"), (1.1, "'y' is off by more than 5%")])
def test_an_fp16_engine_that_strays_is_not_kept(toy, trt, factor, message):
    trt.tamper = lambda model, output: output * factor if "fp16" in model[-10:] else output
    with pytest.warns(UserWarning, match=f"double runs in fp32 .*{message}"):
        build_engines(toy.folder)
    assert np.array_equal(doubled(open_backend(toy, "tensorrt", None), rows(1)), rows(1, 2.0005))


def test_a_dropped_backend_frees_its_engines(toy, trt, driver):
    doubled(open_backend(toy, "tensorrt", None), rows(1))
    gc.collect()
    assert driver.calls["engines freed"] == 2


def test_tensorrt_needs_no_onnx_runtime_and_auto_no_gpu_library(toy):
    script = f"""
import sys
import virreq_sdk.backends.tensorrt
assert "onnxruntime" not in sys.modules
for name in [name for name in sys.modules if name.startswith(("virreq_sdk.cuda", "virreq_sdk.backends.tensorrt"))]:
    del sys.modules[name]
sys.modules["pycuda"] = None
from virreq_sdk.bundle import Bundle
assert virreq_sdk.backends.open_backend(Bundle({str(toy.folder)!r}), "auto", None).device == "cpu"
assert not [name for name in sys.modules if name.startswith(("virreq_sdk.cuda", "cuda", "tensorrt", "torch"))]
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], check=True)


def test_the_stand_in_has_tensorrts_names_and_parameters(trt):
    from tests.gpu.fake_tensorrt import CLASSES, real

    for fake in CLASSES:
        for name, member in vars(fake).items():
            if not name.startswith("_"):
                documentation = getattr(getattr(real, fake.__name__), name).__doc__
                parameters = list(inspect.signature(member).parameters)[1:] if callable(member) else []
                signatures = [line for line in (documentation or "").splitlines() if f"{name}(self" in line]
                assert not parameters or any(all(f"{each}: " in line for each in parameters) for line in signatures), (
                    name
                )


def test_auto_takes_the_best_that_works_and_says_why_not(toy, trt, provider, monkeypatch):
    monkeypatch.setattr(backends, "_installed", lambda module: True)
    assert open_backend(toy, "auto", None).device == "tensorrt:0"
    trt.__version__ = "8.6.2"
    with pytest.warns(UserWarning, match="passes over 'tensorrt': TensorRT 8.6.2 is too old"):
        assert open_backend(toy, "auto", None).device == "cuda:0"
    monkeypatch.setattr(cuda, "PROVIDER", "NoSuchProvider")
    with pytest.warns(UserWarning) as heard:
        assert open_backend(toy, "auto", None).device == "cpu"
    assert "built without CUDA" in str(heard[-1].message)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_leaves_the_work_to_the_cpu_is_an_error(toy, gpu, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda.PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(DeviceError, match=r"CUDA provider does not load: install"):
        open_backend(toy, "cuda", None)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "CUDA", "cpu:0", None])
def test_an_unknown_device_is_answered_with_the_known_ones(toy, device):
    with pytest.raises(DeviceError, match=r"unknown device .* 'tensorrt'"):
        open_backend(toy, device, None)


def test_a_gpu_that_cannot_be_had_is_an_error_with_the_remedy(toy, gpu_device, driver, monkeypatch):
    with pytest.raises(DeviceError, match="no GPU 2: CUDA finds 2"):
        open_backend(toy, f"{gpu_device}:2", None)
    driver.Device.count = lambda: 0
    with pytest.raises(DeviceError, match=r"finds no GPU .*nvidia-smi"):
        open_backend(toy, gpu_device, None)
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with pytest.raises(DeviceError, match=r"pycuda.* is not installed: add virreq's 'gpu' extra"):
        open_backend(toy, gpu_device, None)


def test_the_report_names_each_device_and_two_wheels(trt, provider, monkeypatch):
    assert device_report() == {"cpu": "ok", "cuda": "ok", "tensorrt": "ok"}
    monkeypatch.setattr(metadata, "distributions", lambda name: [name])
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    report = device_report()
    assert "both installed" in report["cpu"] and "pip uninstall" in report["cuda"]
    assert "'tensorrt' extra" in report["tensorrt"]
