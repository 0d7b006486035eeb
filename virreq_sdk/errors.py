"""The errors that the SDK raises on purpose. Each message is one line: the cause, then the remedy."""

import importlib.util
import re

from pydantic import ValidationError


class VirreqError(Exception):
    """The base of all of them."""

    def __str__(self) -> str:
        return one_line(super().__str__())


class InputError(VirreqError, ValueError):
    """An image, label, point, mask or file cannot be used."""


class MissingFileError(InputError, FileNotFoundError):
    """A file that was named is not there."""


class BundleError(VirreqError):
    """A bundle is missing or damaged, or could not be built."""


class DeviceError(VirreqError):
    """The device that was asked for cannot be had."""


class MissingExtraError(VirreqError, ImportError):
    """An optional dependency is not installed."""


def require(*modules: str, extra: str) -> None:
    """Check that the top-level modules of an extra are installed, without importing them."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        subject = f"{', '.join(missing)} {'are' if missing[1:] else 'is'}"
        raise MissingExtraError(f"{subject} not installed: add virreq's '{extra}' extra (pip install \".[{extra}]\")")


def one_line(text: str) -> str:
    """Messages quote arrays and other libraries, whose text may run over several lines."""
    return re.sub(r"[\r\n]\s*", " ", text.strip())


def first_fault(error: ValidationError) -> str:
    """One line on what is wrong with a validated file."""
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
