import os
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.gpu import fake_driver
from virreq_sdk.backends import cuda
from virreq_sdk.bundle import Bundle, FamilyEntry, GraphEntry, Manifest, ShapeRange
from virreq_sdk.cuda import compiler, opening
from virreq_sdk.files import sha256


@pytest.fixture(scope="session")
def kernel_library(tmp_path_factory):
    pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC has no wheel for this platform")
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    return fake_driver.build_library(tmp_path_factory.mktemp("emulator"), compiler.source())


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def driver(kernel_library, kernel_cache, tmp_path, monkeypatch):
    """PyCUDA is the emulator, and the cache holds no engine."""
    fake = fake_driver.Driver(kernel_library)
    monkeypatch.setitem(sys.modules, "pycuda.driver", fake)
    monkeypatch.setattr(opening, "_gpus", {})
    monkeypatch.setenv("VIRREQ_CACHE", os.fspath(tmp_path))
    (tmp_path / "kernels").symlink_to(kernel_cache)
    yield fake
    assert not any(fake.stacks.values()), "a context was left pushed, which aborts the process at exit"
    assert not any(stream.queue for stream in fake.streams.values()), "work was left in flight"


@pytest.fixture
def gpu(driver):
    return opening.open_gpu()


@pytest.fixture
def trt(driver, monkeypatch):
    pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx has no wheel for this platform")
    from tests.gpu import fake_tensorrt

    module = fake_tensorrt.make_module(driver)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    return module


@pytest.fixture
def provider(driver, monkeypatch):
    """ONNX Runtime's CPU provider plays the CUDA one. The emulator's memory is the host's, so IO binding is real."""
    monkeypatch.setattr(cuda, "PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(cuda, "MEMORY", "cpu")
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)


@pytest.fixture(params=["cuda", "tensorrt"])
def gpu_device(request):
    """The name of each GPU backend in turn, with its library in place."""
    request.getfixturevalue({"cuda": "provider", "tensorrt": "trt"}[request.param])
    return request.param


@pytest.fixture
def toy(tmp_path):
    """A bundle with no families, and one graph: 1 to 64 rows of 4, times 2.0005, which is 2 in fp16."""
    folder, variants = tmp_path / "toy bundle", {}
    folder.mkdir()
    for precision, dtype in {"fp32": np.float32, "fp16": np.float16}.items():
        weights = numpy_helper.from_array((2.0005 * np.eye(4)).astype(dtype), "w")
        nodes = [
            helper.make_node("Cast", ["x"], ["a"], to=weights.data_type),
            helper.make_node("MatMul", ["a", "w"], ["b"]),
            helper.make_node("Cast", ["b"], ["y"], to=TensorProto.FLOAT),
        ]
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 4]) for name in "xy")
        graph = helper.make_graph(nodes, "double", [x], [y], [weights])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
        variants[precision] = f"double.{precision}.onnx"
        (folder / variants[precision]).write_bytes(model.SerializeToString())
    entry = GraphEntry(variants=variants, inputs={"x": ShapeRange(min=(1, 4), usual=(8, 4), max=(64, 4))})
    family, files = FamilyEntry(family="none"), {name: sha256(folder / name) for name in variants.values()}
    Manifest(type1=family, type2=family, text_encoders={}, graphs={"double": entry}, files=files).save(folder)
    return Bundle(folder)
