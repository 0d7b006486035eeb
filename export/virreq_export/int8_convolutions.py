"""The CPU variant of a convolutional graph: static int8, with tensors left in 8 bits from layer to layer."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import helper

from virreq_export.cpu_variant import DOMAIN, WEIGHT_LIMIT
from virreq_export.graph_editor import GraphEditor
from virreq_export.parity import relative_error
from virreq_export.ranges import Range, value_ranges
from virreq_export.sources import Sample
from virreq_sdk.backends.cpu import CpuGraph

HEADROOM = 1.25  # other images exceed the calibration's range a little
SPIKE = 1.5  # times a tensor's usual peak: a ResNet spikes on a few photographs, which would coarsen the grid for all
ENCODER_ERROR = 0.12  # the relative error of any output that an encoder in int8 may cause
FLOAT_SHARES = (0, 0.25, 0.5, 0.75)  # of the encoder's layers, from its start

Choice = Callable[[str], bool]  # of convolutions, by the names of their weights


def int8_network(
    model: onnx.ModelProto, calibration: Sequence[Sample], head: Choice, encoder: Choice
) -> onnx.ModelProto:
    """Quantise the head, and as much of the encoder's end as bears it: ImageNet weights amplify early noise.

    Three in four calibration inputs must bear it, so that neither an easy one nor one with a spike decides.
    """
    weights = [node.input[1] for node in model.graph.node if node.op_type == "Conv"]
    late, always = list(filter(encoder, weights)), set(filter(head, weights))
    exact = CpuGraph(model.SerializeToString())
    for share in FLOAT_SHARES:
        chosen = always.union(late[round(share * len(late)) :]).__contains__
        trial = int8_convolutions(copy.deepcopy(model), calibration, chosen)
        graph = CpuGraph(trial.SerializeToString())
        errors = [
            max(relative_error(np.asarray(found[name]), np.asarray(truth[name])) for name in truth)
            for found, truth in zip(map(graph, calibration), map(exact, calibration), strict=True)
        ]
        if np.quantile(errors, 0.75) <= ENCODER_ERROR:
            return trial
    return int8_convolutions(model, calibration, head)


def int8_convolutions(model: onnx.ModelProto, calibration: Sequence[Sample], chosen: Choice) -> onnx.ModelProto:
    """Quantise the chosen dense convolutions, and the sums and poolings between them."""
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    editor = GraphEditor(model.graph)
    layers: dict[str, onnx.NodeProto] = {}  # by their result, which is after their ReLU if they have one
    for node in editor.nodes:
        dense = node.op_type == "Conv" and all(each.i == 1 for each in node.attribute if each.name == "group")
        between = node.op_type in ("Add", "MaxPool") and all(name in layers for name in node.input)
        if between or (dense and node.input[1] in editor.constants and chosen(node.input[1])):
            relu = editor.below(node, "Relu") if node.op_type != "MaxPool" else None
            layers[(relu or node).output[0]] = node

    ranges = value_ranges(model, [*layers, *(node.input[0] for node in layers.values())], calibration, axes=(0, 2, 3))
    coder = _Coder(editor, ranges)
    for result, node in layers.items():
        editor.replace(editor.producer[result])
        editor.replace(node, *coder.rewrite(node, result))
    editor.commit()  # drops the float tensors that only quantised layers read
    return model


class _Coder:
    """Writes the quantised nodes. A range that starts at 0 clips as a ReLU does, so ReLUs need no node."""

    def __init__(self, editor: GraphEditor, ranges: dict[str, Range]) -> None:
        self.editor = editor
        self.ranges = ranges
        self.steps: dict[str, float] = {}  # of the tensors that exist in 8 bits
        self.weights: set[str] = set()

    def rewrite(self, node: onnx.NodeProto, result: str) -> list[onnx.NodeProto]:
        source, nodes = node.input[0], []
        if source not in self.steps:
            codes, *grid = self._new(source, self.ranges[source])
            nodes.append(helper.make_node("QuantizeLinear", [source, *grid], [codes]))
        codes, *grid = self._new(result, self.ranges[source if node.op_type == "MaxPool" else result])
        if node.op_type == "MaxPool":
            new = helper.make_node("MaxPool", _names(source)[:1], [codes])
        elif node.op_type == "Add":
            inputs = [*_names(source), *_names(node.input[1]), *grid]
            new = helper.make_node("QLinearAdd", inputs, [codes], domain=DOMAIN)
        else:
            *weight, bias = self._parameters(node, result)
            new = helper.make_node("QLinearConv", [*_names(source), *weight, *grid, bias], [codes])
        new.attribute.extend(node.attribute)
        return [*nodes, new, helper.make_node("DequantizeLinear", [codes, *grid], [result])]

    def _new(self, name: str, values: Range) -> list[str]:
        low, high = HEADROOM * float(values.low.min(initial=0)), HEADROOM * float(values.high.max(initial=0))
        low, high = max(low, -SPIKE * values.usual_peak), min(high, SPIKE * values.usual_peak)
        step = self.steps[name] = (high - low) / 255 or 1.0
        _, step_name, zero_name = names = _names(name)
        self.editor.constant(step_name, np.array(step, np.float32))
        self.editor.constant(zero_name, np.array(round(-low / step), np.uint8))
        return names

    def _parameters(self, conv: onnx.NodeProto, result: str) -> list[str]:
        """The names of the weight's codes, steps and zeros, and of the bias. Levels may share a weight."""
        editor, (source, weight_name, *bias_name) = self.editor, conv.input
        weight = editor.value(weight_name)
        steps = np.abs(weight).max(axis=(1, 2, 3)) / WEIGHT_LIMIT
        # A channel that training has silenced has next to no weights, and its bias would overflow 32 bits.
        steps = np.maximum(steps, steps.max() * 1e-3 or 1)
        codes = np.rint(weight / steps[:, None, None, None])
        if weight_name not in self.weights:
            self.weights.add(weight_name)
            arrays = codes.astype(np.int8), steps, np.zeros(len(steps), np.int8)
            for name, array in zip(_names(weight_name), arrays, strict=True):
                editor.constant(name, array)
        # Inputs after a ReLU have a large mean, so rounding the weights shifts each output. The bias shifts it back.
        bias = (weight - codes * steps[:, None, None, None]).sum(axis=(2, 3)) @ self.ranges[source].mean
        bias += sum(map(editor.value, bias_name))
        counts = np.clip(np.rint(bias / (steps * np.float64(self.steps[source]))), -(2**30), 2**30)
        return [*_names(weight_name), editor.constant(f"{result}/bias", counts.astype(np.int32))]


def _names(tensor: str) -> list[str]:
    return [f"{tensor}/static/{part}" for part in ("codes", "step", "zero")]
