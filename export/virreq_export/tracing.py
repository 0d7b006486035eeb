"""A PyTorch module to its portable ONNX graph."""

import logging
import warnings

import onnx
import torch

from virreq_export.sources import GraphSource

OPSET = 18


def trace(source: GraphSource) -> onnx.ModelProto:
    example = tuple(torch.from_numpy(source.samples[0][name].copy()) for name in source.inputs)
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, low in enumerate(shapes.min) if low != shapes.max[axis]}
        for shapes in source.inputs.values()
    )
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's notes on its own internals
        program = torch.onnx.export(
            source.module.eval(),
            example,
            input_names=list(source.inputs),
            output_names=list(source.outputs),
            dynamic_shapes=dynamic,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    model: onnx.ModelProto = program.model_proto
    # Stack traces name the exporting machine's files, and would make equal graphs hash differently.
    graph = model.graph
    for part in (graph, *graph.node, *graph.initializer, *graph.value_info, *graph.input, *graph.output):
        part.ClearField("metadata_props")
    return model
