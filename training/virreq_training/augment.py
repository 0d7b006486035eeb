"""A random view of an image: scaled, cropped, flipped, and with its colours changed."""

from dataclasses import dataclass

import cv2
import numpy as np

from virreq_sdk.arrays import Array, Ints, Pixels
from virreq_sdk.geometry import Box, Size
from virreq_sdk.images import Photo
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.models.condinst import PAD_COLOUR
from virreq_training.recipe import Augmentation

BRIGHTNESS, CONTRAST, SATURATION, HUE = 32, 0.5, 0.5, 18  # the paper's greatest changes; a full turn of hue is 180


@dataclass(frozen=True)
class View:
    """A window on the scaled image, at the top left of the crop. The rest of the crop is padding."""

    image: Size  # of the tree
    scaled: Size
    window: Box
    flipped: bool
    crop: Box

    @classmethod
    def draw(cls, image: Size, usual: Size, settings: Augmentation, random: np.random.Generator) -> "View":
        """`usual` is the size at which the network sees this image in use."""
        scale = random.uniform(min(settings.scales), max(settings.scales))
        width, height = (max(1, round(side * scale)) for side in usual)
        crop = Box(0, 0, *settings.crop)
        x, y = (int(random.integers(max(0, spare) + 1)) for spare in (width - crop.width, height - crop.height))
        window = Box(x, y, x + crop.width, y + crop.height) & Box(0, 0, width, height)
        return cls(image, (width, height), window, settings.flip and random.random() < 0.5, crop)

    def pixels(self, photo: Photo, jitter: float, random: np.random.Generator) -> Pixels:
        """The photo may have been shrunk since its tree was read."""
        seen = photo.resized(self.scaled)[self.window.slices()]
        seen = _jittered(np.asarray(cv2.flip(seen, 1)) if self.flipped else seen, jitter, random)
        padding = 0, self.crop.height - self.window.height, 0, self.crop.width - self.window.width
        padded: Array = cv2.copyMakeBorder(seen, *padding, cv2.BORDER_CONSTANT, value=PAD_COLOUR)
        return padded

    def mask(self, mask: Mask, stride: int = 1) -> Mask:
        """On a grid of the crop's `stride`-wide squares: those whose centre lies on the mask."""
        (left, columns), (top, rows) = (self._sources(mask.box, axis, stride) for axis in (0, 1))
        if not (len(columns) and len(rows)):
            return EMPTY
        return Mask.of(np.unpackbits(mask.bits[rows], axis=1).take(columns, axis=1).view(bool), left, top)

    def _sources(self, box: Box, axis: int, stride: int) -> tuple[int, Ints]:
        """Along one axis: the first square that lies in the box, and where in the box all such squares lie."""
        length = self.window.size[axis]
        centres = np.arange(stride / 2, length, stride)
        centres = self.window[axis] + (length - centres if self.flipped and axis == 0 else centres)
        places = (centres * (self.image[axis] / self.scaled[axis])).astype(np.intp) - box[axis]
        inside = np.flatnonzero((places >= 0) & (places < box.size[axis]))
        return int(inside.min(initial=length)), places[inside]


def _jittered(pixels: Array, strength: float, random: np.random.Generator) -> Pixels:
    """Each of the four changes is made half of the time."""
    brightness, contrast, saturation, hue = strength * random.uniform(-1, 1, 4) * random.integers(2, size=4)
    values = np.arange(256)
    table = ((values + BRIGHTNESS * brightness) * (1 + CONTRAST * contrast)).clip(0, 255)
    pixels = cv2.LUT(pixels, table.astype(np.uint8))
    if saturation or hue:
        turned, vivid = (values + round(HUE * hue)) % 180, (values * (1 + SATURATION * saturation)).clip(0, 255)
        tables = np.dstack([turned, vivid, values]).astype(np.uint8)
        pixels = cv2.cvtColor(cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), tables), cv2.COLOR_HSV2RGB)
    return np.asarray(pixels, np.uint8)
