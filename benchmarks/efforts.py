"""What each effort of the default bundle costs. These are the times for `accuracy.csv`."""

import statistics
from contextlib import closing

from benchmarks.bench import Bench
from benchmarks.contenders import Worker
from benchmarks.features import FIRST_CLICK, OPEN, PARSE, on_a_photo
from benchmarks.measuring import header, ms, row
from virreq_sdk.recognizer import EFFORTS


def efforts(bench: Bench) -> None:
    size, bundle = bench.sizes[0], bench.default
    rounds = [on_a_photo(bench.photo(number, size), size) for number in range(bench.repeats)]
    header("Effort", [f"At {size[0]}x{size[1]} through the API, in ms", OPEN, PARSE])
    for effort in EFFORTS:
        with closing(Worker(bench.api(bundle, effort))) as worker:
            worker.perform(rounds[0][OPEN], rounds[0][FIRST_CLICK])
            results = [worker.perform(jobs[OPEN], jobs[PARSE]) for jobs in rounds]
        row(effort, *(ms(statistics.median(each.seconds for each in job)) for job in zip(*results, strict=True)))
