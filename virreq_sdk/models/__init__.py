"""Model families, one module each. A module names its class `FAMILY`, or `REFINER` if it wraps a Type-II family."""

from typing import Any

from virreq_sdk import plugins
from virreq_sdk.backends import Backend
from virreq_sdk.bundle import FamilyEntry
from virreq_sdk.errors import BundleError
from virreq_sdk.models.base import Effort, Family, TypeI, TypeII
from virreq_sdk.texts import Texts

GROUPS = {"family": "virreq.families", "refiner": "virreq.refiners"}  # of the entry points, for other packages


def open_families(backend: Backend, effort: Effort) -> tuple[TypeI[Any], TypeII[Any]]:
    """The two families of the backend's bundle."""
    manifest = backend.bundle.manifest
    texts = {name: Texts(backend, name) for name in manifest.text_encoders}
    type1, type2 = (_class("family", each)(each, backend, texts, effort) for each in (manifest.type1, manifest.type2))
    if not (isinstance(type1, TypeI) and isinstance(type2, TypeII)):
        raise backend.bundle.damaged("its families answer the wrong types of request")
    return type1, _class("refiner", manifest.refiner)(type2, manifest.refiner) if manifest.refiner else type2


def _class(role: str, entry: FamilyEntry) -> Any:
    found = plugins.find(entry.family, __name__, role.upper(), GROUPS[role])
    if not (isinstance(found, type) and issubclass(found, Family)):
        raise BundleError(f"the bundle needs the model {role} {entry.family!r}: upgrade virreq or install its plug-in")
    return found
