"""A backend that runs the portable fp32 graphs on the CPU, to tell what int8 costs. Another runtime fits in alike."""

from collections.abc import Mapping

import numpy as np
import onnxruntime

from virreq_sdk.backends.base import Backend, Graph, Tensor
from virreq_sdk.backends.graph_files import self_contained
from virreq_sdk.bundle import Bundle


class ExactBackend(Backend):
    device = "exact"

    def __init__(self, bundle: Bundle, index: int, threads: int | None) -> None:
        super().__init__(bundle)
        self.options = onnxruntime.SessionOptions()
        self.options.intra_op_num_threads = threads or 0

    def load(self, name: str) -> Graph:
        file = self_contained(self.bundle, name, "fp32")  # checked against its hash, and known to name no other file
        session = onnxruntime.InferenceSession(file, self.options, ["CPUExecutionProvider"])
        outputs = [output.name for output in session.get_outputs()]

        def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            arrays = {name: np.asarray(tensor) for name, tensor in inputs.items()}
            return dict(zip(outputs, session.run(outputs, arrays), strict=True))

        return run
