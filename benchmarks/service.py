"""What HTTP adds to a click, and whether many clients get right answers while the server's memory stays level.

    python -m benchmarks.service [--clicks 40] [--clients 8] [--seconds 120] [--bundle DIR] [--device cpu]

`virreq serve` runs in a process of its own, on loopback. The status is 1 if HTTP adds more than 10 ms, an answer
differs from the SDK's, or memory grows.
"""

import argparse
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.client import Client, started
from virreq_sdk import Recognizer, Scene, rle
from virreq_sdk.demo import installed_photo

PHOTOS = [installed_photo(name).read_bytes() for name in ("coffee.png", "astronaut.png", "chelsea.png", "rocket.jpg")]
LABELS = ["person", "cat", "cup", "table", "sky"]
POINTS = [(290, 150), (200, 250)]
CACHE_MB = 128  # less than the clients' scenes need, so that features are dropped and made again
MAX_ADDED_MS = 10
STAGES = 4
MAX_GROWTH = 1.1  # of the last stage's peak over the highest before it


def decomposed(client: Client, photo: bytes) -> tuple[str, Any]:
    """A new scene's address, and its view after the first request."""
    path = client.open(photo)
    return path, client.ask("POST", f"{path}/nodes/0/decompose", {"labels": LABELS})


def masks_of(scene: Scene) -> list[str]:
    return [rle.encode(node.shape, scene.box.size)["counts"] for node in list(scene.walk())[1:]]


def masks_in(view: Any) -> list[str]:
    return [node["mask"]["counts"] for node in view["nodes"]]


def time_clicks(recognizer: Recognizer, url: str, clicks: int) -> bool:
    """The same clicks both ways in turn, on a tree that grows by one instance each time."""
    client, scene, places = Client(url), recognizer.open(PHOTOS[0]), random.Random(0)
    scene.decompose(LABELS)
    path, view = decomposed(client, PHOTOS[0])
    pairs = []
    for _ in range(clicks + 1):
        point = places.randrange(scene.box.width), places.randrange(scene.box.height)
        start = time.perf_counter()
        scene.probe(point, "cup")
        middle = time.perf_counter()
        view = client.ask("POST", f"{path}/nodes/0/probe", {"point": point, "label": "cup"})
        pairs.append((1000 * (middle - start), 1000 * (time.perf_counter() - middle)))
    client.ask("DELETE", path)
    direct, served = (statistics.median(each) for each in zip(*pairs[1:], strict=True))
    added = statistics.median(second - first for first, second in pairs[1:])
    print(f"| A click on {recognizer.device}, median of {clicks} | ms |\n|---|---|")
    print(f"| In Python | {direct:.1f} |\n| Through HTTP | {served:.1f} |\n| Added by HTTP | {added:.1f} |\n")
    return added <= MAX_ADDED_MS and masks_in(view) == masks_of(scene)


def expected_answers(recognizer: Recognizer, photo: bytes) -> list[list[str]]:
    with recognizer.open(photo) as scene:
        scene.decompose(LABELS)
        answers = [masks_of(scene)]
        for point in POINTS:
            scene.probe(point, "cup")
            answers.append(masks_of(scene))
        return answers


def soak(recognizer: Recognizer, url: str, server: psutil.Process, clients: int, seconds: float) -> bool:
    expected = {photo: expected_answers(recognizer, photo) for photo in PHOTOS}
    end = time.monotonic() + seconds

    def work(number: int) -> Counter[bool]:
        client, choices, verdicts = Client(url), random.Random(number), Counter[bool]()
        while time.monotonic() < end:
            path, view = decomposed(client, photo := choices.choice(PHOTOS))
            views = [view, *(client.ask("POST", f"{path}/nodes/0/probe", {"point": p, "label": "cup"}) for p in POINTS)]
            verdicts.update(masks_in(view) == right for view, right in zip(views, expected[photo], strict=True))
            client.ask("DELETE", path)
        return verdicts

    peaks = [0.0] * STAGES
    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(work, range(clients))
        while (left := end - time.monotonic()) > 0:
            stage = STAGES - 1 - min(int(STAGES * left / seconds), STAGES - 1)
            peaks[stage] = max(peaks[stage], server.memory_info().rss / 2**20)
            time.sleep(0.1)
        verdicts = sum(results, Counter[bool]())
    print(f"| Seconds, with {clients} clients | The server's highest resident memory, MB |\n|---|---|")
    for stage, peak in enumerate(peaks):
        print(f"| {seconds * stage / STAGES:.0f} to {seconds * (stage + 1) / STAGES:.0f} | {peak:.0f} |")
    print(f"\n{verdicts[True]} of {verdicts.total()} answers equal the SDK's.")
    return verdicts[True] == verdicts.total() > 0 and peaks[-1] <= MAX_GROWTH * max(peaks[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clicks", type=int, default=40)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=120, help="0 times only the clicks")
    parser.add_argument("--bundle", default="default")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    recognizer = Recognizer.load(options.bundle, options.device)
    with started("--bundle", options.bundle, "--device", options.device, "--cache-mb", str(CACHE_MB)) as (url, server):
        good = time_clicks(recognizer, url, options.clicks)
        if options.seconds:
            good &= soak(recognizer, url, server, options.clients, options.seconds)
    sys.exit(not good)


if __name__ == "__main__":
    main()
