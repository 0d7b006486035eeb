"""Times the default bundle on the CPU: each effort, teaching, and the command line.

python -m benchmarks.default_bundle [PHOTO ...]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.demo import installed_photo
from virreq_sdk.recognizer import EFFORTS

PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
LABELS = ["person", "cat", "cup", "motorcycle", "rocket", "table", "floor", "sky"]
THINGS, STUFF = "person[head, torso, arm, leg], cat[ear, eye], cup, motorcycle[wheel, seat]", "table, floor, sky"


def median_ms(calls: Iterable[Callable[[], object]]) -> str:
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return f"{1000 * statistics.median(times):,.0f}"


def effort_row(effort: str, photos: list[Path]) -> str:
    recognizer, knowledge = Recognizer.load(device="cpu", effort=effort), Knowledge(THINGS, STUFF)
    recognizer.warmup((640, 480), knowledge)
    recognizer.open(photos[0]).decompose(LABELS)
    scene = median_ms(lambda photo=photo: recognizer.open(photo).decompose(LABELS) for photo in photos * 2)
    parse = median_ms(partial(recognizer.parse, photo, knowledge) for photo in photos)
    return f"| {effort} | {scene} | {parse} |"


def main() -> None:
    photos = [Path(name) for name in sys.argv[1:]] or [installed_photo(name) for name in PHOTOS]
    print("| Effort | Type-I request, ms | Parse, ms |\n|---|---|---|")
    for effort in EFFORTS:
        print(effort_row(effort, photos), flush=True)

    recognizer = Recognizer.load(device="cpu")
    examples = [recognizer.open(photo) for photo in (photos * 20)[:20]]
    for scene in examples:
        scene.decompose(LABELS)
    print(f"\n| Job | ms |\n|---|---|\n| Teach from 20 scenes | {median_ms([partial(recognizer.teach, examples)])} |")
    scene = examples[0]
    for count in (1, 10, 100, 1000):
        labels = [f"{LABELS[index % len(LABELS)]} number {index}" for index in range(count)]
        scene.decompose(labels)
        print(f"| {count:,} known labels on an open scene | {median_ms([partial(scene.decompose, labels)] * 5)} |")
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("virreq"), "parse", "--things", THINGS, "--stuff", STUFF]
        calls = (
            partial(subprocess.run, [*command, photo, "--out", folder], check=True, capture_output=True)
            for photo in photos
        )
        print(f"| `virreq parse`, one photograph with its picture | {median_ms(calls)} |")


if __name__ == "__main__":
    main()
