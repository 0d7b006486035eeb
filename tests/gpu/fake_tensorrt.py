"""Stands in for `tensorrt` 11, which has no precision flags. Its engines run ONNX Runtime on the emulator's memory.

It holds the backend to the rules in TensorRT's documentation. Enums and `Dims` are those of the real tensorrt-rtx.
"""

import json
import types
from pathlib import Path

import numpy as np
import tensorrt_rtx as real

from tests.gpu.fake_driver import view
from virreq_sdk.backends.cpu import CpuGraph

TYPES = {"float": real.float32, "float16": real.float16, "uint8": real.uint8, "int32": real.int32, "int64": real.int64}


def make_module(driver, version="11.1.0.106"):
    trt = types.ModuleType("tensorrt")
    trt.__version__, trt.driver = version, driver
    trt.built, trt.timings_seen, trt.tamper = [], [], lambda model, output: output
    shared = "ILogger nptype TensorIOMode NetworkDefinitionCreationFlag ExecutionContextAllocationStrategy"
    for name in shared.split():
        setattr(trt, name, getattr(real, name))
    trt.Builder, trt.Runtime = (lambda log: Builder(trt, log)), (lambda log: Runtime(trt, log))
    trt.OnnxParser = OnnxParser
    return trt


def refuse(log, message, result=False):
    log.log(real.ILogger.Severity.ERROR, message)
    return result


class OnnxParser:
    def __init__(self, network, log):
        self._network = network

    def parse_from_file(self, model):
        self._network["model"] = model
        return True


class IOptimizationProfile(dict):
    def set_shape(self, input, min, opt, max):
        self[input] = min, max


class ITimingCache(bytes):
    def serialize(self):
        return self + b"+"


class IBuilderConfig:
    def __init__(self, trt):
        self._trt, self._profile = trt, {}

    def add_optimization_profile(self, profile):
        self._profile = profile
        return 0

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._trt.timings_seen.append(bytes(cache))
        return cache != b"foreign"


class Builder:
    def __init__(self, trt, log):
        trt.driver.note("Builder")
        self._trt = trt

    def create_network(self, flags):
        assert flags == 1 << int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return {}

    def create_builder_config(self):
        return IBuilderConfig(self._trt)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        self._trt.built.append(Path(network["model"]).name)
        return json.dumps({**network, "profile": config._profile, "version": self._trt.__version__}).encode()


class Runtime:
    def __init__(self, trt, log):
        trt.driver.note("Runtime")
        self._trt, self._log = trt, log

    def deserialize_cuda_engine(self, serialized_engine):
        plan = json.loads(serialized_engine)
        if plan["version"] != self._trt.__version__:
            return refuse(self._log, "Version tag does not match", None)
        return ICudaEngine(self._trt, self._log, plan)


class ICudaEngine:
    def __init__(self, trt, log, plan):
        self._trt, self._log, self._plan = trt, log, plan
        self._graph = CpuGraph(Path(plan["model"]), threads=1)
        self._inputs = {each.name: each for each in self._graph.session.get_inputs()}
        self._tensors = self._inputs | {each.name: each for each in self._graph.session.get_outputs()}
        self._output_shapes = {}

    def __del__(self):
        self._trt.driver.calls["engines freed"] += 1

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return TYPES[self._tensors[name].type[len("tensor(") : -1]]

    def create_execution_context(self, strategy):
        assert strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        self._trt.driver.note("create_execution_context")
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses, self._memory, self._busy = engine, {}, {}, None, False

    def set_input_shape(self, name, shape):
        assert not self._busy, "a context was changed while its stream was running"
        fixed = self._engine._inputs[name].shape
        low, high = self._engine._plan["profile"].get(name, (fixed, fixed))
        if len(shape) != len(low) or not all(a <= side <= b for a, side, b in zip(low, shape, high, strict=True)):
            return refuse(self._engine._log, f"Set dimension {list(shape)} does not satisfy any optimization profiles")
        self._shapes[name], self._memory = tuple(real.Dims(shape)), None
        return True

    def get_tensor_shape(self, name):
        engine, key = self._engine, repr(sorted(self._shapes.items()))
        if key not in engine._output_shapes:
            outputs = engine._graph({each: np.zeros(shape, self._dtype(each)) for each, shape in self._shapes.items()})
            engine._output_shapes[key] = {each: output.shape for each, output in outputs.items()}
        return real.Dims(engine._output_shapes[key][name])

    def update_device_memory_size_for_shapes(self):
        return 1000

    def set_device_memory(self, memory, size):
        self._memory = view(memory, size, np.uint8)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory != 0 and memory % 256 == 0

    def execute_async_v3(self, stream_handle):
        engine = self._engine
        assert self._addresses.keys() == engine._tensors.keys() and len(self._memory) >= 1000

        def run():
            self._memory[:] = 0xEE
            inputs = {
                name: view(self._addresses[name], shape, self._dtype(name)) for name, shape in self._shapes.items()
            }
            for name, output in engine._graph(inputs).items():
                view(self._addresses[name], output.shape, output.dtype)[...] = engine._trt.tamper(
                    engine._plan["model"], output
                )
            self._busy = False

        self._busy = True
        engine._trt.driver.streams[stream_handle].enqueue("execute", run)
        return True

    def _dtype(self, name):
        return real.nptype(self._engine.get_tensor_dtype(name))


CLASSES = (
    OnnxParser,
    IOptimizationProfile,
    ITimingCache,
    IBuilderConfig,
    Builder,
    Runtime,
    ICudaEngine,
    IExecutionContext,
)
