"""Every graph through the backend's own builder, with the real tensorrt-rtx, which builds without a GPU."""

import onnx
import pytest

from virreq_sdk import DeviceError
from virreq_sdk.backends.engines import build_plan
from virreq_sdk.bundle import Bundle

rtx = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx has no wheel for this platform")


def failures(bundle, precision, families=""):
    found, graphs = {}, {name: graph for name, graph in bundle.manifest.graphs.items() if name.startswith(families)}
    graphs = {name: graph for name, graph in graphs.items() if precision in graph.variants}
    assert graphs
    for name, graph in graphs.items():
        try:
            build_plan(rtx, bundle.file(graph.variants[precision]), graph.inputs)
        except DeviceError as error:
            found[name] = str(error)
    return found


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_papers_networks_build(tiny_bundle, precision):
    assert failures(Bundle(tiny_bundle), precision) == {}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("family", ["san", "bpr"])
def test_san_and_the_refiner_build(san_bundle, family, precision):
    assert failures(Bundle(san_bundle), precision, family) == {}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_default_bundle_builds(recognizer, precision):
    assert failures(recognizer.bundle, precision) == {}


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_a_build_reads_and_writes_a_timing_cache(toy, tmp_path):
    for _ in range(2):
        assert build_plan(rtx, toy.graph_file("double", "fp16"), toy.graph("double").inputs, tmp_path / "timings")
    assert (tmp_path / "timings").is_file()


def test_a_graph_that_does_not_build_is_named_with_the_first_cause(toy, tmp_path):
    model = onnx.load(toy.graph_file("double", "fp32"))
    model.graph.node[0].op_type = "Det"
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(DeviceError, match=r"cannot parse odd.onnx \(.*Det.*\): use device='cuda'"):
        build_plan(rtx, tmp_path / "odd.onnx", toy.graph("double").inputs)
