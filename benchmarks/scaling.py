"""Whether time and memory grow faster than the job: ten times the pixels, the labels and the instances."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.bench import Bench
from benchmarks.contenders import Contender, Job, Point, Worker
from benchmarks.inputs import STUFF, THINGS
from benchmarks.measuring import header, ms, row
from benchmarks.routes import Api, read_masks
from virreq_sdk import Knowledge, Scene
from virreq_sdk.geometry import Size

SLACK = 1.2  # on the growth of the job, for the machine's noise
MAX_MB = 2e9 / 2**20
LESSON_SIZE = 1200, 800


class Step(NamedTuple):
    title: str
    amount: int
    job: Job


class CoinCounter(Contender):
    """Builds a tree with a known number of instances, however good the bundle is at coins."""

    def __init__(self, make: Callable[[], Api], counts: Sequence[int]) -> None:
        self.recognizer = make().recognizer
        if self.recognizer.bundle.manifest.type1.family != "segformer":  # by its name alone, a tiny coin is not found
            self.recognizer = self.recognizer.teach([self._example(count) for count in counts])

    def count(self, photo: Path, centres: list[Point]) -> str:
        """Parse, and then click on each coin that is not among the instances."""
        with self.recognizer.parse(photo, Knowledge(["coin"], ["cloth"]), min_score=0) as scene:
            boxes = [node.box for node in scene.find("coin", "instance")]
            for centre in centres:
                if not any(box.holds(centre) and box.area * len(centres) < scene.area for box in boxes):
                    scene.probe(centre, "coin")
            total = read_masks(scene.find("coin", "instance"))
            return f"{total}, {len(boxes)} of them by `parse`"

    def _example(self, count: int) -> Scene:
        image, mask = inputs.coins(count, LESSON_SIZE)
        scene = self.recognizer.open(image)
        scene.attach(mask, "coin")
        scene.attach(~mask, "cloth")
        return scene


def series(bench: Bench, make: Callable[[], Contender], warm_up: Job, steps: Sequence[Step], repeats: int = 1) -> None:
    """In a new process. The steps grow, so each one sets its own peak."""
    before = None
    with closing(Worker(make)) as worker:
        worker.perform(warm_up)
        for title, amount, job in steps:
            results = worker.perform(*[job] * repeats)
            time, peak = statistics.median(each.seconds for each in results), worker.peak_mb()
            growth = ["", ""]
            if before:
                more, *ratios = (now / then for now, then in zip((amount, time, peak), before, strict=True))
                bench.check(max(ratios) <= SLACK * more, f"{title!r} grows no faster than the job")
                growth = [f"x{ratio:.1f}" for ratio in ratios]
            bench.check(peak < MAX_MB, f"{title!r} stays under 2 GB")
            row(title, results[-1].answer, ms(time), growth[0], f"{peak:,.0f}", growth[1])
            before = amount, time, peak


def scaling(bench: Bench) -> None:
    small, large = bench.sizes[0], bench.sizes[-1]
    default, paper = bench.api(bench.default), bench.api(bench.paper)
    header("Scaling", ["Through the API", "Instances or regions", "Time, ms", "Growth", "Peak memory, MB", "Growth"])

    def parses(name: str) -> list[Step]:
        jobs = {size: Job("parse", (bench.photo(0, size), THINGS, STUFF)) for size in bench.sizes}
        return [Step(f"{name} at {w}x{h}", w * h, job) for (w, h), job in jobs.items()]

    def coins(count: int, size: Size) -> Job:
        photo = inputs.write_jpeg(inputs.coins(count, size)[0], bench.scratch / f"coins-{count}-{size[0]}.jpg")
        return Job("count", (photo, inputs.grid(size, count)[0]))

    for name, make in (("Parse", default), ("The paper's networks: parse", paper)):
        series(bench, make, parses(name)[0].job, parses(name))
    labels = [
        Step(f"Labels on an open scene: {n:,}", n, Job("relabel", (inputs.many_labels(n),))) for n in bench.labels
    ]
    series(bench, default, Job("regions", (bench.photo(0, small), ["sky"])), labels, bench.repeats)
    crowds = [Step(f"Coins at {large[0]}x{large[1]}: {n}", n, coins(n, large)) for n in bench.instances]
    series(bench, partial(CoinCounter, default, bench.instances), coins(1, small), crowds)
