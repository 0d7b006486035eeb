"""Real pixels for parity checks and calibration: the photographs that scikit-image installs."""

from virreq_sdk.demo import installed_photo
from virreq_sdk.images import Photo


def parity_photos() -> list[Photo]:
    return [Photo.open(installed_photo(name)) for name in ("motorcycle_right.png", "chelsea.png")]


def calibration_photos() -> list[Photo]:
    return [Photo.open(installed_photo(name)) for name in ("astronaut.png", "coffee.png", "rocket.jpg")]
