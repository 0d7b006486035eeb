"""Reused buffers. Allocating on a GPU is slow, and freeing waits for all of its work."""

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

SMALLEST = 256  # TensorRT's alignment, and an empty tensor needs an address too


def size_class(nbytes: int) -> int:
    return max(SMALLEST, 1 << (nbytes - 1).bit_length())


class Lease:
    """A buffer, which goes back to its pool with the last reference to this. That needs no CUDA context."""

    __slots__ = ("_idle", "buffer")

    def __init__(self, buffer: Any, idle: list[Any]) -> None:
        self.buffer = buffer
        self._idle = idle

    def __del__(self) -> None:
        self._idle.append(self.buffer)


class Pool:
    """Buffers in powers of two. PyCUDA's own pool will not do: it needs a context on the thread that drops one."""

    def __init__(self, allocate: Callable[[int], Any], out_of_memory: type[Exception]) -> None:
        self._allocate = allocate
        self._out_of_memory = out_of_memory
        self._idle: dict[int, list[Any]] = defaultdict(list)

    def take(self, nbytes: int) -> Lease:
        size = size_class(nbytes)
        idle = self._idle[size]
        try:
            return Lease(idle.pop(), idle)
        except IndexError:
            return Lease(self._new(size), idle)

    def stock(self, nbytes: int, copies: int) -> None:
        """Have idle buffers of every size up to this one."""
        sizes = [1 << bits for bits in range(SMALLEST.bit_length() - 1, size_class(nbytes).bit_length())]
        leases = [self.take(size) for size in sizes * copies]
        leases.clear()

    def _new(self, size: int) -> Any:
        try:
            return self._allocate(size)
        except self._out_of_memory:
            gc.collect()  # scenes that were dropped without being closed still hold their features
            for idle in list(self._idle.values()):
                idle.clear()
            return self._allocate(size)
