"""The fp16 variant, run by ONNX's reference evaluator, which overflows as a GPU does. ONNX Runtime's CPU does not."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from virreq_export.gpu_variant import fp16


def graph(body, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18]> test (float[N, 64] x) => (float[N, K] y) {{ {body} }}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def run(model, x):
    return ReferenceEvaluator(model).run(None, {"x": x})[0]


def types(model):
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    known = {info.name: info.type.tensor_type.elem_type for info in (*inferred.value_info, *inferred.output)}
    return {node.op_type: known[node.output[0]] for node in model.graph.node}


X = np.random.default_rng(0).uniform(1, 2, (3, 64)).astype(np.float32)
EYE = np.eye(64, dtype=np.float32)


def test_products_are_halved_and_the_interface_is_kept():
    source = graph("a = MatMul(x, w)  b = Relu(a)  y = Softmax(b)", w=EYE)
    expected, model = run(source, X), fp16(source, [{"x": X}])
    onnx.checker.check_model(model, full_check=True)
    found = types(model)
    assert (found["MatMul"], found["Relu"], found["Softmax"]) == (TensorProto.FLOAT16,) * 2 + (TensorProto.FLOAT,)
    assert [tensor.data_type for tensor in model.graph.initializer] == [TensorProto.FLOAT16]
    assert run(model, X).dtype == np.float32
    np.testing.assert_allclose(run(model, X), expected, rtol=5e-3)


@pytest.mark.parametrize(
    ("body", "weights", "calibration"),
    [
        # The calibration is too quiet to show that these squares overflow.
        ("a = MatMul(x, w)  b = Mul(a, a)  c = ReduceSum(b, axes)  y = Sqrt(c)", {"axes": np.array([1])}, X / 100),
        ("a = MatMul(x, w)  y = MatMul(a, w)", {}, X),
        ("a = MatMul(x, w)  y = Mul(a, tiny)", {"tiny": np.array(1e-9, np.float32)}, X),
    ],
    ids=["sum of squares", "large product", "tiny constant"],
)
def test_what_fp16_cannot_hold_stays_in_fp32(body, weights, calibration):
    source = graph(body, w=300 * EYE, **weights)
    expected, model = run(source, X), fp16(source, [{"x": calibration}])
    assert any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    np.testing.assert_allclose(run(model, X), expected, rtol=5e-3)
