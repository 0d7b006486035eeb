"""ONNX Runtime on the CPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from virreq_sdk.backends.base import Backend, Graph, Tensor
from virreq_sdk.backends.graph_files import for_onnxruntime
from virreq_sdk.bundle import Bundle


def session_options(threads: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 3
    # Each graph has its own threads. Left spinning after a run, they would slow the next graph down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # it keeps a plan for every input shape, and sizes vary with the image
    return options


class CpuGraph:
    def __init__(self, model: Path | bytes, threads: int | None = None) -> None:
        self.session = onnxruntime.InferenceSession(model, session_options(threads), providers=["CPUExecutionProvider"])
        self.outputs = [output.name for output in self.session.get_outputs()]

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.outputs, self.session.run(self.outputs, dict(inputs)), strict=True))


class CpuBackend(Backend):
    device = "cpu"

    def __init__(self, bundle: Bundle, threads: int | None = None, precision: str = "int8") -> None:
        super().__init__(bundle)
        self.threads = threads
        self.precision = precision

    def load(self, name: str) -> Graph:
        return CpuGraph(for_onnxruntime(self.bundle, name, self.precision), self.threads)
