"""Whatever a user calls an image, as upright 8-bit RGB that the SDK owns."""

import hashlib
import importlib
import importlib.util
import io
import os
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Literal

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from virreq_sdk import memory
from virreq_sdk.arrays import Array, Pixels
from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike, existing_file, sha256
from virreq_sdk.geometry import MAX_PIXELS, TOO_LARGE, Box, Size, checked_size

Channels = Literal["rgb", "bgr"]

# Pillow reads more, but hands some of it to other programs: EPS goes to Ghostscript.
FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "BMP", "GIF", "PPM", "JPEG2000", "TGA")
SUFFIXES = frozenset(
    [".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".bmp"]
) | {".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga"}
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PILLOW_BOUND = 89_478_485

# Pillow has one bound for the whole process. It warns past it and refuses past twice that, which is less than a
# 200-megapixel phone takes. An application that chose a bound of its own keeps it.
if Image.MAX_IMAGE_PIXELS == PILLOW_BOUND:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()


class Photo:
    """An image's pixels, and where they came from."""

    def __init__(self, pixels: Pixels, path: Path | None = None, file_sha256: str | None = None) -> None:
        pixels.flags.writeable = False
        self.pixels = pixels  # (height, width, 3)
        self.path = path
        self.file_sha256 = file_sha256
        self.box = Box(0, 0, pixels.shape[1], pixels.shape[0])
        memory.weigh(self, pixels.nbytes)

    @classmethod
    def open(cls, source: "ImageSource", channels: Channels = "rgb") -> "Photo":
        if channels not in ("rgb", "bgr"):
            raise InputError(f"channels is 'rgb' or 'bgr', not {channels!r}")
        memory.reclaim()
        if isinstance(source, np.ndarray):
            return cls(_from_array(np.asarray(source), channels))
        if channels == "bgr":
            raise InputError("channels='bgr' is for arrays: files and PIL images know their own channel order")
        if isinstance(source, Photo):
            return source
        if isinstance(source, Image.Image):
            return cls(_decode(source, "the image"))
        if isinstance(source, (bytes, bytearray, memoryview)):
            data = bytes(source)
            return cls(_decode(io.BytesIO(data), "the image data"), None, hashlib.sha256(data).hexdigest())
        if isinstance(source, (str, os.PathLike)):
            path = existing_file(source)
            with path.open("rb") as file:
                return cls(_decode(file, str(path)), path.absolute(), sha256(path))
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
        return np.asarray(pixels, np.uint8)


ImageSource = PathLike | bytes | bytearray | memoryview | Image.Image | Array | Photo


def _decode(source: BinaryIO | Image.Image, name: str) -> Pixels:
    if not isinstance(source, Image.Image) and not source.read(1):
        raise InputError(f"{name} is empty")
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source)
        if image is not source and image.format not in FORMATS:
            raise UnidentifiedImageError
        checked_size(image.size)
        return _rgb(_upright(image))
    except UnidentifiedImageError:
        formats = "JPEG, PNG, WebP, TIFF, AVIF, BMP or GIF (HEIC needs `pip install pillow-heif`)"
        raise InputError(f"{name} is not an image, or its header is damaged: use {formats}") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} is too large; {TOO_LARGE}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise InputError(f"{name} is truncated or damaged ({error}): get a whole copy") from error


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` would copy the image, and it fails on damaged tags that viewers pass over."""
    image.load()  # the TIFF decoder turns the image itself, and drops the tag
    turn = None
    with suppress(Exception):
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _rgb(image: Image.Image) -> Pixels:
    if not (image.width and image.height):
        raise InputError("it has no pixels")
    if image.mode.startswith("I;16"):  # convert() would clip to 255
        return _from_array(np.asarray(image), "rgb")
    if image.mode in ("I", "F"):  # these do not say what white is: take the usual value that fits
        values = np.asarray(image)
        whites = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        if not (values.min() >= 0 and values.max() <= 65535):
            raise InputError("its values lie outside 0 to 65535: scale it to 8 or 16 bits")
        white = next(white for white in whites if values.max() <= white)
        return _from_array(np.rint(values * np.float32(255 / white)).astype(np.uint8), "rgb")
    if image.has_transparency_data:
        return _from_array(np.asarray(image.convert("RGBA")), "rgb")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(array: Array, channels: Channels) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise InputError(f"an image array has shape (height, width) or (height, width, 3 or 4), not {array.shape}")
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise InputError(f"an image has dtype uint8 (0 to 255) or uint16, not {array.dtype}: scale and convert it")
    checked_size((array.shape[1], array.shape[0]))
    if array.itemsize == 2:
        array = (array >> 8).astype(np.uint8)
    if array.shape[2] == 1:
        return np.repeat(array, 3, axis=2)
    if array.shape[2] == 4:  # what lies under a transparent pixel is not part of the picture
        layer = Image.fromarray(array)
        array = np.asarray(Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB"))
    converted: Array = cv2.cvtColor(array, cv2.COLOR_BGR2RGB) if channels == "bgr" else array.copy()
    return converted
