"""Backends, and the choice among them."""

import importlib.util
import logging
import re
import sys
import warnings

from virreq_sdk.backends.base import Backend, Tensor
from virreq_sdk.backends.diagnosis import require_onnxruntime
from virreq_sdk.bundle import Bundle
from virreq_sdk.errors import DeviceError, MissingExtraError

__all__ = ["Backend", "Tensor", "open_backend"]

log = logging.getLogger("virreq")


def open_backend(bundle: Bundle, device: str, threads: int | None) -> Backend:
    """`device` is "auto", "cpu", "cuda" or "tensorrt". The last two may name a GPU, as in "cuda:1"."""
    if device == "auto":
        backend = _best(bundle, threads)
        log.info("device 'auto' chose %s", backend.device)
        return backend
    if device == "cpu":
        require_onnxruntime()
        from virreq_sdk.backends.cpu import CpuBackend

        return CpuBackend(bundle, threads)
    if not (named := re.fullmatch(r"(cuda|tensorrt)(?::([0-9]+))?", str(device))):
        raise DeviceError(f"unknown device {device!r}: choose 'auto', 'cpu', 'cuda' or 'tensorrt', or as in 'cuda:1'")
    if named[1] == "cuda":
        from virreq_sdk.backends.cuda import CudaBackend

        return CudaBackend(bundle, int(named[2] or 0), threads)
    from virreq_sdk.backends.tensorrt import TensorRtBackend

    return TensorRtBackend(bundle, int(named[2] or 0))


def _best(bundle: Bundle, threads: int | None) -> Backend:
    """Without PyCUDA nothing is tried. With it, the user meant to have a GPU, and hears why one goes unused."""
    devices = ["tensorrt"] * _installed("tensorrt") + ["cuda"] if _installed("pycuda") else []
    for device in devices:
        try:
            return open_backend(bundle, device, threads)
        except (DeviceError, MissingExtraError) as error:
            warnings.warn(f"device 'auto' passes over {device!r}: {error}", stacklevel=4)
    return open_backend(bundle, "cpu", threads)


def _installed(module: str) -> bool:
    return sys.modules.get(module) is not None or importlib.util.find_spec(module) is not None
