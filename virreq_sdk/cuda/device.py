"""One GPU through PyCUDA, on its primary context, which TensorRT, ONNX Runtime and torch use too."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from virreq_sdk.arrays import Array
from virreq_sdk.cuda import compiler
from virreq_sdk.cuda.pool import SMALLEST, Lease, Pool
from virreq_sdk.errors import DeviceError

NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: other libraries' work on the default stream does not hold ours up


class Gpu:
    def __init__(self, driver: Any, index: int) -> None:
        # PyCUDA's objects can be destroyed only under their context, which the interpreter's exit does not arrange.
        # This reference keeps them until the driver ends the process.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if index >= (count := driver.Device.count()):
            raise DeviceError(f"there is no GPU {index}: CUDA finds {count}, numbered from 0")
        device = driver.Device(index)
        self.driver = driver
        self.index = index
        self.name: str = device.name()
        self.architecture = "sm_{}{}".format(*device.compute_capability())
        self.memory = Pool(driver.mem_alloc, driver.MemoryError)
        self.pinned = Pool(lambda size: driver.pagelocked_empty(size, np.uint8), driver.MemoryError)
        self.idle_streams: list[Any] = []

        program = compiler.source()
        code = compiler.cubin(program, self.architecture)
        try:
            self.context = device.retain_primary_context()
        except driver.Error as error:
            raise self.failure(error) from error
        with self.work():
            self.module = driver.module_from_buffer(code)
            self.kernels = {
                name: self.module.get_function(name).prepare(parameters)
                for name, parameters in compiler.signatures(program).items()
            }

    def work(self) -> Work:
        return Work(self)

    def tensor(self, source: Any) -> DeviceTensor:
        """An array on this GPU. One that is there already, such as a torch tensor, is not copied."""
        if isinstance(source, DeviceTensor) and source.gpu is self:
            return source
        with self.work() as work:
            return work.tensor(source)

    def failure(self, error: Exception) -> DeviceError:
        full = isinstance(error, self.driver.MemoryError)
        remedy = "close some scenes, or free the GPU of other work" if full else "check `nvidia-smi`, or use the CPU"
        return DeviceError(f"GPU {self.index} failed ({error}): {remedy}")


class DeviceTensor:
    """A C-contiguous array on a GPU. `owner` is what keeps its memory."""

    __slots__ = ("_host", "dtype", "gpu", "owner", "pointer", "shape")

    def __init__(self, gpu: Gpu, pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> None:
        self.gpu = gpu
        self.pointer = pointer
        self.shape = shape
        self.dtype = dtype
        self.owner = owner
        self._host: Array | None = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._host is None:
            with self.gpu.work() as work:
                self._host = work.download(self)
        return np.array(self._host, dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.pointer, False), "version": 3}


class Work:
    """A `with` block of calls on one stream, from any thread. It waits for them once, at its end.

    Until then it keeps every buffer that it touched. So between blocks nothing is in flight, and any thread may use
    or drop any tensor. A thread has its stream to itself, and leaves it to the next block.
    """

    __slots__ = ("_held", "gpu", "stream")

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.stream: Any = None
        self._held: list[object] = []

    def __enter__(self) -> Work:
        self.gpu.context.push()
        try:
            self.stream = self.gpu.idle_streams.pop()
        except IndexError:
            try:
                self.stream = self.gpu.driver.Stream(NON_BLOCKING)
            except BaseException:
                self.gpu.context.pop()
                raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        gpu = self.gpu
        try:
            self.stream.synchronize()
        except gpu.driver.Error as late:  # a kernel's fault shows only here
            error = late
        finally:
            self._held.clear()
            gpu.idle_streams.append(self.stream)
            gpu.context.pop()  # a context left on a thread aborts the process at its exit
        if isinstance(error, gpu.driver.Error):
            raise gpu.failure(error) from error

    def scratch(self, nbytes: int, zeroed: bool = False) -> int:
        """The address of memory that lasts as long as this block."""
        pointer = int(self._lease(self.gpu.memory, nbytes).buffer)
        if zeroed:
            self.gpu.driver.memset_d8_async(pointer, 0, nbytes, self.stream)
        return pointer

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
        lease = self._lease(self.gpu.memory, math.prod(shape) * dtype.itemsize)
        return DeviceTensor(self.gpu, int(lease.buffer), shape, dtype, lease)

    def tensor(self, source: Any) -> DeviceTensor:
        """See `Gpu.tensor`."""
        if isinstance(source, DeviceTensor):
            tensor = source if source.gpu is self.gpu else self.upload(np.asarray(source))[0]
        elif interface := getattr(source, "__cuda_array_interface__", None):
            shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
            # PyCUDA's arrays state their strides even if they are the usual ones.
            for axis, stride in enumerate(interface.get("strides") or ()):
                if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
                    raise DeviceError("a tensor on the GPU must be C-contiguous: call its contiguous() first")
            self.gpu.context.synchronize()  # its maker's stream is unknown
            tensor = DeviceTensor(self.gpu, interface["data"][0], shape, dtype, source)
        else:
            tensor = self.upload(np.asarray(source))[0]
        self._held.append(tensor)
        return tensor

    def upload(self, *arrays: Array) -> list[DeviceTensor]:
        """Arrays of any strides, in one transfer."""
        starts = [0]
        for array in arrays:
            starts.append(starts[-1] + -(-array.nbytes // SMALLEST) * SMALLEST)
        staging = self._lease(self.gpu.pinned, starts[-1]).buffer[: starts[-1]]
        lease = self._lease(self.gpu.memory, starts[-1])
        pointer, tensors = int(lease.buffer), []
        for array, start in zip(arrays, starts, strict=False):
            np.ndarray(array.shape, array.dtype, staging, start)[...] = array
            tensors.append(DeviceTensor(self.gpu, pointer + start, array.shape, array.dtype, lease))
        if staging.size:
            self.gpu.driver.memcpy_htod_async(pointer, staging, self.stream)
        return tensors

    def download(self, tensor: DeviceTensor) -> Array:
        """A new array. This waits for the calls so far."""
        nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
        staging = self._lease(self.gpu.pinned, nbytes).buffer[:nbytes]
        if nbytes:
            self.gpu.driver.memcpy_dtoh_async(staging, tensor.pointer, self.stream)
            self.stream.synchronize()
        return np.ndarray(tensor.shape, tensor.dtype, staging).copy()

    def launch(self, kernel: str, grid: tuple[int, ...], *arguments: int, threads: int = compiler.THREADS) -> None:
        """Arguments are addresses and numbers. A grid without blocks has nothing to do."""
        if all(grid):
            self.gpu.kernels[kernel].prepared_async_call(grid, (threads, 1, 1), self.stream, *arguments)

    def _lease(self, pool: Pool, nbytes: int) -> Lease:
        self._held.append(lease := pool.take(nbytes))
        return lease


def blocks(items: int, per_block: int = compiler.THREADS) -> int:
    return -(-items // per_block)
