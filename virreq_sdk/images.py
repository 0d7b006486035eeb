"""Whatever a user calls an image, as upright 8-bit RGB that the SDK owns."""

import hashlib
import importlib
import importlib.util
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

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
PNG_METADATA_BYTES = 32 << 20  # Photoshop's XMP outgrows Pillow's bound of 1 MB
DRAFT_SIDE = 1000  # a large JPEG is first decoded at a half, a quarter or an eighth, with at least this short side
DRAFT_STRETCH = 1.05  # how far that draft may be enlarged: 6000x4000 at a quarter still serves 1024x1024
STRIP_PIXELS = 1 << 18

# Pillow has one bound for the whole process. It warns past it and refuses past twice that, which is less than a
# 200-megapixel phone takes. An application that chose a bound of its own keeps it.
if Image.MAX_IMAGE_PIXELS == PILLOW_BOUND:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PNG_METADATA_BYTES)
if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()


class Photo:
    """An image's pixels, and where they came from."""

    def __init__(self, pixels: Pixels, path: Path | None = None, file_sha256: str | None = None) -> None:
        pixels.flags.writeable = False
        self._pixels = pixels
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
            with _explained("the image"):
                return cls(_decode(source))
        if isinstance(source, (bytes, bytearray, memoryview)):
            return _from_file(bytes(source))
        if isinstance(source, (str, os.PathLike)):
            return _from_file(existing_file(source))
        raise InputError(f"an image is a path, encoded bytes, a PIL image or an array, not {type(source).__name__}")

    @property
    def pixels(self) -> Pixels:
        """(height, width, 3), read-only."""
        return self._pixels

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


class _LargeJpeg(Photo):
    """Networks need a fraction of its pixels, and JPEG decodes that fraction several times faster than the whole."""

    def __init__(self, data: bytes, path: Path | None, name: str) -> None:
        with open_image(data, name) as image:
            size = image.size[::-1] if orientation(image) > 4 else image.size
            image.draft(None, (DRAFT_SIDE, DRAFT_SIDE))
            super().__init__(_decode(image), path, hashlib.sha256(data).hexdigest())
        self._draft, self.box = Photo(self._pixels), Box(0, 0, *size)
        self._data, self._name = data, name
        self._whole: Photo | None = None
        memory.weigh(self, len(data))

    @property
    def pixels(self) -> Pixels:
        if self._whole is None:  # before Python 3.12, cached_property would let one thread decode at a time
            with open_image(self._data, self._name) as image:
                self._whole = Photo(_decode(image))
        return self._whole.pixels

    def resized(self, size: Size, box: Box | None = None) -> Pixels:
        """The arguments alone choose the source, so that an answer never depends on what was asked before."""
        scales = [draft / whole for draft, whole in zip(self._draft.box.size, self.box.size, strict=True)]
        part = Box(*(round(edge * scale) for edge, scale in zip(box or self.box, scales * 2, strict=True)))
        if all(goal <= side * DRAFT_STRETCH for goal, side in zip(size, part.size, strict=True)):
            return self._draft.resized(size, part)
        return super().resized(size, box)


ImageSource = PathLike | bytes | bytearray | memoryview | Image.Image | Array | Photo


@contextmanager
def open_image(source: Path | bytes, name: str | None = None) -> Iterator[Image.Image]:
    """An image file of a safe format and size, not decoded yet. What goes wrong in the block names the file."""
    name = name or _name_of(source)
    # Given a path, Pillow would map the file into memory, and then it scrambles a turned TIFF.
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        if not file.read(1):
            raise InputError(f"{name} is empty")
        with _explained(name):
            image = Image.open(file)
            if image.format not in FORMATS:
                raise UnidentifiedImageError
            checked_size(image.size)
            yield image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation that is left to apply. A damaged tag is passed over, as viewers do."""
    if image.format != "TIFF":  # its decoder turns the image itself
        with suppress(Exception):
            # PNG's own getexif decodes the whole image, in case the tags follow the pixels.
            if (tag := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in UPRIGHT:
                return int(tag)
    return 1


def _name_of(source: Path | bytes) -> str:
    return str(source) if isinstance(source, Path) else "the image data"


def _from_file(source: Path | bytes) -> Photo:
    path = source.absolute() if isinstance(source, Path) else None
    with open_image(source) as image:
        if image.format not in ("JPEG", "MPO") or min(image.size) < 2 * DRAFT_SIDE:
            digest = sha256(source) if isinstance(source, Path) else hashlib.sha256(source).hexdigest()
            return Photo(_decode(image), path, digest)
    return _LargeJpeg(source.read_bytes() if isinstance(source, Path) else source, path, _name_of(source))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        formats = "JPEG, PNG, WebP, TIFF of 8 or 16 bits, AVIF, BMP or GIF (HEIC needs `pip install pillow-heif`)"
        raise InputError(f"{name} is not an image that virreq reads, or its header is damaged: use {formats}") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} is too large; {TOO_LARGE}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own kinds
        raise InputError(f"{name} is truncated or damaged ({error}): get a whole copy") from error


def _decode(image: Image.Image) -> Pixels:
    checked_size(image.size)
    # Pillow gets two kinds of 16-bit TIFF wrong without a word.
    tags, tag = getattr(image, "tag_v2", {}), ExifTags.Base
    deep = 16 in tags.get(tag.BitsPerSample, ())
    if deep and image.mode[0] != "I" and (tags.get(tag.PlanarConfiguration), tags.get(tag.Compression, 1)) == (2, 1):
        raise InputError("its 16-bit channels are stored one after another: save it interleaved, or compressed")
    image.load()
    turn = UPRIGHT.get(orientation(image))
    pixels = _rgb(image if turn is None else image.transpose(turn))
    return ~pixels if deep and tags.get(tag.PhotometricInterpretation) == 0 else pixels  # there, 0 is white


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
    # `np.asarray` copies an image twice on its way. In strips, that stays in the CPU's cache.
    pixels, rows = np.empty((image.height, image.width, 3), np.uint8), max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[top : top + rows] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return pixels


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
