"""Drawn masks and images, and the checks that many tests make on trees."""

import copy
import io

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from virreq_sdk import Scene
from virreq_sdk.images import Photo


def bitmaps(shape=None):
    return arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=21) if shape is None else shape)


def bitmap_pairs():
    return array_shapes(min_dims=2, max_dims=2, max_side=21).flatmap(lambda s: st.tuples(bitmaps(s), bitmaps(s)))


ODD_VALUES = [None, -1, 0, 10**30, 0.5, float("inf"), "", "scene", "../a", "a\0", [], {}, [[]], True]


def _places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, (dict, list)):
            yield from _places(value)


@st.composite
def with_one_change(draw, data):
    """A copy of JSON data in which one value, at any depth, is missing or an odd one."""
    data = copy.deepcopy(data)
    places = list(_places(data))
    holder, key = places[draw(st.integers(0, len(places) - 1))]
    holder[key] = draw(st.sampled_from([..., *ODD_VALUES]))
    if holder[key] is ...:
        del holder[key]
    return data


def disc(shape, x, y, radius):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return (columns - x) ** 2 + (rows - y) ** 2 <= radius**2


def rectangle(shape, x0, y0, x1, y1):
    mask = np.zeros(shape, bool)
    mask[y0:y1, x0:x1] = True
    return mask


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def scene_of(image):
    """A scene with a photograph and no models."""
    photo = Photo.open(image)
    return Scene(photo.box.size, photo)


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def snapshot(root):
    """All that a tree holds, for comparing two."""
    return [
        (n.id, n.depth, n.label, n.kind, n.shape, n.score, n.origin, n.prompt, list(n.requests), list(n.removed))
        for n in root.walk()
    ]
