"""Memory over many mixed images from several threads, with each answer compared to a serial one.

    python -m benchmarks.soak [--images 500] [--threads 4] [--compare-every 1] [--bundle DIR] [--device cpu]

Scenes are not closed, as in a careless loop. The status is 1 if an answer differs or memory does not level off.
"""

import argparse
import hashlib
import io
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
from PIL import ExifTags, Image

from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.demo import installed_photo
from virreq_sdk.images import ImageSource, Photo
from virreq_sdk.progress import track

PHOTOS = [Photo.open(installed_photo(name)) for name in ("astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg")]
LABELS = ["person", "cat", "cup", "table", "sky"]
KNOWLEDGE = Knowledge("person[face, hair], cat[eye, ear], cup", "table, sky")
# A mode and a format. Without a format, the image comes as an array or as a PIL image.
FORMS = [
    *[("RGB", "JPEG"), ("RGB", None), ("L", "JPEG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("RGB", "TIFF")],
    *[("L", None), ("RGB", "WEBP"), ("P", "PNG")],
]
CLICK_EVERY = 5  # a click costs several times a Type-I request
PARSE_EVERY = 20
LARGE_EVERY = 25  # a camera's JPEG; each stage holds some, so that their peaks compare
STAGES = 5
MAX_GROWTH = 1.1  # of the last stage's peak over the highest before it


def image(number: int) -> ImageSource:
    """Every image has a size of its own, from a thumbnail to 24 megapixels, so no cache by shape can hide."""
    chance, large = random.Random(number), number % LARGE_EVERY == LARGE_EVERY - 1
    side = chance.uniform(3500, 4900) if large else 64 * 24 ** chance.random()
    aspect = 2 ** chance.uniform(-0.4, 0.4) if large else 2 ** chance.triangular(-1.5, 1.5)
    pixels = chance.choice(PHOTOS).resized((round(side * aspect), round(side / aspect)))
    mode, format = FORMS[0 if large else number % len(FORMS)]
    if format is None:
        return pixels if mode == "RGB" else Image.fromarray(pixels).convert(mode)
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = chance.randint(1, 8)
    Image.fromarray(pixels).convert(mode).save(file, format, exif=exif, compress_level=1, method=0)
    return file.getvalue()


def answer(recognizer: Recognizer, number: int) -> str:
    """A digest of the tree. Keeping the trees would make memory grow."""
    if number % PARSE_EVERY == PARSE_EVERY - 1:
        scene = recognizer.parse(image(number), KNOWLEDGE)
    else:
        scene = recognizer.open(image(number))
        scene.decompose(LABELS)
    if number % CLICK_EVERY == CLICK_EVERY - 1:
        scene.probe((scene.box.width // 2, scene.box.height // 2), "cup")
    digest = hashlib.sha256()
    for node in list(scene.walk())[1:]:
        digest.update(repr([node.path, node.kind, node.box, node.score]).encode() + node.shape.bits.tobytes())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--compare-every", type=int, default=1, help="ask only every Nth image again")
    parser.add_argument("--bundle")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if options.images < STAGES or min(options.threads, options.compare_every) < 1:
        parser.error(f"--images is at least {STAGES}, and the other numbers at least 1")
    recognizer = Recognizer.load(options.bundle, options.device, threads=1)

    def job(number: int) -> tuple[str, float]:
        return answer(recognizer, number), psutil.Process().memory_info().rss / 2**20

    with ThreadPoolExecutor(options.threads) as pool:
        answers, resident = zip(*track(pool.map(job, range(options.images)), "Soaking", options.images), strict=True)
    again = range(0, options.images, options.compare_every)
    differing = [number for number in track(again, "Comparing") if answer(recognizer, number) != answers[number]]

    print(f"| Images ({options.threads} threads, {recognizer.device}) | Highest resident memory, MB |\n|---|---|")
    peaks = []
    for stage in range(STAGES):
        start, stop = (options.images * edge // STAGES for edge in (stage, stage + 1))
        peaks.append(max(resident[start:stop]))
        print(f"| {start + 1} to {stop} | {peaks[-1]:.0f} |")
    print(f"\n{len(again) - len(differing)} of {len(again)} answers that were asked again in one thread are the same.")
    if differing:
        sys.exit(f"These images differ: {differing}")
    if peaks[-1] > MAX_GROWTH * max(peaks[:-1]):
        sys.exit("Memory does not level off.")


if __name__ == "__main__":
    main()
