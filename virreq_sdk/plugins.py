"""Finds a model family or a backend by its name: among ours, or in a package that registered one."""

import importlib
import importlib.util
from importlib.metadata import entry_points
from typing import Any


def find(name: str, package: str, attribute: str, group: str) -> Any:
    """The attribute of the package's module of that name, else the group's entry point of that name, else None."""
    module = f"{package}.{name}"
    exists = name.isidentifier() and importlib.util.find_spec(module)
    if exists and (own := getattr(importlib.import_module(module), attribute, None)):
        return own
    return next((point.load() for point in entry_points(group=group, name=name)), None)
