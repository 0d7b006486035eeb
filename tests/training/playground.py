"""A generated dataset with stuff, things and parts, and configs small enough to learn it in seconds."""

import numpy as np
import yaml
from PIL import Image

from tests.labelled import stuff, thing, tree
from tests.shapes import disc, rectangle
from virreq_sdk import Knowledge
from virreq_sdk.images import Photo

PLAYGROUND = Knowledge(things="ball[spot|dot], crate", stuff="sky, grass")
SIZE = 128, 96
SHAPE = SIZE[::-1]
COLOURS = {
    "sky": (120, 170, 230),
    "grass": (50, 140, 60),
    "ball": (220, 50, 40),
    "spot": (245, 240, 220),
    "crate": (110, 75, 30),
}
SEGFORMER = {"family": "segformer", "decoder_width": 16, "channels": 16, "text_layers": 1, "windows": None}
CONDINST = {"family": "condinst", "width": 32, "tower_layers": 1, "mask_width": 16, "mask_layers": 1}
# These two are arguments of `save_config`. SAN's small tower stands in for CLIP's, and has to learn too.
SAN = {
    "network": {"family": "san", "clip": "ViT-B-32", "clip_stride": 16, "templates": ["a {}"]}
    | {"tower": {"width": 96, "layers": 4, "heads": 2, "grid": 4}}
    | {"width": 32, "blocks": 4, "heads": 2, "queries": 8, "head_width": 16},
    "san": {"points": 256, "stride": 2, "clip_rate": 0.2},
    "optimiser": {"rate": 3e-3, "head_factor": 1, "warm_up": 0.05, "clip": 1},
    "steps": 250,
}
BPR = {
    "network": {"family": "bpr", "width": 8, "patch": 32, "side": 32},
    "boundaries": {"patches": 4},
    "optimiser": {"rate": 1e-2, "head_factor": 1, "warm_up": 0.05},
    "steps": 200,
}


def playground(seed):
    """Two things on a lawn, one in either half. Both may be of one class."""
    random = np.random.default_rng(seed)
    things = []
    for middle in (32, 96):
        x, y, radius = middle + random.integers(-8, 9), random.integers(26, 70), random.integers(15, 24)
        if random.random() < 0.5:
            spot = stuff("spot", disc(SHAPE, x + 3, y - 3, radius // 2))
            things.append(thing("ball", disc(SHAPE, x, y, radius), spot, exhaustive=True))
        else:
            things.append(thing("crate", rectangle(SHAPE, x - radius, y - radius + 3, x + radius, y + radius - 3)))
    free = ~np.any([each.mask.pixels(tree(size=SIZE).box) for each in things], axis=0)
    above = rectangle(SHAPE, 0, 0, SIZE[0], random.integers(30, 66))
    backdrop = stuff("sky", free & above), stuff("grass", free & ~above)
    scene = tree(*backdrop, *things, knowledge=PLAYGROUND, exhaustive=True, size=SIZE)
    pixels = np.zeros((*SHAPE, 3))
    for node in list(scene.walk())[1:]:
        pixels[node.mask] = COLOURS[node.label] + random.normal(0, 8, 3)
    scene.photo = Photo((pixels + random.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8))
    return scene


def save_playground(folder, seeds, trees=True):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        scene = playground(seed)
        Image.fromarray(scene.photo.pixels).save(folder / f"{seed}.png")
        scene.photo = Photo.open(folder / f"{seed}.png")
        if trees:
            scene.save(folder / f"{seed}.json")
    return folder


def save_config(path, network, **settings):
    """`test_resnet` is timm's smallest ResNet."""
    encoder = {"encoder": "test_resnet"} if network["family"] != "san" else {}
    defaults = {
        "network": {**encoder, "sizing": {"short_side": 96, "long_side": 128}, **network},
        "augmentation": {"crop": [128, 96], "scales": [0.9, 1.1], "jitter": 0.2},
        "optimiser": {"rate": 4e-3, "head_factor": 1, "warm_up": 0.05, "clip": 5},
        "instances": {"masks": 16},
        "regions": {"stride": 2},
        "precision": "fp32",
        "steps": 6,
        "batch": 4,
    }
    path.write_text(yaml.safe_dump(defaults | settings))
    return path
