"""Backends, and the choice among them."""

from virreq_sdk.backends.base import Backend, Tensor
from virreq_sdk.bundle import Bundle
from virreq_sdk.errors import DeviceError, require

__all__ = ["Backend", "Tensor", "open_backend"]


def open_backend(bundle: Bundle, device: str, threads: int | None) -> Backend:
    if device not in ("auto", "cpu"):
        raise DeviceError(f"unknown device {device!r}: choose 'auto' or 'cpu'")
    require("onnxruntime", extra="cpu")
    from virreq_sdk.backends.cpu import CpuBackend

    return CpuBackend(bundle, threads)
