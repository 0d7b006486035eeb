"""The TensorRT backend, which needs no ONNX Runtime. Engines are built on first use, and kept in the user's cache.

They hold code, so they are never read from a bundle.
"""

import hashlib
import platform
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from virreq_sdk.arrays import Array
from virreq_sdk.backends.engines import Engine, build_plan, open_tensorrt
from virreq_sdk.backends.gpu import PRECISION, GpuBackend
from virreq_sdk.backends.graph_files import self_contained
from virreq_sdk.bundle import Bundle, ShapeRange
from virreq_sdk.cuda.compiler import read_sealed, write_sealed
from virreq_sdk.errors import DeviceError
from virreq_sdk.files import PathLike, cache_folder

RECIPE = 1  # raised whenever `build_plan` would build something else
TOLERANCE = 0.05  # on the relative error of an fp16 engine


def build_engines(bundle_folder: PathLike, index: int = 0) -> list[Path]:
    """Build the engine of every graph for this machine's GPU, unless it is in the cache. Returns their files."""
    backend = TensorRtBackend(Bundle(bundle_folder), index)
    for name in backend.bundle.manifest.graphs:
        backend.load(name)
    return [backend.engine_file(name) for name in backend.bundle.manifest.graphs]


class TensorRtBackend(GpuBackend):
    def __init__(self, bundle: Bundle, index: int = 0, threads: int | None = None) -> None:
        self._trt, gpu = open_tensorrt(index)
        super().__init__(bundle, gpu, "tensorrt")
        target = RECIPE, self._trt.__version__, gpu.name, gpu.architecture, platform.system(), platform.machine()
        self._folder = cache_folder() / "engines" / _digest(target)

    def engine_file(self, name: str) -> Path:
        entry, hashes = self.bundle.graph(name), self.bundle.manifest.files
        sources = [hashes.get(entry.variants.get(precision, "")) for precision in ("fp32", PRECISION)]
        return self._folder / f"{_digest((sources, entry.inputs))}.engine"

    def load(self, name: str) -> Engine:
        if engine := self._cached(name):
            return engine
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock"):  # builds share the timing cache, and would disturb each other's timings
            return self._cached(name) or self._build(name)

    def _cached(self, name: str) -> Engine | None:
        if plan := read_sealed(self.engine_file(name)):
            with suppress(DeviceError):  # stale for a reason that the file's name does not cover
                return Engine(self._trt, self.gpu, name, plan)
        return None

    def _build(self, name: str) -> Engine:
        print(f"Building the TensorRT engine of {name}. This is done once, and may take minutes.", file=sys.stderr)
        plan, engine = self._built(name, "fp32")
        if PRECISION in self.bundle.graph(name).variants:
            half_plan, half = self._built(name, PRECISION)
            if fault := precision_fault(half, engine, self.bundle.graph(name).inputs):
                warnings.warn(f"{name} runs in fp32 on the {self.gpu.name}, since in fp16 {fault}", stacklevel=2)
            else:
                plan, engine = half_plan, half
        write_sealed(self.engine_file(name), plan)
        return engine

    def _built(self, name: str, precision: str) -> tuple[bytes, Engine]:
        model = self_contained(self.bundle, name, precision)
        with self.gpu.work():
            plan = build_plan(self._trt, model, self.bundle.graph(name).inputs, self._folder / "timings.cache")
        return plan, Engine(self._trt, self.gpu, name, plan)


def precision_fault(half: Engine, full: Engine, shapes: Mapping[str, ShapeRange]) -> str | None:
    """The export held fp16 to PyTorch on real inputs, but on a CPU, which hides overflow. This runs on the GPU."""
    for shade in (None, 0, 255):
        inputs = {name: sample(shapes[name].usual, dtype, shade) for name, dtype in full.inputs.items()}
        found, expected = half(inputs), full(inputs)
        for name in expected:
            values, truth = np.asarray(found[name], np.float64), np.asarray(expected[name], np.float64)
            if (np.isfinite(truth) & ~np.isfinite(values)).any():
                return f"{name!r} overflows"
            # Norms blow the rounding errors of a blank image up, so there it only has to stay finite.
            if shade is None and np.linalg.norm(values - truth) > TOLERANCE * np.linalg.norm(truth):
                return f"{name!r} is off by more than {TOLERANCE:.0%}"
    return None


def sample(shape: tuple[int, ...], dtype: np.dtype[np.generic], shade: int | None = None) -> Array:
    """A made-up input: pixels of one shade or of noise, indices of 0 and 1, or rows of about unit length."""
    random = np.random.default_rng(0)
    if dtype == np.uint8:
        return random.integers(256, size=shape, dtype=np.uint8) if shade is None else np.full(shape, shade, dtype)
    if dtype.kind != "f":
        return random.integers(2, size=shape).astype(dtype)
    return np.asarray(random.standard_normal(shape, np.float32) / max(shape[-1:], default=1) ** 0.5, dtype)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


BACKEND = TensorRtBackend
