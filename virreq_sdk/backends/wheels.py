"""ONNX Runtime comes in two wheels, which overwrite each other."""

from importlib import metadata

from virreq_sdk.errors import DeviceError, require

WHEELS = ("onnxruntime", "onnxruntime-gpu")


def require_onnxruntime(extra: str = "cpu") -> None:
    require("onnxruntime", extra=extra)
    try:
        import onnxruntime
    except ImportError as error:
        raise DeviceError(f"onnxruntime does not load ({error}): {_reinstall(extra)}") from None
    if not hasattr(onnxruntime, "InferenceSession"):
        raise DeviceError(f"onnxruntime is damaged, as removing one of its two wheels leaves it: {_reinstall(extra)}")


def check_one_wheel() -> None:
    if all(any(metadata.distributions(name=wheel)) for wheel in WHEELS):
        raise DeviceError(f"{' and '.join(WHEELS)} are both installed and overwrite each other: {_reinstall('gpu')}")


def _reinstall(extra: str) -> str:
    return f"run `pip uninstall -y {' '.join(WHEELS)}`, then `pip install {WHEELS[extra == 'gpu']}`"
