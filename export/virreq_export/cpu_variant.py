"""The CPU variant of a transformer's graph: fused attention, and linear layers in int8."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from virreq_export.sources import Sample
from virreq_sdk.arrays import Array, Floats
from virreq_sdk.backends.cpu import CpuGraph

DOMAIN = "com.microsoft"
# Without VNNI, two products of a uint8 and an int8 are added in 16 bits: 2 * 255 * 64 still fits. Unsigned weights
# would be safe at full range, but take over twice as long.
WEIGHT_LIMIT = 64
MIN_WEIGHTS = 96 * 96  # smaller layers gain nothing


def int8_transformer(model: onnx.ModelProto, calibration: Sequence[Sample]) -> onnx.ModelProto:
    """Derive the variant. Convolutions and products of two activations stay in float."""
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    editor = _Editor(model.graph)
    for softmax in [node for node in editor.nodes if node.op_type == "Softmax"]:
        _fuse_attention(editor, softmax)
    editor.commit()

    groups: dict[str, list[onnx.NodeProto]] = {}  # layers by the tensor that they read
    for node in editor.nodes:
        weight = editor.constants.get(node.input[1]) if node.op_type == "MatMul" else None
        if weight is not None and len(weight.dims) == 2 and np.prod(weight.dims) >= MIN_WEIGHTS:
            groups.setdefault(node.input[0], []).append(node)
    for name, peaks in _channel_peaks(model, list(groups), calibration).items():
        _quantise(editor, groups[name], peaks)
    editor.commit()
    return model


class _Editor:
    """Looks up and replaces a graph's nodes."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self._index()

    def _index(self) -> None:
        self.nodes = list(self.graph.node)
        self.constants = {tensor.name: tensor for tensor in self.graph.initializer}
        self.shapes = {info.name: info.type.tensor_type.shape.dim for info in self.graph.value_info}
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = {}
        for node in self.nodes:
            for name in node.input:
                self.readers.setdefault(name, []).append(node)
        self.replacements: dict[str, list[onnx.NodeProto]] = {}

    def value(self, name: str) -> Array:
        return numpy_helper.to_array(self.constants[name])

    def constant(self, name: str, array: Array) -> str:
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def above(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """The last of a chain of producers of these types, each feeding the first input of the one before."""
        node = None
        for op_type in op_types:
            if (node := self.producer.get(name)) is None or node.op_type != op_type:
                return None
            name = node.input[0]
        return node

    def below(self, node: onnx.NodeProto, op_type: str) -> onnx.NodeProto | None:
        """A node's only reader, if it has that type."""
        readers = self.readers.get(node.output[0], [])
        return readers[0] if len(readers) == 1 and readers[0].op_type == op_type else None

    def replace(self, node: onnx.NodeProto, *new: onnx.NodeProto) -> None:
        self.replacements[node.output[0]] = list(new)

    def commit(self) -> None:
        """Apply the replacements, and drop what no output depends on."""
        nodes = [new for node in self.nodes for new in self.replacements.get(node.output[0], [node])]
        needed, kept = {output.name for output in self.graph.output}, []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(node)
        del self.graph.node[:]
        self.graph.node.extend(reversed(kept))
        for parts in (self.graph.initializer, self.graph.value_info):
            for index in reversed(range(len(parts))):
                if parts[index].name not in needed:
                    del parts[index]
        self._index()


def _fuse_attention(editor: _Editor, softmax: onnx.NodeProto) -> None:
    """Replace the nodes of `layers.attend`, which write out the whole attention matrix, by one that does not."""
    scaling, product = editor.above(softmax.input[0], "Mul"), editor.above(softmax.input[0], "Mul", "MatMul")
    mix = editor.below(softmax, "MatMul")
    merge = mix and editor.below(mix, "Transpose")
    flatten = merge and editor.below(merge, "Reshape")
    if not (scaling and product and mix and flatten and scaling.input[1] in editor.constants):
        return
    splits = [editor.above(name, "Transpose", "Reshape") for name in (*product.input, mix.input[1])]
    inputs = [split.input[0] for split in splits if split and len(editor.shapes.get(split.input[0], ())) == 3]
    if len(inputs) == 3 and len(editor.shapes.get(flatten.output[0], ())) == 3:
        heads, scale = editor.shapes[softmax.output[0]][1].dim_value, float(editor.value(scaling.input[1]))
        fused = helper.make_node(
            "MultiHeadAttention", inputs, flatten.output, domain=DOMAIN, num_heads=heads, scale=scale
        )
        editor.replace(flatten, fused)


def _channel_peaks(model: onnx.ModelProto, names: list[str], calibration: Sequence[Sample]) -> dict[str, Floats]:
    """The largest magnitude that each channel of these tensors takes on the calibration inputs."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    ranks = {info.name: len(info.type.tensor_type.shape.dim) for info in (*model.graph.value_info, *model.graph.input)}
    del probed.graph.output[:]
    for name in names:
        probed.graph.node.extend(
            [
                helper.make_node("Constant", [], [f"{name}/axes"], value_ints=list(range(ranks[name] - 1))),
                helper.make_node("Abs", [name], [f"{name}/abs"]),
                helper.make_node("ReduceMax", [f"{name}/abs", f"{name}/axes"], [f"{name}/peaks"], keepdims=0),
            ]
        )
        probed.graph.output.append(helper.make_empty_tensor_value_info(f"{name}/peaks"))
    runs = list(map(CpuGraph(probed.SerializeToString()), calibration))
    return {name: np.max([np.asarray(run[f"{name}/peaks"]) for run in runs], axis=0) for name in names}


def _quantise(editor: _Editor, layers: list[onnx.NodeProto], peaks: Floats) -> None:
    """Replace linear layers that read one tensor.

    All channels of that tensor share one 8-bit scale, and a few are far larger than the rest. So each channel is
    divided by a factor and its weights are multiplied by it (SmoothQuant, Xiao and colleagues, 2023).
    """
    source = layers[0].input[0]
    weights = [editor.value(layer.input[1]) for layer in layers]
    weight_peaks = np.max([np.abs(weight).max(axis=1) for weight in weights], axis=0)
    # A channel that is quiet on the calibration photographs may not be on others, so none is boosted much.
    factors = np.sqrt(np.maximum(peaks, np.median(peaks) + 1e-6) / np.maximum(weight_peaks, np.median(weight_peaks)))
    nodes, norm = [], editor.above(source, "LayerNormalization")
    if norm and len(editor.readers[source]) == len(layers):  # the division is free there
        for index in range(1, len(norm.input)):
            norm.input[index] = editor.constant(f"{source}/{index}", editor.value(norm.input[index]) / factors)
    else:
        inverse = editor.constant(f"{source}/smoothing", 1 / factors)
        nodes.append(helper.make_node("Mul", [source, inverse], [source := f"{source}/smooth"]))
    if len(layers) > 1:
        quantised = [f"{source}/{part}" for part in ("uint8", "scale", "zero")]
        nodes.append(helper.make_node("DynamicQuantizeLinear", [source], quantised))

    for layer, weight in zip(layers, weights, strict=True):
        smoothed, name = weight * factors[:, None], layer.output[0]
        scales = np.maximum(np.abs(smoothed).max(axis=0), 1e-12) / WEIGHT_LIMIT
        int8 = editor.constant(f"{name}/int8", np.rint(smoothed / scales).astype(np.int8))
        scale = editor.constant(f"{name}/scales", scales)
        add = editor.below(layer, "Add")
        bias = [each for each in (add.input if add else ()) if each in editor.constants]
        bias = [each for each in bias if editor.value(each).shape == scales.shape]
        last = add if add and bias else layer
        if len(layers) > 1:
            inputs = [quantised[0], int8, quantised[1], scale, quantised[2], "", *bias]
            product = helper.make_node("MatMulIntegerToFloat", inputs, last.output, domain=DOMAIN)
        else:
            product = helper.make_node(
                "DynamicQuantizeMatMul", [source, int8, scale, "", *bias], last.output, domain=DOMAIN
            )
        editor.replace(last)
        editor.replace(layer, *nodes, product)
        nodes = []
