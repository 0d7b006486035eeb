"""Starts the driver, and hands out a GPU only once its kernels are known to work."""

import importlib
import threading
from typing import Any

from virreq_sdk.cuda.device import Gpu
from virreq_sdk.cuda.self_check import check_kernels
from virreq_sdk.errors import DeviceError

_gpus: dict[int, Gpu] = {}
_opening = threading.Lock()


def open_gpu(index: int = 0) -> Gpu:
    """The process's one handle on a GPU. Its kernels have been checked against NumPy."""
    with _opening:
        if index not in _gpus:
            gpu = Gpu(_driver(), index)
            check_kernels(gpu)
            _gpus[index] = gpu
        return _gpus[index]


def _driver() -> Any:
    try:
        driver = importlib.import_module("pycuda.driver")
    except ModuleNotFoundError as error:
        raise DeviceError(f"{error.name} is not installed: add virreq's 'gpu' extra (pip install \".[gpu]\")") from None
    except ImportError as error:
        raise DeviceError(f"PyCUDA does not load ({error}): install NVIDIA's driver") from None
    try:
        driver.init()
    except driver.Error as error:
        raise DeviceError(f"CUDA finds no GPU ({error}): check `nvidia-smi` and CUDA_VISIBLE_DEVICES") from None
    return driver
