"""How far each graph is from the limit: its arithmetic over its time, as a share of the CPU's measured peak."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from benchmarks.arithmetic import count_operations, peak_rate
from benchmarks.bench import Bench
from benchmarks.contenders import perform
from benchmarks.features import OPEN, on_a_photo, with_labels
from benchmarks.measuring import header, median_seconds, ms, row
from benchmarks.routes import Api
from virreq_sdk.backends.base import Graph

PRECISIONS = ("int8", "fp32")


def real_inputs(bench: Bench, api: Api) -> dict[str, Mapping[str, Any]]:
    """What each graph is first given by the requests on a photograph."""
    backend: Any = api.recognizer.backend
    graph, seen = backend.graph, {}

    def recording(name: str) -> Graph:
        def run(inputs: Mapping[str, Any]) -> Any:
            seen.setdefault(name, inputs)
            return graph(name)(inputs)

        return run

    backend.graph = recording
    jobs = on_a_photo(bench.photo(0, bench.sizes[0]), bench.sizes[0])
    for job in (jobs.pop(OPEN), *jobs.values(), *with_labels([]).values()):
        perform(api, job)
    backend.graph = graph
    return seen


def graph_rows(bench: Bench, bundle: Path, peaks: Mapping[str, float]) -> None:
    api = bench.api(bundle)()
    backend: Any = api.recognizer.backend
    seen = real_inputs(bench, api)
    for name in backend.bundle.manifest.graphs:
        if name not in seen:
            row(f"`{name}`", "not run by these requests", *[""] * 5)
            continue
        time = median_seconds(partial(backend.graph(name), seen[name]), bench.repeats)
        counts = count_operations(onnx.load(backend.bundle.graph_file(name, backend.precision)), seen[name])
        limit = sum(counts[precision] / peaks[precision] for precision in PRECISIONS)
        shape = "x".join(map(str, next(iter(seen[name].values())).shape))
        operations = (f"{counts[precision] / 1e9:.2f}" for precision in PRECISIONS)
        row(f"`{name}`", shape, *operations, ms(time), ms(limit), f"{limit / time:.0%}")


def graphs(bench: Bench) -> None:
    bundles = bench.default, bench.paper
    peaks = {precision: peak_rate(precision, bench.threads) for precision in PRECISIONS}
    rates = " and ".join(f"{rate / 1e9:,.0f} G {name} operations" for name, rate in peaks.items())
    columns = "Graph", "First input", "int8, G operations", "fp32, G operations", "Time, ms", "At the peak, ms", "Share"
    header(f"Graphs, against a peak of {rates} a second", columns)
    for bundle in bundles:
        graph_rows(bench, bundle, peaks)
