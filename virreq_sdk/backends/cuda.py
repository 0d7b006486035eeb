"""ONNX Runtime's CUDA provider. Outputs stay on the GPU, and go into the next graph or a kernel by address."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from virreq_sdk.backends.base import Graph, Tensor
from virreq_sdk.backends.gpu import PRECISION, GpuBackend
from virreq_sdk.backends.graph_files import for_onnxruntime
from virreq_sdk.backends.wheels import check_one_wheel, require_onnxruntime
from virreq_sdk.bundle import Bundle
from virreq_sdk.cuda.device import DeviceTensor, Gpu
from virreq_sdk.cuda.opening import open_gpu
from virreq_sdk.errors import DeviceError

PROVIDER = "CUDAExecutionProvider"
MEMORY = "cuda"  # the provider's name for where it keeps tensors
FLOAT_NAMES = {"float": "float32", "double": "float64"}  # ONNX names the other types as NumPy does


def open_provider(index: int = 0) -> Gpu:
    """A GPU on which the provider has run a graph. One that is listed may still fail to load."""
    check_one_wheel()
    gpu = open_gpu(index)
    require_onnxruntime(extra="gpu")
    import onnxruntime.datasets

    if PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError("this onnxruntime is built without CUDA: uninstall it, then add virreq's 'gpu' extra")
    with redirect_stdout(sys.stderr):  # it prints its remarks
        onnxruntime.preload_dlls()  # CUDA's and cuDNN's libraries from their wheels
    trial = CudaGraph(Path(onnxruntime.datasets.get_example("sigmoid.onnx")), gpu, threads=1)
    trial({each.name: np.zeros(each.shape, np.float32) for each in trial.session.get_inputs()})
    return gpu


class CudaGraph:
    def __init__(self, model: Path, gpu: Gpu, threads: int | None) -> None:
        import onnxruntime

        from virreq_sdk.backends.cpu import session_options

        self.gpu = gpu
        # The default, an exhaustive search, would stall on every new image size.
        providers = [(PROVIDER, {"device_id": str(gpu.index), "cudnn_conv_algo_search": "HEURISTIC"})]
        try:
            self.session = onnxruntime.InferenceSession(model, session_options(threads), providers, enable_fallback=0)
        except Exception as error:  # its errors share no narrower base
            raise _failure(f"cannot load {model.name}", error) from error
        if self.session.get_providers()[0] != PROVIDER:  # it logs the cause, and carries on with the CPU
            raise DeviceError(
                "ONNX Runtime's CUDA provider does not load: install the CUDA and cuDNN that it was built for "
                '(pip install "onnxruntime-gpu[cuda,cudnn]"), and a driver that supports them'
            )
        self.outputs = [output.name for output in self.session.get_outputs()]

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with self.gpu.work() as work:
            tensors = {name: work.tensor(source) for name, source in inputs.items()}
        binding = self.session.io_binding()  # one for each run, so threads share none and no output is overwritten
        for name, tensor in tensors.items():
            binding.bind_input(name, MEMORY, self.gpu.index, tensor.dtype.type, tensor.shape, tensor.pointer)
        for name in self.outputs:
            binding.bind_output(name, MEMORY, self.gpu.index)
        try:
            self.session.run_with_iobinding(binding)  # it waits for its own stream
        except Exception as error:
            raise _failure("failed", error) from error
        values = zip(self.outputs, binding.get_outputs(), strict=True)
        return {name: self._tensor(value, owner=(value, binding, self.session)) for name, value in values}

    def _tensor(self, value: Any, owner: object) -> DeviceTensor:
        kind = value.data_type().removeprefix("tensor(").removesuffix(")")
        return DeviceTensor(
            self.gpu, value.data_ptr(), tuple(value.shape()), np.dtype(FLOAT_NAMES.get(kind, kind)), owner
        )


def _failure(what: str, error: Exception) -> DeviceError:
    return DeviceError(f"ONNX Runtime {what} on the GPU ({error}): run `virreq doctor`, or use device='cpu'")


class CudaBackend(GpuBackend):
    def __init__(self, bundle: Bundle, index: int = 0, threads: int | None = None) -> None:
        super().__init__(bundle, open_provider(index), "cuda")
        self.threads = threads

    def load(self, name: str) -> Graph:
        return CudaGraph(for_onnxruntime(self.bundle, name, PRECISION), self.gpu, self.threads)


BACKEND = CudaBackend
