"""Backends, and the choice among them.

A module here, or an entry point in the group "virreq.backends", is named after its device. The module's `BACKEND`, or
the entry point, is called with the bundle, the device's number and the thread count.
"""

import importlib.util
import logging
import re
import sys
import warnings

from virreq_sdk import plugins
from virreq_sdk.backends.base import Backend, Tensor
from virreq_sdk.backends.wheels import require_onnxruntime
from virreq_sdk.bundle import Bundle
from virreq_sdk.errors import DeviceError, MissingExtraError

__all__ = ["Backend", "Tensor", "open_backend"]

log = logging.getLogger("virreq")


def open_backend(bundle: Bundle, device: str, threads: int | None) -> Backend:
    """`device` is "auto", "cpu", "cuda", "tensorrt" or a plug-in's. The last three take a number, as in "cuda:1"."""
    if device == "auto":
        backend = _best(bundle, threads)
        log.info("device 'auto' chose %s", backend.device)
        return backend
    if device == "cpu":
        require_onnxruntime()
        from virreq_sdk.backends.cpu import CpuBackend

        return CpuBackend(bundle, threads)
    named = re.fullmatch(r"([\w.-]+)(?::([0-9]+))?", str(device))
    if not (named and (found := plugins.find(named[1], __name__, "BACKEND", "virreq.backends"))):
        raise DeviceError(
            f"unknown device {device!r}: choose 'auto', 'cpu', 'cuda' or 'tensorrt', or as in 'cuda:1', "
            "or install its plug-in"
        )
    opened: Backend = found(bundle, int(named[2] or 0), threads)
    return opened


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
