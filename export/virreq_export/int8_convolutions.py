"""The CPU variant of a convolutional graph: static int8, with tensors left in 8 bits from layer to layer."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import helper

from virreq_export.cpu_variant import DOMAIN, WEIGHT_LIMIT
from virreq_export.graph_editor import GraphEditor
from virreq_export.ranges import value_ranges
from virreq_export.sources import Sample

HEADROOM = 1.1  # other images exceed the calibration's range a little


def int8_convolutions(
    model: onnx.ModelProto, calibration: Sequence[Sample], chosen: Callable[[str], bool]
) -> onnx.ModelProto:
    """Quantise the dense convolutions whose weights' names are chosen, and the sums and poolings between them."""
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    editor = GraphEditor(model.graph)
    steps: dict[str, onnx.NodeProto] = {}  # by their result, which is after their ReLU if they have one
    for node in editor.nodes:
        dense = node.op_type == "Conv" and all(each.i == 1 for each in node.attribute if each.name == "group")
        between = node.op_type in ("Add", "MaxPool") and all(name in steps for name in node.input)
        if between or (dense and node.input[1] in editor.constants and chosen(node.input[1])):
            relu = editor.below(node, "Relu") if node.op_type != "MaxPool" else None
            steps[(relu or node).output[0]] = node

    ranges = value_ranges(model, [*steps, *(node.input[0] for node in steps.values())], calibration)
    coder = _Coder(editor, ranges)
    for result, node in steps.items():
        editor.replace(editor.producer[result])
        editor.replace(node, *coder.rewrite(node, result))
    editor.commit()  # drops the float tensors that only quantised layers read
    return model


class _Coder:
    """Writes the quantised nodes. A range that starts at 0 clips as a ReLU does, so ReLUs need no node."""

    def __init__(self, editor: GraphEditor, ranges: dict[str, tuple[float, float]]) -> None:
        self.editor = editor
        self.ranges = ranges
        self.steps: dict[str, float] = {}  # of the tensors that exist in 8 bits
        self.weights: set[str] = set()

    def rewrite(self, node: onnx.NodeProto, result: str) -> list[onnx.NodeProto]:
        source, nodes = node.input[0], []
        if source not in self.steps:
            codes, *grid = self._new(source)
            nodes.append(helper.make_node("QuantizeLinear", [source, *grid], [codes]))
        if node.op_type == "MaxPool":
            self.ranges[result] = self.ranges[source]
        codes, *grid = self._new(result)
        if node.op_type == "MaxPool":
            new = helper.make_node("MaxPool", _names(source)[:1], [codes])
        elif node.op_type == "Add":
            new = helper.make_node(
                "QLinearAdd", [*_names(source), *_names(node.input[1]), *grid], [codes], domain=DOMAIN
            )
        else:
            weight, bias = self._parameters(node)
            new = helper.make_node("QLinearConv", [*_names(source), *weight, *grid, *bias], [codes])
        new.attribute.extend(node.attribute)
        return [*nodes, new, helper.make_node("DequantizeLinear", [codes, *grid], [result])]

    def _new(self, name: str) -> list[str]:
        low, high = (HEADROOM * bound for bound in self.ranges[name])
        step = self.steps[name] = (high - low) / 255 or 1.0
        _, step_name, zero_name = names = _names(name)
        self.editor.constant(step_name, np.array(step, np.float32))
        self.editor.constant(zero_name, np.array(round(-low / step), np.uint8))
        return names

    def _parameters(self, conv: onnx.NodeProto) -> tuple[list[str], list[str]]:
        """Levels may share a weight, but each has its own bias, since that is counted in the input's steps."""
        weight, names = self.editor.value(conv.input[1]), _names(conv.input[1])
        bias = self.editor.value(conv.input[2]) if len(conv.input) > 2 else np.zeros(len(weight))
        # A channel that training has silenced has next to no weights, and its bias would overflow 32 bits.
        steps = np.abs(weight).max(axis=(1, 2, 3)) / WEIGHT_LIMIT
        steps = np.maximum(steps, steps.max() * 1e-3 or 1).astype(np.float32)
        if conv.input[1] not in self.weights:
            self.weights.add(conv.input[1])
            codes = np.rint(weight / steps[:, None, None, None]).astype(np.int8)
            for name, array in zip(names, (codes, steps, np.zeros(len(steps), np.int8)), strict=True):
                self.editor.constant(name, array)
        counts = np.clip(np.rint(bias / (steps * self.steps[conv.input[0]])), -(2**30), 2**30).astype(np.int32)
        return names, [self.editor.constant(f"{conv.output[0]}/bias", counts)]


def _names(tensor: str) -> list[str]:
    return [f"{tensor}/static/{part}" for part in ("codes", "step", "zero")]
