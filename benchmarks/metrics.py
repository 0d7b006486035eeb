"""How fast trees are scored on one core, and whether memory grows: `python -m benchmarks.metrics`."""

import gc
import sys
import time
import tracemalloc
from collections.abc import Sequence

import cv2
import numpy as np

from virreq_sdk import Knowledge, Scene
from virreq_sdk.formats.annotations import Annotation, grow
from virreq_sdk.formats.id_maps import masks_of
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.masks import Mask
from virreq_sdk.metrics import METRICS, Scorer

WIDTH, HEIGHT, INSTANCES = 2048, 1024, 100
MIN_RATE = 20  # images a second, for PQ and HPQ
MAX_GROWTH = 50_000  # bytes
CPP = Knowledge.load("cpp")


def street(seed: int, shift: int) -> Scene:
    """Patches of every stuff class and of void, under overlapping instances that have all their parts."""
    random, shake = np.random.default_rng(seed), np.random.default_rng([seed, shift])
    patches = random.integers(0, len(CPP.stuff) + 1, (6, 12)).astype(np.uint8)
    ids = np.roll(cv2.resize(patches, (WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST), shift, axis=1)
    first = len(CPP.stuff) + 1
    for number in range(INSTANCES):
        x, y = (number % 20 + 0.5) * WIDTH / 20, (number // 20 + 0.5) * HEIGHT / 5
        centre = np.array([x, y]) + random.integers(-15, 16, 2) + shake.integers(-shift, shift + 1, 2)
        axes = int(random.integers(20, 70)), int(random.integers(30, 110))
        cv2.ellipse(ids, (int(centre[0]), int(centre[1])), axes, 0, 0, 360, first + number, -1)

    annotations = []
    for value, mask in masks_of(ids).items():
        if value >= first:
            concept = CPP.things[value % 5]  # those with parts
            bands = np.arange(mask.box.height)[:, None] * len(concept.parts) // mask.box.height
            parts = [
                Annotation(part.label.name, Mask.of(mask.pixels() & (bands == band), *mask.box[:2]), "stuff")
                for band, part in enumerate(concept.parts)
            ]
            annotations.append(Annotation(concept.label.name, mask, "instance", parts, score=shake.random()))
        elif value:
            annotations.append(Annotation(CPP.stuff[value - 1].label.name, mask, "stuff"))
    scene = Scene((WIDTH, HEIGHT))
    grow(scene, annotations, Vocabulary(CPP))
    assert sum(node.kind == "instance" for node in scene.walk()) == INSTANCES
    return scene


def score(scorer: Scorer, pairs: Sequence[tuple[Scene, Scene]], images: int) -> None:
    for index in range(images):
        scorer.add(*pairs[index % len(pairs)])


def held(scorer: Scorer, pairs: Sequence[tuple[Scene, Scene]], images: int) -> int:
    """The bytes in use after scoring some more images."""
    score(scorer, pairs, images)
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def main() -> None:
    cv2.setNumThreads(1)
    pairs = [(street(seed, 0), street(seed, 5)) for seed in range(5)]
    print(f"{WIDTH}x{HEIGHT} trees with {INSTANCES} instances and their parts, on one core.\n")
    print("| Metrics | Images a second | Held after 5 images | After 50 | HPQ |\n|---|---|---|---|---|")
    results = []
    for name, metrics in [("PQ and HPQ", ("pq", "hpq")), ("All five", METRICS)]:
        scorer, start = Scorer(CPP, metrics=metrics), time.process_time()
        score(scorer, pairs, 30)
        rate = 30 / (time.process_time() - start)
        tracemalloc.start()
        scorer = Scorer(CPP, metrics=metrics)
        early, late = held(scorer, pairs, 5), held(scorer, pairs, 45)
        tracemalloc.stop()
        print(f"| {name} | {rate:.1f} | {early / 1e3:.0f} kB | {late / 1e3:.0f} kB | {scorer.scores().hpq:.1f} |")
        results.append(rate >= MIN_RATE and late - early <= MAX_GROWTH)
    if not results[0]:
        sys.exit(f"PQ and HPQ must score {MIN_RATE} images a second, in memory that does not grow")


if __name__ == "__main__":
    main()
