"""A Type-I family that finds regions by the names of CSS colours. It has no network and no text encoder."""

import numpy as np
from PIL import ImageColor

from virreq_sdk.arrays import Floats
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo
from virreq_sdk.labels import Label
from virreq_sdk.models.base import Question, TypeI
from virreq_sdk.partition import OTHERS, Scores

CELLS = (256, 256)  # a family works at a bounded size, and the backend stretches its maps over the image
REACH = 100  # the distance in RGB at which a colour is as likely as "others"
NO_COLOUR = (-1000, -1000, -1000)


class Colours(TypeI[tuple[Floats, Box]]):
    def encode(self, photo: Photo, window: Box) -> tuple[Floats, Box]:
        """Once for each scene. A family with a network calls `self.backend.run("colours.image", ...)` here."""
        return photo.resized(CELLS).astype(np.float32), window

    def evidence(self, handle: tuple[Floats, Box], question: Question) -> Scores:
        cells, window = handle
        colours = np.array([_colour(label) for label in question.labels], np.float32)
        maps = np.stack([(REACH - np.linalg.norm(cells - colour, axis=2)) / 20 for colour in colours])
        return Scores(maps, tuple(range(len(maps))), window)

    def scores(self, handle: tuple[Floats, Box], question: Question) -> Scores:
        own = self.evidence(handle, question)
        if not question.others:
            return own
        return Scores(np.concatenate([np.zeros_like(own.maps[:1]), own.maps]), (OTHERS, *own.labels), own.window)


def _colour(label: Label) -> tuple[int, ...]:
    try:
        return ImageColor.getrgb(label.name)[:3]
    except ValueError:
        return NO_COLOUR
