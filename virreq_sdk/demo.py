"""The photographs that scikit-image installs, which the demo and the export use."""

import importlib.util
from pathlib import Path

from virreq_sdk.errors import require
from virreq_sdk.knowledge import Knowledge

PHOTO = "astronaut.png"  # Eileen Collins, by NASA; in the public domain
KNOWLEDGE = Knowledge(things="person|astronaut[face, hair, spacesuit], helmet, rocket", stuff="flag")


def installed_photo(name: str) -> Path:
    require("skimage", extra="export")
    spec = importlib.util.find_spec("skimage")
    assert spec and spec.origin
    return Path(spec.origin).parent / "data" / name
