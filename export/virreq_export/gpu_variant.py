"""The GPU variant of a graph: fp16 where that is safe. TensorRT takes its precision from the file."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from virreq_export.ranges import value_ranges
from virreq_export.sources import Sample

# Products gain from fp16. The followers take it when their inputs have it, which saves casts and memory traffic.
# Every other operator stays in fp32: norms, softmax, reductions, powers, and whatever computes coordinates.
PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"}
FOLLOWERS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Max", "Min", "Where", "Relu", "LeakyRelu", "Clip", "Erf", "Tanh", "Sigmoid"),
    *("HardSigmoid", "HardSwish", "MaxPool", "AveragePool", "Resize", "Pad", "Reshape", "Transpose", "Flatten"),
    *("Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather", "Expand", "Tile", "DepthToSpace", "Identity"),
}
LIMIT = 65504 / 4  # fp16's largest value, with room for images that excite a layer more than the calibration did
SMALLEST = 2.0**-14  # below this, fp16 loses digits
TABLE_SIZE = 1 << 20  # an embedding table this large is stored in fp16


def fp16(model: onnx.ModelProto, calibration: Sequence[Sample]) -> onnx.ModelProto:
    """Derive the variant. The graph's inputs and outputs keep their types."""
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    described = (*graph.input, *graph.value_info, *graph.output)
    floats = {info.name for info in described if info.type.tensor_type.elem_type == TensorProto.FLOAT} | set(constants)
    halves = _choose(model, floats, constants, calibration)

    nodes: list[onnx.NodeProto] = []
    present = floats - halves | {_half(name) for name in halves}

    def provide(name: str, half: bool) -> str:
        wanted = _half(name) if half else name
        if wanted not in present:
            present.add(wanted)
            if name in constants:
                values = numpy_helper.to_array(constants[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(values, wanted))
            else:
                source, to = (name, TensorProto.FLOAT16) if half else (_half(name), TensorProto.FLOAT)
                nodes.append(helper.make_node("Cast", [source], [wanted], to=to))
        return wanted

    for node in graph.node:
        half = node.output[0] in halves
        for index in _operands(node, floats):
            # A shape is the same in either type, so reading one needs no cast.
            name = node.input[index]
            node.input[index] = provide(name, name in halves if node.op_type == "Shape" else half)
        node.output[:] = [_half(name) if name in halves else name for name in node.output]
        nodes.append(node)
    for output in graph.output:
        if output.name in halves:
            provide(output.name, half=False)

    read = {name for node in nodes for name in node.input}
    weights = [tensor for tensor in graph.initializer if tensor.name in read]
    converted = helper.make_graph(nodes, graph.name, graph.input, graph.output, weights)
    return helper.make_model(converted, opset_imports=model.opset_import, ir_version=model.ir_version)


def _half(name: str) -> str:
    return f"{name}/fp16"


def _operands(node: onnx.NodeProto, floats: set[str]) -> list[int]:
    """The places of a node's float inputs. Resize's scales are fp32 whatever it resizes."""
    return [index for index, name in enumerate(node.input[: 1 if node.op_type == "Resize" else None]) if name in floats]


def _choose(
    model: onnx.ModelProto, floats: set[str], constants: dict[str, TensorProto], calibration: Sequence[Sample]
) -> set[str]:
    """The tensors that are computed in fp16."""
    nodes = [node for node in model.graph.node if node.op_type in PRODUCTS | FOLLOWERS and node.output[0] in floats]
    touched = dict.fromkeys(name for node in nodes for name in (*node.input, *node.output) if name in floats)
    ranges = value_ranges(model, (name for name in touched if name not in constants), calibration)
    unfit = {name for name, values in ranges.items() if values.peak > LIMIT}
    for name in touched.keys() & constants.keys():
        peak = np.abs(numpy_helper.to_array(constants[name])).max(initial=0)
        if peak > LIMIT or 0 < peak < SMALLEST:
            unfit.add(name)

    halves: set[str] = set()
    for node in nodes:
        operands = [node.input[index] for index in _operands(node, floats)]
        if unfit.intersection([*operands, *node.output]) or _is_square(node):
            continue
        computed = [name for name in operands if name not in constants]
        table = node.op_type == "Gather" and not computed and np.prod(constants[operands[0]].dims) >= TABLE_SIZE
        if node.op_type in PRODUCTS or table or (computed and halves.issuperset(computed)):
            halves.update(name for name in node.output if name in floats)
    return halves


def _is_square(node: onnx.NodeProto) -> bool:
    return bool(node.op_type == "Mul" and node.input[0] == node.input[1])
