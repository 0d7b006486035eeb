"""Stands in for `pycuda.driver`, with the kernels' own source running on the CPU.

It is stricter than a GPU. Every call needs the context on its thread. A stream does nothing until it is synchronised,
new memory is garbage, and an allocation ends at a page that cannot be touched.
"""

import ctypes
import mmap
import struct
import subprocess
import threading
from collections import Counter
from pathlib import Path

import numpy as np

from virreq_sdk.cuda import compiler

LIBC = ctypes.CDLL(None)


def build_library(folder, program):
    exports = "\n".join(f"EXPORT_KERNEL({name})" for name in compiler.signatures(program))
    (folder / "kernels.cpp").write_text(f'#include "emulator.h"\n{program}\n{exports}\n')
    flags = [
        "-std=c++17",
        "-O1",
        "-ffp-contract=off",
        "-fno-gnu-unique",
        "-shared",
        "-fPIC",
        f"-I{Path(__file__).parent}",
    ]
    subprocess.run(["g++", *flags, "kernels.cpp", "-o", "kernels.so"], cwd=folder, check=True)
    return ctypes.PyDLL(str(folder / "kernels.so"))  # it keeps the GIL, since the emulator's state is global


def view(pointer, shape, dtype):
    """Device memory as an array."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), dtype).reshape(shape)


class Error(Exception):
    pass


class OutOfMemoryError(Error):
    pass


class Allocation:
    def __init__(self, driver, nbytes):
        usable = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self.driver, self.nbytes, self.pages = driver, nbytes, mmap.mmap(-1, usable + mmap.PAGESIZE)
        end = ctypes.addressof(ctypes.c_char.from_buffer(self.pages)) + usable
        assert LIBC.mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
        self.pointer = end - nbytes
        ctypes.memset(self.pointer, 0xAB, nbytes)
        driver.allocated += nbytes

    def __int__(self):
        return self.pointer

    def __del__(self):
        self.driver.allocated -= self.nbytes


class Context:
    def __init__(self, driver):
        self.driver = driver

    def push(self):
        self.driver.stacks.setdefault(threading.get_ident(), []).append(self)

    def pop(self):
        self.driver.stacks[threading.get_ident()].pop()

    def synchronize(self):
        self.driver.note("context.synchronize")


class Stream:
    def __init__(self, driver):
        self.driver, self.queue, self.handle = driver, [], id(self)
        driver.streams[self.handle] = self

    def enqueue(self, name, action):
        self.driver.note(name)
        assert all(thread == threading.get_ident() for thread, _ in self.queue), "two threads share a stream"
        self.queue.append((threading.get_ident(), action))

    def synchronize(self):
        self.driver.note("synchronize")
        while self.queue:
            self.queue.pop(0)[1]()


class Function:
    def __init__(self, library, name):
        self.name, self.entry = name, getattr(library, f"launch_{name}")
        self.entry.restype = ctypes.c_char_p

    def prepare(self, arg_types):
        self.format = arg_types
        return self

    def prepared_async_call(self, grid, block, stream, *args):
        assert isinstance(grid, tuple) and all(type(side) is int and side > 0 for side in grid + block)
        assert max(grid[1:], default=1) <= 65535 and block[0] <= 1024 and block[0] % 32 == 0 and block[1:] == (1, 1)
        packed, sides = struct.pack(self.format, *args), (ctypes.c_uint * 3)(*(*grid, 1, 1)[:3])

        def run():
            if fault := self.entry(sides, block[0], packed, ctypes.c_size_t(len(packed))):
                raise Error(f"{self.name}: {fault.decode()}")

        stream.enqueue(self.name, run)


class Driver:
    """Its attributes mirror those of the module."""

    Error, MemoryError = Error, OutOfMemoryError

    def __init__(self, library, gpus=2):
        self.library, self.gpu_name, self.capacity, self.allocated = library, "Emulated GPU", 1 << 32, 0
        self.calls, self.stacks, self.streams, self.pinned = Counter(), {}, {}, []
        driver = self

        class Device:
            count = staticmethod(lambda: gpus)

            def __init__(self, index):
                self.name = lambda: driver.gpu_name
                self.compute_capability = lambda: (9, 0)
                self.retain_primary_context = lambda: Context(driver)

        self.Device = Device

    def note(self, name):
        assert self.stacks.get(threading.get_ident()), f"{name} was called without a context"
        self.calls[name] += 1

    def init(self):
        if not self.Device.count():
            raise Error("cuInit failed: no CUDA-capable device is detected")

    def Stream(self, flags):
        self.note("Stream")
        return Stream(self)

    def mem_alloc(self, nbytes):
        self.note("mem_alloc")
        if self.allocated + nbytes > self.capacity:
            raise OutOfMemoryError("cuMemAlloc failed: out of memory")
        return Allocation(self, nbytes)

    def pagelocked_empty(self, shape, dtype):
        self.note("pagelocked_empty")
        self.pinned.append(np.full(shape, 0xCD, dtype))
        return self.pinned[-1]

    def memcpy_htod_async(self, dest, src, stream):
        assert any(src.base is buffer for buffer in self.pinned)
        stream.enqueue("upload", lambda: ctypes.memmove(dest, src.ctypes.data, src.nbytes))

    def memcpy_dtoh_async(self, dest, src, stream):
        assert any(dest.base is buffer for buffer in self.pinned)
        self.calls["downloaded bytes"] += dest.nbytes
        stream.enqueue("download", lambda: ctypes.memmove(dest.ctypes.data, src, dest.nbytes))

    def memset_d8_async(self, dest, data, size, stream):
        stream.enqueue("memset", lambda: ctypes.memset(dest, data, size))

    def module_from_buffer(self, buffer):
        self.note("module_from_buffer")
        assert buffer.startswith(b"\x7fELF")
        return self

    def get_function(self, name):
        return Function(self.library, name)
