"""The values that a graph's tensors take on calibration inputs."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import helper

from virreq_export.sources import Sample
from virreq_sdk.backends.cpu import CpuGraph


def value_ranges(
    model: onnx.ModelProto, names: Iterable[str], calibration: Sequence[Sample]
) -> dict[str, tuple[float, float]]:
    """The lowest and highest value of each of these float tensors. Every range holds 0."""
    ranges = dict.fromkeys(names, (0.0, 0.0))
    if not (ranges and calibration):
        return ranges
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    del probed.graph.output[:]
    for name in ranges:
        for reduction in ("ReduceMin", "ReduceMax"):
            probed.graph.node.append(helper.make_node(reduction, [name], [f"{name}/{reduction}"], keepdims=0))
            probed.graph.output.append(helper.make_empty_tensor_value_info(f"{name}/{reduction}"))
    for run in map(CpuGraph(probed.SerializeToString()), calibration):
        for name, (low, high) in ranges.items():
            found = float(np.asarray(run[f"{name}/ReduceMin"])), float(np.asarray(run[f"{name}/ReduceMax"]))
            ranges[name] = min(low, found[0]), max(high, found[1])
    return ranges
