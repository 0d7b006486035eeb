"""The values that a graph's tensors take on calibration inputs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from virreq_export.sources import Sample
from virreq_sdk.arrays import Floats
from virreq_sdk.backends.cpu import CpuGraph

REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")


class Range(NamedTuple):
    low: Floats
    high: Floats
    mean: Floats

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
    del probed.graph.output[:]
    if axes:
        probed.graph.node.append(helper.make_node("Constant", [], ["range/axes"], value_ints=axes))
    for name in wanted:
        for reduction in REDUCTIONS:
            inputs = [name, "range/axes"] if axes else [name]
            probed.graph.node.append(helper.make_node(reduction, inputs, [f"{name}/{reduction}"], keepdims=0))
            probed.graph.output.append(helper.make_empty_tensor_value_info(f"{name}/{reduction}"))
    runs = list(map(CpuGraph(probed.SerializeToString()), calibration))

    def range_of(name: str) -> Range:
        lows, highs, means = (np.array([run[f"{name}/{reduction}"] for run in runs]) for reduction in REDUCTIONS)
        return Range(lows.min(axis=0), highs.max(axis=0), means.mean(axis=0))

    return {name: range_of(name) for name in wanted}
