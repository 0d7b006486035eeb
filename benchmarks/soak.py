"""Memory over many images of mixed sizes from several threads, with each answer compared to a serial one.

    python -m benchmarks.soak [--images 200] [--threads 4] [--bundle DIR] [--device cpu]

Scenes are not closed, as in a careless loop. The status is 1 if an answer differs or memory does not level off.
"""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from virreq_sdk import Recognizer
from virreq_sdk.demo import installed_photo
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_sdk.progress import track

PHOTOS = [Photo.open(installed_photo(name)) for name in ("astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg")]
LABELS = ["person", "cat", "cup", "table", "sky"]
CLICK_EVERY = 5  # a click costs several times a Type-I request
CHECK_EVERY = 12
STAGES = 5
MAX_GROWTH = 1.1  # of the last stage's peak over the highest before it


def answer(recognizer: Recognizer, number: int) -> list[tuple[str, Mask]]:
    """Every image has a size of its own, from a thumbnail to 9 megapixels, so no cache by shape can hide."""
    sizes = random.Random(number)
    side, aspect = 64 * 47 ** sizes.random(), 2 ** sizes.uniform(-0.8, 0.8)
    width, height = round(side * aspect), round(side / aspect)
    scene = recognizer.open(sizes.choice(PHOTOS).resized((width, height)))
    scene.decompose(LABELS)
    if number % CLICK_EVERY == 0:
        scene.probe((width // 2, height // 2), "cup")
    return [(node.label, node.shape) for node in scene.walk()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--bundle")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if options.images < STAGES:
        parser.error(f"--images is at least {STAGES}")
    recognizer = Recognizer.load(options.bundle, options.device, threads=1)
    kept = {}

    def job(number: int) -> float:
        found = answer(recognizer, number)
        if number % CHECK_EVERY == 0:
            kept[number] = found
        return psutil.Process().memory_info().rss / 2**20

    with ThreadPoolExecutor(options.threads) as pool:
        resident = list(track(pool.map(job, range(options.images)), "Soaking", options.images))
    same = sum(answer(recognizer, number) == found for number, found in track(kept.items(), "Comparing"))

    print(f"| Images ({options.threads} threads, {recognizer.device}) | Highest resident memory, MB |\n|---|---|")
    peaks = []
    for stage in range(STAGES):
        start, stop = (options.images * edge // STAGES for edge in (stage, stage + 1))
        peaks.append(max(resident[start:stop]))
        print(f"| {start + 1} to {stop} | {peaks[-1]:.0f} |")
    print(f"\n{same} of {len(kept)} answers that were asked again in one thread are the same.")
    sys.exit(same < len(kept) or peaks[-1] > MAX_GROWTH * max(peaks[:-1]))


if __name__ == "__main__":
    main()
