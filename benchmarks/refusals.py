"""How soon input past each limit of docs/limits.md is refused, in a process that may take 2 GB of memory.

    python -m benchmarks.refusals

The status is 1 if a case is not refused for the right cause. It needs Linux.
"""

import itertools
import json
import resource
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from virreq_sdk import InputError, Knowledge, Scene
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import read_labels

MEMORY = 2 << 30
SIDE = 15_000
ALIAS_BOMB = "things:\n  a0: &a0 [x, y]\n" + "".join(
    f"  a{n + 1}: &a{n + 1} {{{', '.join(f'k{k}: *a{n}' for k in range(9))}}}\n" for n in range(12)
)

Case = tuple[str, str, Callable[[], object]]  # what is asked, words of the refusal, and the call


def png_header(width: int, height: int) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT")


def tree_with(counts: str | None = None, masks: int = 1) -> dict[str, Any]:
    data = tree_file.to_dict(Scene((SIDE, SIDE)))
    region = {**data["root"], "kind": "region"}
    region["mask"] = {**region["mask"], "counts": counts or region["mask"]["counts"]}
    data["root"]["children"] = [{**region, "id": id} for id in range(1, masks + 1)]
    return data


def coco_with(segmentation: object, masks: int = 1) -> dict[str, Any]:
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": SIDE, "height": SIDE}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": segmentation}] * masks,
    }


def cases(scratch: Path) -> Iterator[Case]:
    def saved(content: object, name: str = "a.json") -> Path:
        path = Path(tempfile.mkdtemp(dir=scratch), name)
        text = content if isinstance(content, (str, bytes)) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def dataset(path: Path) -> Callable[[], object]:
        return lambda: open_dataset(path.parent).tree(0)

    def knowledge(text: str) -> Callable[[], object]:
        return partial(Knowledge.load, saved(text, "a.yaml"))

    yield "An image of 251 megapixels", "250 megapixels", partial(Photo.open, png_header(20_000, 12_550))
    yield "One of 4 billion", "250 megapixels", partial(Photo.open, png_header(65_000, 65_000))
    array = np.broadcast_to(np.uint8(0), (20_000, 20_000, 3))
    yield "An array of 400 megapixels", "250 megapixels", partial(Photo.open, array)
    yield "Labels without end", "5000 labels", partial(Scene((9, 9)).decompose, map(str, itertools.count()))
    yield "A list of 250,000 labels", "50000 labels", partial(read_labels, saved("\n".join(map(str, range(250_000)))))
    yield "A million synonyms", "100 synonyms", knowledge("things: " + "a|" * 990_000 + "a")
    yield "A million levels, inline", "16 levels", partial(Knowledge, "a[" * 1_000_000)
    yield "A million levels, in YAML", "line 1", knowledge("things: " + "[" * 1_000_000)
    yield "Aliases of aliases", "50000 labels", knowledge(ALIAS_BOMB)
    long_aliases = f"things:\n  a: &a {'x' * 1_000_000}\n" + "  b: *a\n" * 50_000
    yield "Aliases of a megabyte of text", "aliases written out", knowledge(long_aliases)
    yield "A tree of 101 MB", "too large", partial(tree_file.load, saved(bytes(101_000_000)))
    yield (
        "A mask of 90 million runs",
        "run-length mask is at most",
        partial(tree_file.load, saved(tree_with("1" * 90_000_000))),
    )
    yield "A tree of 1,000 huge masks", "boxes", partial(tree_file.load, saved(tree_with(masks=1000)))

    runs, square = {"size": [SIDE, SIDE], "counts": [0, SIDE * SIDE]}, [0, 0, SIDE, 0, SIDE, SIDE, 0, SIDE]
    yield "The same in COCO", "boxes", dataset(saved(coco_with(runs, 1000)))
    shapes = [{"label": "car", "points": np.reshape(square, (4, 2)).tolist()}] * 100
    labelme = {"shapes": shapes, "imagePath": "a.jpg", "imageWidth": SIDE, "imageHeight": SIDE}
    yield "100 in LabelMe", "boxes", dataset(saved(labelme))
    yield "A polygon of 600 million pixels' length", "pixels long", dataset(saved(coco_with([square * 10_000])))
    task = saved({"labels": ["car"]}, "task.json")
    task.with_name("a.png").write_bytes(png_header(20_000, 12_550))
    yield "A label image of 251 megapixels", "250 megapixels", dataset(task)
    task = saved({"labels": ["car"]}, "task.json")
    ids = np.random.default_rng(0).integers(65_536, size=(800, 800), dtype=np.uint16)
    Image.fromarray(ids).save(task.with_name("a.png"))
    yield "A label image of noise", "boxes", dataset(task)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    print("| Input | Refused after, ms |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, cause, call in cases(Path(scratch)):
            start, message = time.perf_counter(), "it was accepted"
            try:
                call()
            except InputError as error:
                message = str(error)
            if cause not in message:
                sys.exit(f"{name}: {message}")
            print(f"| {name} | {1000 * (time.perf_counter() - start):.0f} |")


if __name__ == "__main__":
    main()
