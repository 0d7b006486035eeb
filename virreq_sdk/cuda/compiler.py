"""The kernels' source, compiled by NVRTC and cached."""

import hashlib
import importlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from virreq_sdk import probe_loop
from virreq_sdk.errors import DeviceError
from virreq_sdk.files import cache_folder, write_file

FILES = ("common.cu", "partition.cu", "probe_loop.cu", "mask_head.cu")
WARP = 32
THREADS = 256  # in a block
NMS_THREADS = 1024
STRIP_ROWS = 16


def source() -> str:
    """All kernels as one program, headed by the constants that they share with Python."""
    constants = {
        "WARP": WARP,
        "THREADS": THREADS,
        "NMS_THREADS": NMS_THREADS,
        "STRIP_ROWS": STRIP_ROWS,
        "LEVELS": len(probe_loop.STRIDES),
        "FINEST_STRIDE": probe_loop.STRIDES[0],
        "PAD_MULTIPLE": probe_loop.PAD_MULTIPLE,
        "MASK_CHANNELS": probe_loop.MASK_CHANNELS,
        "OFFSET_UNIT": probe_loop.OFFSET_UNIT,
        "SCORE_FLOOR": probe_loop.SCORE_FLOOR,
        "NMS_IOU": probe_loop.NMS_IOU,
        "MAX_CANDIDATES": probe_loop.MAX_CANDIDATES,
        "MAX_INSTANCES": probe_loop.MAX_INSTANCES,
    }
    lines = [f"constexpr {type(value).__name__} {name} = {value};" for name, value in constants.items()]
    lines += [f'#line 1 "{name}"\n{Path(__file__).with_name(name).read_text(encoding="utf-8")}' for name in FILES]
    return "\n".join(lines)


def signatures(program: str) -> dict[str, str]:
    """Each kernel's parameters in the notation of `struct`. PyCUDA checks nothing, so they are read from the source."""
    kernels = re.findall(r'extern "C" __global__ void __launch_bounds__\(\w+\)\s+(\w+)\(([^)]*)\)', program)
    scalars = {"int": "i", "float": "f"}
    return {
        name: "".join("P" if "*" in each else scalars[each.split()[0]] for each in parameters.split(","))
        for name, parameters in kernels
    }


def cubin(program: str, architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90"."""
    # Without contraction, a kernel rounds as NumPy does, except where it says fmaf.
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--fmad=false"]
    name = hashlib.sha256(repr([program, options, _nvrtc("Version")]).encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / f"{name}.cubin"
    if (code := read_sealed(path)) is None:
        code = _compile(program, options, architecture)
        with suppress(OSError):  # a read-only cache costs only a second at each start
            write_sealed(path, code)
    return code


def write_sealed(path: Path, data: bytes) -> None:
    """Cache compiled code behind its digest. Loading a damaged copy could crash the process."""
    write_file(path, hashlib.sha256(data).digest() + data)


def read_sealed(path: Path) -> bytes | None:
    """What `write_sealed` stored, or None if the file is missing or damaged."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        digest, data = file.read(hashlib.sha256().digest_size), file.read()
    return data if hashlib.sha256(data).digest() == digest else None


def _compile(program: str, options: list[bytes], architecture: str) -> bytes:
    (handle,) = _nvrtc("CreateProgram", program.encode(), b"virreq.cu", 0, [], [])
    try:
        _nvrtc("CompileProgram", handle, len(options), options)
        code = bytearray(*_nvrtc("GetCUBINSize", handle))
        _nvrtc("GetCUBIN", handle, code)
        return bytes(code)
    except DeviceError:
        log = bytearray(*_nvrtc("GetProgramLogSize", handle))
        _nvrtc("GetProgramLog", handle, log)
        cause = next((line for line in log.decode(errors="replace").splitlines() if "error" in line), "no log")
        raise DeviceError(
            f"NVRTC cannot compile the kernels for {architecture} ({cause}): install an NVRTC that supports this GPU"
        ) from None
    finally:
        _nvrtc("DestroyProgram", handle)


def _nvrtc(function: str, *arguments: object) -> list[Any]:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
    except (ImportError, RuntimeError) as error:  # the latter if the bindings do not find the library
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"NVRTC does not load ({cause}): add virreq's 'gpu' extra") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"nvrtc{function} failed with {status.name}: reinstall virreq's 'gpu' extra")
    return list(results)
