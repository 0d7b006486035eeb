"""The CPU variant of a transformer's graph: fused attention, and linear layers in int8."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from virreq_export.graph_editor import GraphEditor
from virreq_export.ranges import value_ranges
from virreq_export.sources import Sample
from virreq_sdk.arrays import Floats

DOMAIN = "com.microsoft"
# Without VNNI, two products of a uint8 and an int8 are added in 16 bits: 2 * 255 * 64 still fits. Unsigned weights
# would be safe at full range, but take over twice as long.
WEIGHT_LIMIT = 64
MIN_WEIGHTS = 64 * 64  # smaller layers gain nothing
SMOOTHING = 0.6  # how much of the activations' imbalance moves into the weights
EVEN = 4  # a tensor whose channels stay under this many times the median one is not worth a pass to smooth it
MAX_OUTLIER = 12  # after a non-linearity, a channel stays in float if it reaches this many times the median one


@dataclass(frozen=True)
class _Linear:
    nodes: list[onnx.NodeProto]  # a Gemm, or a MatMul with or without the Add of its bias
    weight: Floats  # (in, out)
    bias: list[str]  # its name, if there is one


def int8_transformer(model: onnx.ModelProto, calibration: Sequence[Sample]) -> onnx.ModelProto:
    """Derive the variant. Convolutions and products of two activations stay in float."""
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    editor = GraphEditor(model.graph)
    for softmax in [node for node in editor.nodes if node.op_type == "Softmax"]:
        _fuse_attention(editor, softmax)
    editor.commit()

    groups: dict[str, list[_Linear]] = {}  # by the tensor that they read
    for node in editor.nodes:
        if layer := _linear(editor, node):
            groups.setdefault(node.input[0], []).append(layer)
    for name, peaks in _channel_peaks(model, list(groups), calibration).items():
        _quantise(editor, name, groups[name], peaks)
    editor.commit()
    return model


def _fuse_attention(editor: GraphEditor, softmax: onnx.NodeProto) -> None:
    """Replace the nodes of `layers.attend`, which write out the whole attention matrix, by one that does not."""
    scaling, product = editor.above(softmax.input[0], "Mul"), editor.above(softmax.input[0], "Mul", "MatMul")
    mix = editor.below(softmax, "MatMul")
    merge = mix and editor.below(mix, "Transpose")
    if not (scaling and product and mix and merge and scaling.input[1] in editor.constants):
        return
    splits = [split.input[0] for each in (*product.input, mix.input[1]) if (split := editor.above(each, "Transpose"))]
    if len(splits) < 3:
        return
    name, heads = merge.output[0], editor.shapes[softmax.output[0]][1].dim_value
    joined = editor.constant(f"{name}/joined", np.array([0, 0, -1]))
    parted = editor.constant(f"{name}/parted", np.array([0, 0, heads, -1]))
    inputs, scale = [f"{name}/{part}" for part in "qkv"], float(editor.value(scaling.input[1]))
    editor.replace(
        merge,
        *(helper.make_node("Reshape", [split, joined], [flat]) for split, flat in zip(splits, inputs, strict=True)),
        helper.make_node("MultiHeadAttention", inputs, [f"{name}/mixed"], domain=DOMAIN, num_heads=heads, scale=scale),
        helper.make_node("Reshape", [f"{name}/mixed", parted], [name]),
    )


def _linear(editor: GraphEditor, node: onnx.NodeProto) -> _Linear | None:
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    turned = editor.above(node.input[1], "Transpose")  # the exporter leaves this to a weight that is used twice
    if (name := turned.input[0] if turned else node.input[1]) not in editor.constants:
        return None
    weight = editor.value(name).T if turned else editor.value(name)
    if weight.ndim != 2 or weight.size < MIN_WEIGHTS:
        return None
    if node.op_type == "Gemm":
        transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        return _Linear([node], weight.T if transposed else weight, list(node.input[2:]))
    if add := editor.below(node, "Add"):
        bias = [name for name in add.input if name in editor.constants]
        if bias and editor.value(bias[0]).shape == weight.shape[1:]:
            return _Linear([node, add], weight, bias)
    return _Linear([node], weight, [])


def _channel_peaks(model: onnx.ModelProto, names: list[str], calibration: Sequence[Sample]) -> dict[str, Floats]:
    """The largest magnitude that each channel of these tensors takes on the calibration inputs."""
    ranks = {info.name: len(info.type.tensor_type.shape.dim) for info in (*model.graph.value_info, *model.graph.input)}
    peaks: dict[str, Floats] = {}
    for rank in sorted({ranks[name] for name in names}):
        ranges = value_ranges(model, [name for name in names if ranks[name] == rank], calibration, [*range(rank - 1)])
        peaks |= {name: each.peak for name, each in ranges.items()}
    return peaks


def _quantise(editor: GraphEditor, source: str, layers: list[_Linear], peaks: Floats) -> None:
    """Replace the linear layers that read one tensor.

    All channels of that tensor share one 8-bit scale, and a few are far larger than the rest. So each channel is
    divided by a factor and its weights are multiplied by it (SmoothQuant, Xiao and colleagues, 2023).
    """
    norm = editor.above(source, "LayerNormalization") if len(editor.readers[source]) == len(layers) else None
    wild = np.flatnonzero((peaks > MAX_OUTLIER * np.median(peaks)) & (norm is None))
    factors = _smoothing(peaks, np.max([np.abs(layer.weight).max(axis=1) for layer in layers], axis=0))
    codes, step, zero, smooth, apart = (f"{source}/{part}" for part in ("codes", "step", "zero", "smooth", "apart"))
    shared = []
    if norm:  # the division is free there
        for index in range(1, len(norm.input)):
            norm.input[index] = editor.constant(f"{source}/{index}", editor.value(norm.input[index]) / factors)
    elif peaks.max() < EVEN * np.median(peaks):
        factors[:] = 1
    else:
        inverse = 1 / factors
        inverse[wild] = factors[wild] = 0
        shared.append(helper.make_node("Mul", [source, editor.constant(f"{source}/smoothing", inverse)], [smooth]))
    shared.append(helper.make_node("DynamicQuantizeLinear", [smooth if shared else source], [codes, step, zero]))
    if wild.size:
        shared.append(helper.make_node("Gather", [source, editor.constant(f"{source}/wild", wild)], [apart], axis=-1))

    for layer in layers:
        weight, name = layer.weight * factors[:, None], layer.nodes[-1].output[0]
        steps = np.maximum(np.abs(weight).max(axis=0), 1e-12) / WEIGHT_LIMIT
        int8 = editor.constant(f"{name}/int8", np.rint(weight / steps).astype(np.int8))
        inputs = [codes, int8, step, editor.constant(f"{name}/steps", steps), zero, "", *layer.bias]
        tame, rest = f"{name}/tame" if wild.size else name, f"{name}/rest"
        nodes = [helper.make_node("MatMulIntegerToFloat", inputs, [tame], domain=DOMAIN)]
        if wild.size:
            rows = editor.constant(f"{name}/rows", layer.weight[wild])
            nodes += [helper.make_node("MatMul", [apart, rows], [rest]), helper.make_node("Add", [rest, tame], [name])]
        editor.replace(layer.nodes[-1])
        editor.replace(layer.nodes[0], *shared, *nodes)
        shared = []


def _smoothing(peaks: Floats, weight_peaks: Floats) -> Floats:
    # A channel that is quiet on the calibration photographs may not be on others, so none counts as below the median.
    peaks, weight_peaks = (np.maximum(each, np.median(each) + 1e-6) for each in (peaks, weight_peaks))
    factors: Floats = peaks**SMOOTHING / weight_peaks ** (1 - SMOOTHING)
    return factors
