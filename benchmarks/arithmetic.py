"""How much arithmetic a graph does, and how much this CPU can do. A multiply and an add are two operations."""

import math
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.measuring import seconds
from virreq_sdk.backends.cpu import CpuGraph

Shape = tuple[int, ...]

PRODUCTS = re.compile("MatMul|Gemm|Conv|Attention|Einsum|^If$|^Loop$|^Scan$")  # what multiplies, or may hide it
IN_INT8 = re.compile("Integer|^Q|Quantize")
PEAK_SHAPES = ((1024, 512, 1024), (1536, 768, 3072))  # rows, depth and columns: one fits the cache, one runs long


def count_operations(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> Counter[str]:
    """The operations in a graph's products, by "int8" and "fp32". The graph is run, so that every shape is known.

    Only a product's own operations count, as on a data sheet: norms, softmaxes and copies are what keeps a graph from
    the limit. The model is changed.
    """
    nodes = [node for node in model.graph.node if PRODUCTS.search(node.op_type)]
    shapes = _shapes(model, {name for node in nodes for name in (*node.input, node.output[0]) if name}, inputs)
    dequantised = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    counts = Counter[str]()
    for node in nodes:
        int8 = IN_INT8.search(node.op_type) or set(node.input[:2]) <= dequantised
        counts["int8" if int8 else "fp32"] += 2 * _multiplies(
            node, [*map(shapes.get, node.input)], shapes[node.output[0]]
        )
    return counts


def _multiplies(node: onnx.NodeProto, inputs: Sequence[Any], output: Shape) -> int:
    kind, first, size = node.op_type, inputs[0], math.prod(output)
    if kind in ("MatMul", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QLinearMatMul"):
        return int(size * first[-1])
    if kind in ("Gemm", "QGemm"):
        return int(math.prod(first) * output[1])
    if kind in ("Conv", "ConvInteger", "QLinearConv"):  # weights are (outputs, inputs of a group, *kernel)
        return int(size * math.prod(inputs[3 if kind == "QLinearConv" else 1][1:]))
    if kind == "ConvTranspose":
        return int(math.prod(first) * math.prod(inputs[1][1:]))
    if kind == "MultiHeadAttention":  # every query meets every key, and every output every value
        return int((math.prod(first) + size) * inputs[1][-2])
    raise NotImplementedError(f"the operations of {kind} are not counted: add it to benchmarks/arithmetic.py")


def _shapes(model: onnx.ModelProto, names: set[str], inputs: Mapping[str, Any]) -> dict[str, Shape]:
    asked = {f"{name}/its shape": name for name in names}
    for output, name in asked.items():
        model.graph.node.append(helper.make_node("Shape", [name], [output]))
        model.graph.output.append(helper.make_tensor_value_info(output, TensorProto.INT64, None))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    found = session.run(list(asked), dict(inputs)) if asked else []
    return {name: tuple(shape.tolist()) for name, shape in zip(asked.values(), found, strict=True)}


def product(precision: str, rows: int, depth: int, columns: int) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """A graph of one matrix product with constant weights, and its input."""
    kind, types = ("MatMulInteger", (np.uint8, np.int8)) if precision == "int8" else ("MatMul", (np.float32,) * 2)
    random = np.random.default_rng(0)
    x, weights = (
        random.integers(64, size=s).astype(t) for s, t in zip([(rows, depth), (depth, columns)], types, strict=True)
    )
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", "weights"], ["y"])],
        kind,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(weights, "weights")],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)]), {"x": x}


def peak_rate(precision: str, threads: int | None, duration: float = 0.4) -> float:
    """Operations a second in the fastest run of a large matrix product."""
    best = 0.0
    for shape in PEAK_SHAPES:
        model, inputs = product(precision, *shape)
        run, end = partial(CpuGraph(model.SerializeToString(), threads), inputs), time.perf_counter() + duration
        while time.perf_counter() < end:
            best = max(best, 2 * math.prod(shape) / seconds(run))
    return best
