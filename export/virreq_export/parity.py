"""The gate that every graph passes before it enters a bundle: it must agree with PyTorch on real inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from virreq_export.sources import GraphSource
from virreq_sdk.arrays import Array
from virreq_sdk.backends.cpu import CpuGraph
from virreq_sdk.errors import BundleError

# The length of the difference over the length of PyTorch's output. 0.2 is a cosine of 0.98.
TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "int8": 0.2}


def expected_outputs(source: GraphSource) -> list[list[Array]]:
    """PyTorch's outputs for each sample."""
    reference = source.reference or source.module.eval()
    with torch.no_grad():
        inputs = ([torch.from_numpy(sample[name].copy()) for name in source.inputs] for sample in source.samples)
        return [[output.numpy() for output in reference(*tensors)] for tensors in inputs]


def check(source: GraphSource, file: Path, precision: str, expected: Sequence[Sequence[Array]]) -> float:
    """The worst relative error of a graph's file. Raises if it is too large."""
    graph, worst = CpuGraph(file), 0.0
    for sample, wanted in zip(source.samples, expected, strict=True):
        outputs = graph(sample)
        for name, truth in zip(source.outputs, wanted, strict=True):
            error = relative_error(np.asarray(outputs[name]), truth)
            if not error <= TOLERANCE[precision]:  # NaN fails too
                raise BundleError(
                    f"the {precision} graph {source.name} disagrees with PyTorch on {name!r} (relative error "
                    f"{error:.2g}, over {TOLERANCE[precision]}), so no bundle was written"
                )
            worst = max(worst, error)
    return worst


def relative_error(found: Array, truth: Array) -> float:
    if found.shape != truth.shape:
        return np.inf
    exact = truth.astype(np.float64)
    return float(np.linalg.norm(found - exact) / max(float(np.linalg.norm(exact)), 1e-12))
