"""Strokes on an RGB canvas: tinted masks, and text."""

import os
import unicodedata

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from virreq_sdk.arrays import Array, Pixels
from virreq_sdk.errors import InputError
from virreq_sdk.geometry import Box

Colour = tuple[int, int, int]

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
LINE_HEIGHT = 20
BASELINE = 15
PADDING = 4
MAX_CHARACTERS = 40
TINT = 0.4
OUTLINE = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))


def tint(canvas: Pixels, box: Box, cover: Pixels, colour: Colour) -> None:
    """Tint a mask, given as 0 to 255 over the box. The outline lies inside it, so neighbours keep theirs."""
    core = cv2.erode(cover, OUTLINE, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    _blend(canvas[box.slices()], cv2.addWeighted(cover, 1, core, TINT - 1, 0), colour)


def trace(canvas: Pixels, box: Box, cover: Pixels) -> None:
    """A thin white outline, with no tint."""
    outlines, _ = cv2.findContours((cover > 127).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=box[:2])
    cv2.drawContours(canvas, outlines, -1, WHITE, 1, cv2.LINE_AA)


def tag(text: str, ground: Colour) -> Pixels:
    """One line of text on a colour, in whichever of black and white is easier to read there."""
    text = unicodedata.normalize("NFC", text)
    ink = _lettering(text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 3] + "...")
    pixels = np.full((*ink.shape, 3), ground, np.uint8)
    _blend(pixels, ink, BLACK if np.dot(ground, (0.3, 0.59, 0.11)) > 135 else WHITE)
    return pixels


def paste(canvas: Pixels, pixels: Pixels, x: int, y: int) -> None:
    """What reaches past the right or lower edge is cut off."""
    place = canvas[y : y + pixels.shape[0], x : x + pixels.shape[1]]
    place[:] = pixels[: place.shape[0], : place.shape[1]]


def _blend(pixels: Pixels, alpha: Array, colour: Colour) -> None:
    weight = alpha.astype(np.float32) / 255
    pixels[:] = cv2.blendLinear(pixels, np.full_like(pixels, colour), 1 - weight, weight)


def _lettering(text: str) -> Pixels:
    """Ink from 0 to 255. OpenCV's font is the default, since Pillow's own has nothing beyond ASCII."""
    if path := os.environ.get("VIRREQ_FONT"):
        try:
            font = ImageFont.truetype(path, 14)
        except OSError:
            raise InputError(f"VIRREQ_FONT is {path!r}, which cannot be read: name a .ttf or .otf file") from None
        image = Image.new("L", (round(font.getlength(text)) + 2 * PADDING, LINE_HEIGHT))
        ImageDraw.Draw(image).text((PADDING, BASELINE), text, 255, font, anchor="ls")
        return np.asarray(image)
    (width, _), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_DUPLEX, 0.5, 1)
    ink = np.zeros((LINE_HEIGHT, width + 2 * PADDING), np.uint8)
    cv2.putText(ink, text, (PADDING, BASELINE), cv2.FONT_HERSHEY_DUPLEX, 0.5, (255,), 1, cv2.LINE_AA)
    return ink
