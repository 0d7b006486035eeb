"""A batch from files to files, beside `parse` on images that are already decoded.

    python -m benchmarks.batch [--images 8] [--rounds 2] [--side 2000] [--bundle DIR] [--device cpu]

The status is 1 if a batch's trees differ, or if it reaches less than 95% of `parse`'s throughput by default.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

from benchmarks.inputs import installed_photos, write_photo
from virreq_sdk import Knowledge, Recognizer, Scene
from virreq_sdk.batch import WORKERS
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask
from virreq_sdk.progress import track

KNOWLEDGE = Knowledge(things="person[face, hair], cup, motorcycle, cat, rocket", stuff="table, sky")
GOAL = 0.95

Answers = list[list[tuple[str, Mask]]]


def answer(scene: Scene | None) -> list[tuple[str, Mask]]:
    assert scene
    with scene:
        return [(node.label, node.shape) for node in scene.walk()]


def write_photos(folder: Path, count: int, side: int) -> list[Path]:
    sources = zip(range(count), cycle(installed_photos()))
    return [write_photo(source, (side, side * 2 // 3), folder / f"{number:05}.jpg") for number, source in sources]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2, help="the fastest round of each way counts")
    parser.add_argument("--side", type=int, default=2000, help="the images' width")
    parser.add_argument("--bundle")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    recognizer = Recognizer.load(options.bundle, options.device)
    recognizer.warmup((640, 480), KNOWLEDGE)

    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), options.images, options.side)
        decoded = [Photo.open(path) for path in paths]

        def batch(workers: int, picture: bool) -> Answers:
            out = tempfile.mkdtemp(dir=folder)
            outcomes = recognizer.parse_many(paths, KNOWLEDGE, out, workers=workers, picture=picture, progress=False)
            return [answer(outcome.scene) for outcome in outcomes]

        ways: dict[str, Callable[[], Answers]] = {
            "`parse` on decoded images": lambda: [answer(recognizer.parse(photo, KNOWLEDGE)) for photo in decoded],
            "Batch, trees (as `parse_many`)": partial(batch, WORKERS, False),
            "Batch, trees and pictures (as `virreq parse`)": partial(batch, WORKERS, True),
            "Batch, trees, `--workers 2`": partial(batch, 2, False),
        }
        rates, answers = dict.fromkeys(ways, 0.0), []
        for name in track([*ways] * options.rounds, "Timing"):
            start = time.perf_counter()
            answers.append(ways[name]())
            rates[name] = max(rates[name], options.images / (time.perf_counter() - start))

    baseline, trees, pictures, _ = rates.values()
    print(f"| {options.images} JPEGs, {options.side} px wide, {recognizer.device} | Images a second | Share |")
    print("|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.2f} | {rate / baseline:.0%} |")
    same = all(each == answers[0] for each in answers)
    print(f"\nThe trees are {'the same' if same else 'NOT the same'} in every run.")
    sys.exit(not same or min(trees, pictures) < GOAL * baseline)


if __name__ == "__main__":
    main()
