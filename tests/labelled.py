"""Labelled trees for the tests of datasets and metrics, and small datasets of them on disk."""

import numpy as np
from PIL import Image

from tests.shapes import noise, rectangle, scene_of
from virreq_sdk import Knowledge, Scene
from virreq_sdk.formats.annotations import Annotation, grow
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.masks import Mask

SIZE = 48, 32
SHAPE = SIZE[::-1]
STREET = Knowledge(things="car[door[handle, window], wheel*, window], person[head, leg], door", stuff="road, sky")


def box(*corners, shape=SHAPE):
    return rectangle(shape, *corners)


def thing(label, pixels, *parts, role="instance", score=None, exhaustive=False):
    return Annotation(label, Mask.of(pixels), role, list(parts), exhaustive, score)


def stuff(label, pixels, *parts):
    return thing(label, pixels, *parts, role="stuff")


def tree(*annotations, knowledge=STREET, exhaustive=False, size=SIZE):
    scene = Scene(size)
    grow(scene, annotations, Vocabulary(knowledge), exhaustive)
    return scene


def random_tree(seed, jitter=0, knowledge=STREET, exhaustive=False, depth=3, crowds=True):
    """Disjoint, ragged masks. Another `jitter` moves the same boxes a little, drops some and invents others."""

    def level(free, concepts, key):
        random, shake = np.random.default_rng([seed, *key]), np.random.default_rng([seed, jitter, *key])
        rows, columns = np.nonzero(free)
        annotations = []
        for number in range(random.integers(1, 9 - 2 * len(key))) if concepts and len(key) < depth else []:
            concept = concepts[random.integers(len(concepts))]
            x, y, half = *random.random(2), random.uniform(0.1, 0.35)
            corners = np.array([x - half, y - half, x + half, y + half]) * ([np.ptp(columns), np.ptp(rows)] * 2)
            corners += [columns.min(), rows.min()] * 2 + np.array([0, 0, 1, 1])
            crowd = crowds and random.random() < 0.15
            if jitter:
                corners += shake.integers(-1, 2, 4)
                concept = concepts[shake.integers(len(concepts))] if shake.random() < 0.2 else concept
            pixels = box(*np.maximum(corners, 0).astype(int)) & free & (shake.random(SHAPE) < 0.97)
            if pixels.any():
                free = free & ~pixels
                role = "stuff" if not concept.countable else "crowd" if crowd and not jitter else "instance"
                parts = level(pixels, concept.parts, (*key, number + 1)) if role == "instance" else []
                score = round(shake.random(), 1) if jitter else None
                annotations.append(thing(concept.label.name, pixels, *parts, role=role, score=score))
        return annotations

    return tree(*level(np.ones(SHAPE, bool), knowledge.concepts, ()), knowledge=knowledge, exhaustive=exhaustive)


def outline(node):
    """Labels, kinds, pixels and parents, whatever the order of children."""
    return node.label, node.kind, node.box, node.shape.bits.tobytes(), sorted(map(outline, node.children))


def by_name(dataset, view=outline):
    return {sample.name: view(dataset[index]) for index, sample in enumerate(dataset.samples)}


def save_photo(path, size=SIZE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(*size)).save(path, **options)
    return path


def save_ids(path, ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(ids).save(path)


def save_trees(folder, scenes):
    """As 0.json beside 0.jpg, and so on."""
    for number, scene in enumerate(scenes):
        scene.photo = scene_of(save_photo(folder / f"{number}.jpg", scene.box.size)).photo
        scene.save(folder / f"{number}.json")
    return folder
