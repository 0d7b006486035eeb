"""Where a frame's time goes. The stages are timed from outside, so a recognizer that is not profiled pays nothing."""

import importlib.util
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from virreq_sdk.backends.base import Graph
from virreq_sdk.images import ImageSource, Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.probe_loop import Heads, ProbeLoop
from virreq_sdk.progress import track
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.warmup import warmup

FRAME, CLICK = "frame to tree", "click on the open scene"
PERCENTILES = (50, 95, 99)
TRACE_KEY = "traceEvents"


@dataclass
class Span:
    name: str
    start: int  # nanoseconds
    duration: int = 0
    inner: int = 0  # spent in the spans inside it


class Profiler:
    """Takes a recognizer over for good, and serves one thread. A GPU's calls end with a wait, so clocks are true."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._nvtx = importlib.util.find_spec("nvtx") and importlib.import_module("nvtx")  # in the 'gpu' extra
        self._spans: list[Span] = []
        self._open: list[Span] = []
        self._frames: list[list[Span]] = []  # for each, the whole frame and then all spans inside it
        self._clicks: list[Span] = []

        backend: Any = recognizer.backend
        graph, probe_loop = backend.graph, self._timed("probe loop", backend.probe_loop)

        def timed_graph(name: str) -> Graph:
            return self._timed(f"graph {name}", graph(name))

        def timed_loop(heads: Heads) -> ProbeLoop:
            return self._wrap(probe_loop(heads), "probe loop", "pick", "discover", "masks")  # type: ignore[no-any-return]

        backend.graph, backend.probe_loop = timed_graph, timed_loop
        self._wrap(backend, "partition", "partition")
        self._wrap(recognizer, "decode", "open")
        for family in (recognizer.type1, recognizer.type2):
            self._wrap(family, "preprocess", "encode")

    def measure(self, image: ImageSource, knowledge: Knowledge) -> None:
        """Parse one frame, then click on its centre."""
        first = len(self._spans)
        with self._span(FRAME):
            scene = self._recognizer.parse(image, knowledge)
        self._frames.append(self._spans[first:])
        with scene:
            point = scene.box.width // 2, scene.box.height // 2
            label = knowledge.concepts[0].label
            scene.probe(point, label)  # with no thing in sight, `parse` has not encoded the image for clicks
            with self._span(CLICK) as click:
                scene.probe(point, label)
            self._clicks.append(click)

    def stages(self) -> dict[str, dict[str, float]]:
        """Milliseconds a frame, and calls a frame. A stage leaves out those inside it, so a frame's stages add up."""
        times, calls = [Counter[str]() for _ in self._frames], Counter[str]()
        for spent, spans in zip(times, self._frames, strict=True):
            for span in (*spans[1:], spans[0]):  # what is left of the frame comes last
                name = "postprocess" if span.name == FRAME else span.name
                spent[name] += span.duration - span.inner
                calls[name] += 1
        return {
            FRAME: _summary([spans[0].duration for spans in self._frames], 1),
            **{name: _summary([spent[name] for spent in times], count / len(times)) for name, count in calls.items()},
            CLICK: _summary([click.duration for click in self._clicks], 1),
        }

    def trace(self) -> dict[str, Any]:
        """In Chrome's trace format, which Perfetto and chrome://tracing open."""
        origin, place = self._spans[0].start, {"ph": "X", "pid": os.getpid(), "tid": 0}
        events = [
            {"name": span.name, "ts": (span.start - origin) / 1e3, "dur": span.duration / 1e3, **place}
            for span in self._spans
        ]
        return {TRACE_KEY: events, "displayTimeUnit": "ms"}

    @contextmanager
    def _span(self, name: str) -> Iterator[Span]:
        with self._nvtx.annotate(name, domain="virreq") if self._nvtx else nullcontext():
            span = Span(name, time.perf_counter_ns())
            self._spans.append(span)
            self._open.append(span)
            try:
                yield span
            finally:
                span.duration = time.perf_counter_ns() - self._open.pop().start
                if self._open:
                    self._open[-1].inner += span.duration

    def _timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: object, **keywords: object) -> Any:
            with self._span(stage):
                return function(*arguments, **keywords)

        return timed

    def _wrap(self, target: Any, stage: str, *methods: str) -> Any:
        for method in methods:
            setattr(target, method, self._timed(stage, getattr(target, method)))
        return target


def profile_frames(recognizer: Recognizer, image: ImageSource, knowledge: Knowledge, frames: int) -> Profiler:
    """Warm up, then measure the same frame again and again."""
    warmup(recognizer, Photo.open(image).box.size, knowledge)
    recognizer.parse(image, knowledge).close()
    profiler = Profiler(recognizer)
    for _ in track(range(frames), "Profiling"):
        profiler.measure(image, knowledge)
    return profiler


def stage_table(stages: dict[str, dict[str, float]]) -> str:
    rows = (
        [name, f"{row['calls']:g}", *(f"{row[f'p{rank}_ms']:.3f}" for rank in PERCENTILES)]
        for name, row in stages.items()
    )
    return table(["stage", "calls", *(f"p{rank} (ms)" for rank in PERCENTILES)], rows)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that reads well on a terminal too. The first column is aligned left, and the others right."""
    lines = [header, *rows]
    first, *rest = (max(2, *map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in rest)])
    return "\n".join(f"| {' | '.join([line[0].ljust(first), *map(str.rjust, line[1:], rest)])} |" for line in lines)


def _summary(nanoseconds: list[int], calls: float) -> dict[str, float]:
    values = np.percentile(nanoseconds, PERCENTILES) / 1e6
    return {"calls": calls} | {f"p{rank}_ms": float(value) for rank, value in zip(PERCENTILES, values, strict=True)}
