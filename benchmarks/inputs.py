"""What is asked, and the images that it is asked of."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from benchmarks.contenders import Point
from virreq_sdk import Knowledge, Node, Scene
from virreq_sdk.demo import installed_photo
from virreq_sdk.geometry import Size
from virreq_sdk.images import Photo

PHOTOS = ("astronaut.png", "coffee.png", "motorcycle_left.png", "chelsea.png", "rocket.jpg")
LABELS = ["person", "car", "chair", "table", "floor", "road", "sky", "wall"]
PARTS = ["head", "torso", "arm", "leg"]
THINGS = {"person": PARTS, "cup": ["handle", "rim"], "motorcycle": ["wheel", "seat"], "cat": ["ear", "eye"]}
STUFF = ["table", "floor", "sky", "wall"]
GOLD, CLOTH = "#ffe9a0", "#143c23"
ADJECTIVES = ("", "old ", "new ", "small ", "large ", "red ", "white ")
GRAIN = 4  # grey levels


def installed_photos() -> list[Path]:
    return [installed_photo(name) for name in PHOTOS]


def many_labels(count: int) -> list[str]:
    """Up to 1,050: ADE20K's names, and then the same with adjectives."""
    names = dict.fromkeys([*LABELS, *(concept.label.name for concept in Knowledge.load("ade20k").concepts)])
    return [adjective + name for adjective in ADJECTIVES for name in names][:count]


def grid(size: Size, count: int) -> tuple[list[Point], int]:
    """The centres of that many tiles of an image, and a tile's shorter side."""
    columns = math.ceil(math.sqrt(count * size[0] / size[1]))
    width, height = size[0] / columns, size[1] / math.ceil(count / columns)
    places = (divmod(index, columns) for index in range(count))
    return [(int((x + 0.5) * width), int((y + 0.5) * height)) for y, x in places], int(min(width, height))


def write_photo(source: Path, size: Size, path: Path) -> Path:
    """Cropped to the size's shape, and scaled to it."""
    image = Image.fromarray(Photo.open(source).pixels)
    return write_jpeg(ImageOps.fit(image, size, centering=(0.5, 0.2)), path)


def coins(count: int, size: Size) -> tuple[Image.Image, np.ndarray]:
    """A scene with a known number of instances, and their mask: copies of one of scikit-image's Greek coins."""
    centres, tile = grid(size, count)
    side = round(0.8 * tile)
    grey = Image.open(installed_photo("coins.png")).crop((188, 172, 230, 214)).resize((side, side))
    coin, image, mask = ImageOps.colorize(grey, "black", GOLD), Image.new("RGB", size, CLOTH), Image.new("1", size)
    disc = Image.fromarray(cv2.circle(np.zeros((side, side), np.uint8), (side // 2, side // 2), side // 2, 255, -1))
    for x, y in centres:
        image.paste(coin, (x - side // 2, y - side // 2), disc)
        mask.paste(1, (x - side // 2, y - side // 2), disc)
    return image, np.asarray(mask) > 0


def write_jpeg(image: Image.Image, path: Path) -> Path:
    """With a camera's grain: an enlarged photograph is smooth, and would decode faster than a real one."""
    grain = np.random.default_rng(0).normal(0, GRAIN, (256, 256, 1)).astype(np.int16)
    tiled = np.tile(grain, (image.height // 256 + 1, image.width // 256 + 1, 1))[: image.height, : image.width]
    Image.fromarray((np.asarray(image) + tiled).clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return path


def write_examples(sources: Sequence[Path], size: Size, folder: Path) -> Path:
    """Labelled trees in `trees`, and their masks in `masks` for the peers. Only the time counts, so they are bands."""
    trees, masks = folder / "trees", folder / "masks"
    trees.mkdir(parents=True)
    masks.mkdir()
    rows, columns = np.indices(size[::-1]) / np.array(size[::-1])[:, None, None]
    person = np.hypot(2 * (columns - 0.5), rows - 0.5) < 0.4

    def bands(node: Node, labels: list[str], inside: np.ndarray) -> list[np.ndarray]:
        return [node.attach(inside & (rows * len(labels) // 1 == n), label).mask for n, label in enumerate(labels)]

    for number, source in enumerate(sources):
        scene = Scene(size, Photo.open(write_photo(source, size, trees / f"{number}.jpg")))
        regions = bands(scene, STUFF, ~person)
        parts = bands(scene.attach(person, "person", "instance"), PARTS, person)
        scene.save(trees / f"{number}.json")
        np.savez(masks / f"{number}.npz", scene=np.stack([*regions, person]), person=np.stack(parts))
    return folder
