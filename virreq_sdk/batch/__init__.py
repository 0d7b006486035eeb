"""Parsing many images, in this process or on Ray. docs/batch.md describes it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from virreq_sdk.batch.job import Job, Outcome, Source
from virreq_sdk.batch.results import check_no_link, check_writable, is_tree_name
from virreq_sdk.batch.sources import VIDEO_SUFFIXES, frame_count, image_files, is_video
from virreq_sdk.batch.summary import SUMMARY, Row, write_summary
from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike, remove_drafts
from virreq_sdk.images import SUFFIXES
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.models.base import Effort
from virreq_sdk.parsing import MIN_AREA, MIN_SCORE, STRIDE
from virreq_sdk.progress import track

if TYPE_CHECKING:
    from virreq_sdk.recognizer import Recognizer

__all__ = ["Batch", "Outcome"]

WORKERS = 1  # one graph already fills the cores, and a second image in the models only gets in its way


class Batch:
    """The sources and settings of a run. The arguments are checked here, before any bundle is needed."""

    def __init__(
        self,
        sources: PathLike | Iterable[PathLike],
        knowledge: Knowledge | PathLike,
        out: PathLike | None = None,
        *,
        every: int | None = None,
        picture: bool = False,
        progress: bool = True,
        min_score: float = MIN_SCORE,
        min_area: int = MIN_AREA,
        strict: bool = False,
        stride: int = STRIDE,
    ) -> None:
        if every is not None and every < 1:
            raise InputError(f"every is a whole number from 1 up, not {every!r}")
        paths = [Path(path) for path in ([sources] if isinstance(sources, (str, os.PathLike)) else sources)]
        options = {"min_score": min_score, "min_area": min_area, "strict": strict, "stride": stride}
        self.job = Job(Knowledge.of(knowledge), None if out is None else Path(out), picture, every or 1, options)
        self.sources = [
            Source(*pair) for pair in image_files(paths, SUFFIXES | VIDEO_SUFFIXES if every else SUFFIXES).items()
        ]
        self.many = len(self.sources) > 1 or is_video(self.sources[0].path)
        self.progress = progress and self.many
        one_file = bool(self.job.out and is_tree_name(self.job.out))
        if self.many and one_file:
            raise InputError("--out names one file, but there are several images: name a folder")
        check_writable(self.job.out)
        # A folder gets its summary even while it holds one image.
        summarised = not one_file and (self.many or paths != [self.sources[0].path])
        self.summary = self.job.out / SUMMARY if self.job.out and summarised else None
        check_no_link(self.summary)

    def run(self, recognizer: Callable[[], Recognizer], workers: int | None = None) -> Iterator[Outcome]:
        """Parse in this process, in order. The recognizer is asked for only once an image needs it."""
        if workers is not None and workers < 1:
            raise InputError(f"workers is a whole number from 1 up, not {workers!r}")
        return self._recorded(self.job.run(self.sources, recognizer, workers or WORKERS))

    def run_on_ray(
        self,
        bundle: PathLike | None = None,
        device: str = "auto",
        threads: int | None = None,
        effort: Effort = "balanced",
        *,
        workers: int | None = None,
        address: str | None = None,
    ) -> Iterator[Outcome]:
        """Parse on `workers` actors, each with its own recognizer. Outcomes come in any order, without scenes."""
        from virreq_sdk.batch.cluster import run_on_ray

        if self.job.out is None:
            raise InputError("a run on Ray leaves its trees in files: name a folder as `out`")
        return self._recorded(run_on_ray(self.job, self.sources, bundle, device, threads, effort, workers, address))

    def _recorded(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        if self.progress:
            total = sum(frame_count(each.path, self.job.every) if is_video(each.path) else 1 for each in self.sources)
            outcomes = track(outcomes, "Parsing", total)
        rows, written = [], [self.summary]
        for outcome in outcomes:
            status = {"kept": "edited", "failed": "failed"}.get(outcome.status, "ok")
            rows.append(Row(outcome.name, status, outcome.findings, outcome.message * (status == "failed")))
            written += [outcome.files.tree, outcome.files.picture]
            yield outcome
        if self.summary:
            write_summary(self.summary, rows, self.job.vocabulary)
        remove_drafts(filter(None, written))
