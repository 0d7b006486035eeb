"""Boxes and points, in the pixels of the image as a viewer shows it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from virreq_sdk.errors import InputError

Point = tuple[int, int]  # x, y
Size = tuple[int, int]  # width, height


class Box(NamedTuple):
    """The pixels `[y0:y1, x0:x1]`."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def width(self) -> int:
        return self.x1 - self.x0

    @property
    def height(self) -> int:
        return self.y1 - self.y0

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def area(self) -> int:
        return self.width * self.height

    def slices(self, origin: "Box | None" = None) -> tuple[slice, slice]:
        """Index of these pixels in an array that holds the image, or the box `origin` of it."""
        x, y = origin[:2] if origin else (0, 0)
        return slice(self.y0 - y, self.y1 - y), slice(self.x0 - x, self.x1 - x)

    def holds(self, point: Point) -> bool:
        return self.x0 <= point[0] < self.x1 and self.y0 <= point[1] < self.y1

    def grown(self, dx: int, dy: int) -> "Box":
        return Box(self.x0 - dx, self.y0 - dy, self.x1 + dx, self.y1 + dy)

    def __and__(self, other: "Box") -> "Box":
        x0, y0 = max(self.x0, other.x0), max(self.y0, other.y0)
        x1, y1 = min(self.x1, other.x1), min(self.y1, other.y1)
        return Box(x0, y0, x1, y1) if x0 < x1 and y0 < y1 else NO_BOX

    def __or__(self, other: "Box") -> "Box":
        if not (self.area and other.area):
            return self if self.area else other
        return Box(min(self.x0, other.x0), min(self.y0, other.y0), max(self.x1, other.x1), max(self.y1, other.y1))


NO_BOX = Box(0, 0, 0, 0)
MAX_PIXELS = 250_000_000
TOO_LARGE = f"an image has at most {MAX_PIXELS // 1_000_000} megapixels: scale it down or cut it into tiles"


def checked_size(size: Size) -> Size:
    width, height = map(int, size)
    if width * height > MAX_PIXELS:
        raise InputError(f"{width}x{height} is too large; {TOO_LARGE}")
    return width, height


def _numbers(values: Iterable[float], count: int, form: str) -> list[float]:
    try:
        numbers = [] if isinstance(values, (str, bytes)) else [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise InputError(f"expected {form}, got {values!r:.80}")
    return numbers


def checked_point(point: Iterable[float], image: Box) -> Point:
    """The pixel under a user's (x, y)."""
    x, y = map(math.floor, _numbers(point, 2, "a point (x, y)"))
    if not image.holds((x, y)):
        raise InputError(f"the point ({x}, {y}) is outside the {image.width}x{image.height} image: points are (x, y)")
    return x, y


def checked_points(points: Iterable[Iterable[float]] | None, image: Box) -> tuple[Point, ...]:
    if points is None:
        return ()
    listed = list(points) if isinstance(points, Iterable) else [points]
    if not all(isinstance(point, Iterable) for point in listed):
        raise InputError(f"expected a list of points, such as [(x, y)], got {points!r:.80}")
    return tuple(checked_point(point, image) for point in listed)


def checked_box(box: Iterable[float], image: Box) -> Box:
    """A user's (x0, y0, x1, y1), cut to the image."""
    x0, y0, x1, y1 = _numbers(box, 4, "a box (x0, y0, x1, y1)")
    cut = Box(math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)) & image
    if not cut.area:
        raise InputError(f"the box {box!r} holds no pixel of the {image.width}x{image.height} image")
    return cut
