"""A trained ResNet spikes on a few photographs. One of those in the calibration must not spoil int8 for the rest."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from virreq_export.int8_convolutions import int8_network
from virreq_export.parity import relative_error
from virreq_sdk.backends.cpu import CpuGraph


def test_a_spike_in_the_calibration_leaves_int8_exact_for_other_inputs():
    random = np.random.default_rng(0)
    weight = numpy_helper.from_array(random.standard_normal((8, 8, 3, 3), np.float32), "encoder.weight")
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph([helper.make_node("Conv", ["x", weight.name], ["y"])], "conv", x, y, [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    unseen, *calibration = ({"x": random.standard_normal((1, 8, 16, 16), np.float32)} for _ in range(7))
    calibration[-1]["x"][0, 0, 5, 5] = 500

    exact = CpuGraph(model.SerializeToString())(unseen)["y"]
    quantised = int8_network(model, calibration, head=lambda _: False, encoder=lambda _: True)
    assert "QLinearConv" in [node.op_type for node in quantised.graph.node]
    assert relative_error(CpuGraph(quantised.SerializeToString())(unseen)["y"], exact) < 0.05
