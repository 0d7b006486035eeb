"""What runs the stock models. Each is loaded on first use, as virreq's graphs are, and only PyTorch imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

Model = Callable[[Mapping[str, Any]], dict[str, Any]]  # `np.asarray` reads an output, which may also be passed back in
Engine = Callable[[str], Model]


def open_engine(kind: str, folder: Path, threads: int | None) -> Engine:
    """`kind` is "fp32", "bf16" or "onnx". The folder holds the exports, and the checkpoints of the paper's networks."""
    return cache(partial(_onnx, folder, threads) if kind == "onnx" else partial(_eager, kind, folder, threads))


def _onnx(folder: Path, threads: int | None, name: str) -> Model:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or one model's threads slow the next
    session = onnxruntime.InferenceSession(folder / f"{name}.onnx", options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))


@dataclass(frozen=True)
class _Output:
    """Stays in bf16 until it is read."""

    tensor: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return self.tensor.float().contiguous().numpy()


def _eager(kind: str, folder: Path, threads: int | None, name: str) -> Model:
    import torch

    from benchmarks.peers.stock import stock_model

    if threads:
        torch.set_num_threads(threads)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[kind]
    model = stock_model(name, folder).to(dtype)

    def tensor(value: Any) -> torch.Tensor:
        given = value.tensor if isinstance(value, _Output) else torch.from_numpy(np.array(value))
        return given.to(dtype) if given.dtype != torch.int32 else given

    @torch.inference_mode()
    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        outputs = model(**{name: tensor(value) for name, value in inputs.items()})
        return dict(zip(model.outputs, map(_Output, outputs), strict=True))

    return run
