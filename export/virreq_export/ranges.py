"""The values that a graph's tensors take on calibration inputs."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from virreq_export.sources import Sample
from virreq_sdk.arrays import Floats

REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")


class Range(NamedTuple):
    low: Floats
    high: Floats
    mean: Floats
    usual_peak: float  # the median, over the inputs, of the whole tensor's greatest magnitude

    @property
    def peak(self) -> Floats:
        return np.maximum(-self.low, self.high)


def value_ranges(
    model: onnx.ModelProto, names: Iterable[str], calibration: Sequence[Sample], axes: Sequence[int] | None = None
) -> dict[str, Range]:
    """The ranges of these float tensors, taken over some axes or over all. Nothing is known without calibration."""
    wanted = dict.fromkeys(names)
    if not (wanted and calibration):
        return {}
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    graph = probed.graph
    del graph.output[:], graph.node[:]

    def measure(tensors: Iterable[str]) -> None:
        for name, reduction in product(filter(wanted.__contains__, tensors), REDUCTIONS):
            inputs = [name, "range/axes"] if axes else [name]
            graph.node.append(helper.make_node(reduction, inputs, [f"{name}/{reduction}"], keepdims=0))
            graph.output.append(helper.make_empty_tensor_value_info(f"{name}/{reduction}"))

    if axes:
        graph.node.append(helper.make_node("Constant", [], ["range/axes"], value_ints=axes))
    measure(each.name for each in graph.input)
    for node in model.graph.node:
        graph.node.append(node)
        measure(node.output)

    # Nodes run in the order written, so a tensor is measured and freed at once. Otherwise all are held to the end.
    options = onnxruntime.SessionOptions()
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(probed.SerializeToString(), options, providers=["CPUExecutionProvider"])
    outputs = [output.name for output in graph.output]
    runs = [dict(zip(outputs, session.run(outputs, sample), strict=True)) for sample in calibration]

    def range_of(name: str) -> Range:
        lows, highs, means = (np.array([run[f"{name}/{reduction}"] for run in runs]) for reduction in REDUCTIONS)
        peaks = np.maximum(-lows, highs).reshape(len(runs), -1).max(axis=1)
        return Range(lows.min(axis=0), highs.max(axis=0), means.mean(axis=0), float(np.median(peaks)))

    return {name: range_of(name) for name in wanted}
