"""Which devices work on this machine, and what to do about the others."""

from collections.abc import Callable

from virreq_sdk.backends.cuda import open_provider
from virreq_sdk.backends.engines import open_tensorrt
from virreq_sdk.backends.wheels import check_one_wheel, require_onnxruntime
from virreq_sdk.errors import DeviceError, MissingExtraError


def device_report() -> dict[str, str]:
    """For each device, "ok" or why not, with the remedy. A GPU is really tried, so this may take seconds."""
    checks: dict[str, Callable[[], object]] = {"cpu": _check_cpu, "cuda": open_provider, "tensorrt": open_tensorrt}
    return {device: _verdict(check) for device, check in checks.items()}


def _check_cpu() -> None:
    check_one_wheel()
    require_onnxruntime()


def _verdict(check: Callable[[], object]) -> str:
    try:
        check()
    except (DeviceError, MissingExtraError) as error:
        return str(error)
    return "ok"
