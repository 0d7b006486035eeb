"""TensorRT 10 and 11: building an engine from an ONNX file, and running it. `trt` is the library's module."""

import importlib
import logging
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from virreq_sdk.backends.base import Tensor
from virreq_sdk.bundle import ShapeRange
from virreq_sdk.cuda.compiler import read_sealed, write_sealed
from virreq_sdk.cuda.device import DeviceTensor, Gpu, Work
from virreq_sdk.cuda.opening import open_gpu
from virreq_sdk.errors import DeviceError

OLDEST = (10, 1)  # the first with `set_device_memory`

log = logging.getLogger("virreq.tensorrt")
_loggers: dict[Any, Any] = {}  # by module


def open_tensorrt(index: int = 0) -> tuple[Any, Gpu]:
    """The library, and a GPU on which it starts."""
    try:
        trt = importlib.import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"TensorRT does not load ({error}): add virreq's 'tensorrt' extra, or use a Jetson's own"
        ) from None
    if tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
        raise DeviceError(f"TensorRT {trt.__version__} is too old: install {OLDEST[0]}.{OLDEST[1]} or later")
    gpu = open_gpu(index)
    with gpu.work():
        _create(trt, trt.Runtime)
    return trt, gpu


def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the whole process, so there is one, and it stays alive."""
    if trt in _loggers:
        return _loggers[trt]

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.first_error = ""

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                self.first_error = self.first_error or message
            log.debug("%s", message)

    return _loggers.setdefault(trt, Logger())


def failure(trt: Any, what: str, remedy: str = "use device='cuda', or another version of TensorRT") -> DeviceError:
    """A call only says that it failed. The cause is the first error that it logged; the rest follow from that."""
    cause, logger(trt).first_error = logger(trt).first_error, ""
    return DeviceError(f"TensorRT {what} ({cause or 'it logged no cause'}): {remedy}")


def _create(trt: Any, kind: Any) -> Any:
    logger(trt).first_error = ""
    try:
        return kind(logger(trt))
    except TypeError:  # how the bindings report that the library returned no object
        raise failure(trt, "does not start", "install a build that matches this GPU and its driver") from None


def build_plan(trt: Any, model: Path, inputs: Mapping[str, ShapeRange], timings: Path | None = None) -> bytes:
    """A serialised engine for the current GPU. `timings` caches the builder's measurements for later builds."""
    builder = _create(trt, trt.Builder)
    # Precision is in the file. Version 11 knows no other way, and this flag makes 10 behave alike.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse_from_file(str(model)):
        raise failure(trt, f"cannot parse {model.name}")

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    if dynamic := {name: shapes for name, shapes in inputs.items() if shapes.min != shapes.max}:
        for name, shapes in dynamic.items():
            profile.set_shape(name, shapes.min, shapes.usual, shapes.max)
        if config.add_optimization_profile(profile) < 0:
            raise failure(trt, f"refuses the shapes of {model.name}")
    if timings:
        measured = config.create_timing_cache(read_sealed(timings) or b"")
        if measured is None or not config.set_timing_cache(measured, False):  # from another driver, say
            measured, logger(trt).first_error = config.create_timing_cache(b""), ""
            config.set_timing_cache(measured, False)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failure(trt, f"cannot build {model.name}")
    if timings:
        write_sealed(timings, bytes(measured.serialize()))
    return bytes(plan)


class Engine:
    """A loaded plan. Each running thread has an execution context to itself, and leaves it to the next."""

    def __init__(self, trt: Any, gpu: Gpu, name: str, plan: bytes) -> None:
        self._trt, self._gpu, self._name = trt, gpu, name
        with gpu.work():
            runtime = _create(trt, trt.Runtime)
            engine = runtime.deserialize_cuda_engine(plan)
            if engine is None:
                raise failure(trt, f"cannot load the engine of {name}")
            # The finalizer empties these in order, under the GPU's context, whichever thread drops the engine.
            self._idle_contexts: list[Any] = []
            self._engine = [engine]
            weakref.finalize(self, _release, gpu, self._idle_contexts, self._engine, [runtime])

            names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            dtypes = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}
            self.inputs = {
                name: dtypes[name] for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            }
            self.outputs = {name: dtype for name, dtype in dtypes.items() if name not in self.inputs}

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if inputs.keys() != self.inputs.keys():
            raise DeviceError(f"the graph {self._name} takes {sorted(self.inputs)}, not {sorted(inputs)}")
        context = None
        try:
            with self._gpu.work() as work:
                context = self._take_context()
                return self._enqueue(work, context, {name: work.tensor(source) for name, source in inputs.items()})
        finally:
            if context is not None:  # only now has its stream finished with it
                self._idle_contexts.append(context)

    def _take_context(self) -> Any:
        try:
            return self._idle_contexts.pop()
        except IndexError:
            # Left to itself, every context would hold the memory for the largest shapes of its graph.
            context = self._engine[0].create_execution_context(
                self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
        if context is None:
            raise failure(self._trt, f"cannot run {self._name}")
        return context

    def _enqueue(self, work: Work, context: Any, inputs: dict[str, DeviceTensor]) -> dict[str, Tensor]:
        for name, tensor in inputs.items():
            if tensor.dtype != self.inputs[name]:
                raise DeviceError(f"the graph {self._name} takes {name!r} as {self.inputs[name]}, not {tensor.dtype}")
            if not context.set_input_shape(name, tensor.shape):
                what = f"built {self._name} for other shapes of {name!r} than {tensor.shape}"
                raise failure(self._trt, what, "use device='cuda', which takes any")
        shapes = {name: context.get_tensor_shape(name) for name in self.outputs}
        # Inputs that do not fit together give a length of -1, which len() refuses.
        if any(shape.__len__() < 0 or min(shape, default=0) < 0 for shape in shapes.values()):
            raise failure(self._trt, f"cannot tell the shapes of {self._name}'s outputs from those of its inputs")
        outputs = {name: work.empty(tuple(shapes[name]), dtype) for name, dtype in self.outputs.items()}

        nbytes = context.update_device_memory_size_for_shapes()
        context.set_device_memory(work.scratch(nbytes), nbytes)
        bound = all(context.set_tensor_address(name, tensor.pointer) for name, tensor in (inputs | outputs).items())
        if not (bound and context.execute_async_v3(work.stream.handle)):
            raise failure(self._trt, f"cannot run {self._name}")
        return {**outputs}


def _release(gpu: Gpu, *holders: list[Any]) -> None:
    gpu.context.push()
    try:
        for holder in holders:
            holder.clear()
    finally:
        gpu.context.pop()
