"""The errors that the SDK raises on purpose. Each message is one line: the cause, then the remedy."""

import importlib.util

from pydantic import ValidationError


class VirreqError(Exception):
    """The base of all of them."""


class InputError(VirreqError, ValueError):
    """An image, label, point, mask or file cannot be used."""


class BundleError(VirreqError):
    """A bundle is missing or damaged, or could not be built."""


class DeviceError(VirreqError):
    """The device that was asked for cannot be had."""


class MissingExtraError(VirreqError, ImportError):
    """An optional dependency is not installed."""


def require(*modules: str, extra: str) -> None:
    """Check that the top-level modules of an extra are installed, without importing them."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise MissingExtraError(
            f"{', '.join(missing)} is not installed: add virreq's '{extra}' extra (pip install \".[{extra}]\")"
        )


def first_fault(error: ValidationError) -> str:
    """One line on what is wrong with a validated file."""
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
