"""Every feature through the API, the command line and HTTP, beside the peers."""

import math
import statistics
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.bench import PEERS, ROUTES, Bench
from benchmarks.contenders import Job, Result, Worker
from benchmarks.inputs import LABELS, PARTS, STUFF, THINGS, grid, many_labels
from benchmarks.measuring import header, ms, row
from virreq_sdk.bundle import Bundle
from virreq_sdk.geometry import Size

OPEN, FIRST_CLICK, NEXT_CLICK, PARSE = f"Open, and {len(LABELS)} labels", "First click", "Next click", "Parse"
PAUSE = 0.1  # between turns, so that the last contender's threads have stopped spinning
MIN_PAPER_RATIO, MAX_PAPER_CLICK = 2, 0.01

Jobs = dict[str, Job]  # by the name of their row
Times = dict[str, float]  # seconds by contender


class Contest:
    """The contenders take turns at the same jobs, so that a change in the machine's speed meets them all."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.workers: dict[str, Worker] = {}
        self.times: dict[str, Times] = {}  # by row

    def start(self, bench: Bench, bundle: Path, job: Job, stack: ExitStack) -> None:
        makers, times = {name: bench.contender(name, bundle) for name in self.names}, {}
        for name, make in makers.items():
            start = time.perf_counter()
            worker = self.workers[name] = stack.enter_context(closing(Worker(make)))
            # The command line and the server are processes of their own, for which the worker is only the client.
            loading = worker.load_seconds if name in ("cli", "http") else time.perf_counter() - start
            times[name] = loading + worker.perform(job)[0].seconds
            time.sleep(PAUSE)
        self._report("Start-up, to the first answer", times)

    def warm_up(self, jobs: Jobs) -> None:
        for name, worker in self.workers.items():
            if name != "cli":  # it keeps nothing from one job to the next
                worker.perform(*jobs.values())

    def run(self, *rounds: Jobs, only: Collection[str] = (*ROUTES, *PEERS)) -> None:
        """Prints a row for each job, with its median over the rounds."""
        results: dict[str, dict[str, list[Result]]] = {title: {} for title in rounds[0]}
        for jobs in rounds:
            for name in (name for name in self.names if name in only):
                time.sleep(PAUSE)
                for title, result in zip(jobs, self.workers[name].perform(*jobs.values()), strict=True):
                    if result.answer is not None:
                        results[title].setdefault(name, []).append(result)
        for title, by_name in results.items():
            self._report(title, {name: statistics.median(r.seconds for r in each) for name, each in by_name.items()})
            if rounds[0][title].method == "parse":  # the time follows what is found
                found = {name: str(sum(r.answer for r in each)) for name, each in by_name.items()}
                self._row("… instances found", found)

    def memory(self, title: str) -> None:
        peaks = {name: worker.peak_mb() for name, worker in self.workers.items()}
        self._row(title, {name: f"{peak:,.0f}" for name, peak in peaks.items()}, _ratio(peaks))

    def _report(self, title: str, times: Times) -> None:
        self.times[title] = times
        self._row(title, {name: ms(seconds) for name, seconds in times.items()}, _ratio(times))

    def _row(self, title: str, cells: dict[str, str], ratio: str = "") -> None:
        row(title, *(cells.get(name, "") for name in self.names), ratio)


def _ratio(costs: dict[str, float]) -> str:
    peers = [cost for name, cost in costs.items() if name in PEERS]
    return f"{min(peers) / costs['api']:.1f}" if peers and "api" in costs else ""


def on_a_photo(photo: Path, size: Size, suffix: str = "") -> Jobs:
    width, height = size
    jobs = {
        PARSE: Job("parse", (photo, THINGS, STUFF)),
        OPEN: Job("regions", (photo, LABELS)),
        FIRST_CLICK: Job("clicks", ([(width * 2 // 5, height * 2 // 3)], "person")),
        f"That instance's {len(PARTS)} parts": Job("parts", (PARTS,)),
        NEXT_CLICK: Job("clicks", ([(width * 3 // 4, height // 4)], "chair")),
    }
    return {title + suffix: job for title, job in jobs.items()}


def with_labels(counts: Sequence[int]) -> Jobs:
    known = {f"{count:,} known label{'s' * (count > 1)}": Job("relabel", (many_labels(count),)) for count in counts}
    new = f"sign number {uuid.uuid4().int % 10**6}"
    return known | {f"{len(LABELS)} known labels and a new one": Job("relabel", ([*LABELS, new],))}


def compare(bench: Bench, bundle: Path, title: str) -> dict[str, Times]:
    small, large = bench.sizes[0], bench.sizes[-1]
    contest, first = Contest(bench.contenders), on_a_photo(bench.photo(-1, small), small)
    for name in bench.contenders:
        bench.contender(name, bundle)  # any building comes before the table
    columns = [(ROUTES | PEERS)[name] for name in bench.contenders]
    header(title, [f"At {small[0]}x{small[1]}, in ms", *columns, "Best peer / API"])
    with ExitStack() as stack:
        contest.start(bench, bundle, first.pop(OPEN), stack)
        contest.warm_up({title: job for title, job in first.items() if title != PARSE} | with_labels([]))
        photos = [bench.photo(number, small) for number in range(bench.repeats)]
        contest.run(*(on_a_photo(photo, small) | with_labels(bench.labels) for photo in photos))
        for count in bench.instances[1:]:
            contest.run({f"{count} further clicks": Job("clicks", (grid(small, count)[0], "person"))})
        contest.memory("Peak memory so far, in MB")

        examples, images = (bench.dataset,), f"{bench.examples} image{'s' * (bench.examples > 1)}"
        contest.run({"Parse, and save with a picture": Job("draw", (photos[0], THINGS, STUFF))}, only=ROUTES)
        if Bundle(bundle).manifest.type1.family != "segformer":  # which is trained instead
            contest.run({f"Teach from {images}": Job("teach", examples)})
        contest.run({f"Evaluate on {images}": Job("evaluate", examples)}, only=ROUTES)
        contest.run({f"Export {images} as COCO": Job("export", examples)}, only=ROUTES)

        contest.run(on_a_photo(bench.photo(0, large), large, f", at {large[0]}x{large[1]}"))
        contest.memory("Peak memory in all, in MB")
    return contest.times


def default(bench: Bench) -> None:
    compare(bench, bench.default, "The default bundle" if bench.bundle is None else bench.bundle)


def paper(bench: Bench) -> None:
    times = compare(bench, bench.paper, f"The paper's networks: {bench.networks}, untrained")
    if "api" in bench.contenders:
        bench.check(times[NEXT_CLICK]["api"] < MAX_PAPER_CLICK, "CondInst answers a further click within 10 ms")
        for title in (OPEN, FIRST_CLICK):
            fast = times[title].get("fp32", math.inf) >= MIN_PAPER_RATIO * times[title]["api"]
            bench.check(fast, f"the paper's networks are twice as fast as PyTorch fp32 at {title!r}")
