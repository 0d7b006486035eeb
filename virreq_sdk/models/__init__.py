"""Model families, one module each. A module names its class `FAMILY`."""

import importlib
import importlib.util
from importlib.metadata import entry_points
from typing import Any

from virreq_sdk.backends import Backend
from virreq_sdk.bundle import FamilyEntry
from virreq_sdk.errors import BundleError
from virreq_sdk.models import bpr
from virreq_sdk.models.base import Effort, Family, TypeI, TypeII
from virreq_sdk.texts import Texts


def open_families(backend: Backend, effort: Effort) -> tuple[TypeI[Any], TypeII[Any]]:
    """The two families of the backend's bundle."""
    manifest = backend.bundle.manifest
    texts = {name: Texts(backend, name) for name in manifest.text_encoders}
    type1, type2 = (_family_class(entry)(entry, backend, texts, effort) for entry in (manifest.type1, manifest.type2))
    if not (isinstance(type1, TypeI) and isinstance(type2, TypeII)):
        raise backend.bundle.damaged("its families answer the wrong types of request")
    if manifest.refiner and manifest.refiner.family != bpr.NAME:
        raise BundleError(f"the bundle needs the refiner {manifest.refiner.family!r}: upgrade virreq")
    return type1, bpr.Refined(type2, manifest.refiner) if manifest.refiner else type2


def _family_class(entry: FamilyEntry) -> type[Family]:
    module = f"{__name__}.{entry.family}"
    if entry.family.isidentifier() and importlib.util.find_spec(module):
        found = getattr(importlib.import_module(module), "FAMILY", None)
    else:
        found = next((point.load() for point in entry_points(group="virreq.families", name=entry.family)), None)
    if not (isinstance(found, type) and issubclass(found, Family)):
        raise BundleError(f"the bundle needs the model family {entry.family!r}: upgrade virreq or install its plug-in")
    return found
