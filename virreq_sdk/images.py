"""Whatever a user calls an image, as upright 8-bit RGB that the SDK owns."""

import hashlib
import io
import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from virreq_sdk.arrays import Array, Pixels
from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike
from virreq_sdk.geometry import Box, Size

ImageSource = PathLike | bytes | bytearray | memoryview | Image.Image | Array
Channels = Literal["rgb", "bgr"]


class Photo:
    """An image's pixels, and where they came from."""

    def __init__(self, pixels: Pixels, path: Path | None = None, file_sha256: str | None = None) -> None:
        pixels.flags.writeable = False
        self.pixels = pixels  # (height, width, 3)
        self.path = path
        self.file_sha256 = file_sha256
        self.box = Box(0, 0, pixels.shape[1], pixels.shape[0])

    @classmethod
    def open(cls, source: ImageSource, channels: Channels = "rgb") -> "Photo":
        if channels not in ("rgb", "bgr"):
            raise InputError(f"channels is 'rgb' or 'bgr', not {channels!r}")
        if isinstance(source, np.ndarray):
            return cls(_from_array(source, channels))
        if channels == "bgr":
            raise InputError("channels='bgr' is for arrays: files and PIL images know their own channel order")
        if isinstance(source, Image.Image):
            return cls(_decode(source, "the image"))
        if isinstance(source, (bytes, bytearray, memoryview)):
            return cls(_decode(bytes(source), "the image data"), None, hashlib.sha256(source).hexdigest())
        if isinstance(source, (str, os.PathLike)):
            data = Path(source).read_bytes()
            return cls(_decode(data, os.fspath(source)), Path(source).absolute(), hashlib.sha256(data).hexdigest())
        raise InputError(f"an image is a path, encoded bytes, a PIL image or an array, not {type(source).__name__}")

    @cached_property
    def pixels_sha256(self) -> str:
        return hashlib.sha256(self.pixels.data).hexdigest()

    def resized(self, size: Size, box: Box | None = None) -> Pixels:
        """A box of the image, by default all of it, stretched to (width, height) without aliasing."""
        pixels: Array = self.pixels[(box or self.box).slices()]
        # Exact halving is several times faster than an arbitrary ratio. An odd side would shift the picture.
        while all(side % 2 == 0 and side >= 4 * goal for side, goal in zip(pixels.shape[1::-1], size, strict=True)):
            pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        # INTER_AREA averages only if neither side grows, so shrinking and growing are two steps.
        shrunk = min(size[0], pixels.shape[1]), min(size[1], pixels.shape[0])
        pixels = cv2.resize(pixels, shrunk, interpolation=cv2.INTER_AREA)
        if shrunk != size:
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)
        return pixels


def _decode(source: bytes | Image.Image, name: str) -> Pixels:
    if isinstance(source, bytes) and not source:
        raise InputError(f"{name} is empty")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # past twice its bound, Pillow refuses
            image = Image.open(io.BytesIO(source)) if isinstance(source, bytes) else source.copy()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # convert() would clip these to 255
            return _from_array(np.asarray(image), "rgb")
        if image.has_transparency_data:
            return _from_array(np.asarray(image.convert("RGBA")), "rgb")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a format that Pillow reads") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read: {error}") from error


def _from_array(array: Array, channels: Channels) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise InputError(f"an image array has shape (height, width) or (height, width, 3 or 4), not {array.shape}")
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise InputError(f"an image has dtype uint8 (0 to 255) or uint16, not {array.dtype}: scale and convert it")
    if array.itemsize == 2:
        array = (array >> 8).astype(np.uint8)
    if array.shape[2] == 1:
        return np.repeat(array, 3, axis=2)
    if array.shape[2] == 4:  # what lies under a transparent pixel is not part of the picture
        layer = Image.fromarray(array)
        array = np.asarray(Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB"))
    converted: Array = cv2.cvtColor(array, cv2.COLOR_BGR2RGB) if channels == "bgr" else array.copy()
    return converted
