"""Which devices work on this machine, and what to do about the others."""

from collections.abc import Callable
from importlib import metadata

from virreq_sdk.errors import DeviceError, MissingExtraError, require

WHEELS = ("onnxruntime", "onnxruntime-gpu")


def device_report() -> dict[str, str]:
    """For each device, "ok" or why not, with the remedy. A GPU is really tried, so this may take seconds."""
    from virreq_sdk.backends.cuda import open_provider
    from virreq_sdk.backends.engines import open_tensorrt

    checks: dict[str, Callable[[], object]] = {"cpu": _check_cpu, "cuda": open_provider, "tensorrt": open_tensorrt}
    return {device: _verdict(check) for device, check in checks.items()}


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


def _check_cpu() -> None:
    check_one_wheel()
    require_onnxruntime()


def _verdict(check: Callable[[], object]) -> str:
    try:
        check()
    except (DeviceError, MissingExtraError) as error:
        return str(error)
    return "ok"
