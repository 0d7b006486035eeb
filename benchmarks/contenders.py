"""What a contender does, and the process of its own that it does it in. Nothing of virreq is imported."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measuring import peak_mb

Point = tuple[int, int]
Things = dict[str, list[str]]  # each with its parts


class Contender:
    """One way to get the jobs done. Each returns how many masks it gave, all of them read, or None if it cannot."""

    def regions(self, photo: Path, labels: list[str]) -> int | None:
        """Open a photograph, and answer a Type-I request. The next three jobs are on that scene."""

    def relabel(self, labels: list[str]) -> int | None:
        """Another Type-I request."""

    def clicks(self, points: list[Point], label: str) -> int | None:
        """An instance for each point, one after another."""

    def parts(self, labels: list[str]) -> int | None:
        """Split the instance that was clicked last."""

    def parse(self, photo: Path, things: Things, stuff: list[str]) -> int | None:
        """Regions, instances and parts. Only the instances are counted."""

    def draw(self, photo: Path, things: Things, stuff: list[str]) -> int | None:
        """Parse, and save the tree and its picture."""

    def teach(self, examples: Path) -> int | None:
        """`inputs.write_examples` makes the folder. This job and the next two count images."""

    def evaluate(self, examples: Path) -> int | None:
        """Parse the examples' images, and score the trees."""

    def export(self, examples: Path) -> int | None:
        """Write the examples as COCO."""

    def peak_mb(self) -> float:
        return peak_mb()

    def close(self) -> None:
        """Stop the processes that it started."""


class Job(NamedTuple):
    method: str  # of `Contender`
    arguments: tuple[object, ...] = ()


class Result(NamedTuple):
    seconds: float
    answer: Any


class Worker:
    """A new process with one contender in it, so that start-up, memory and threads are that contender's alone."""

    def __init__(self, make: Callable[[], Contender]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.load_seconds = self._pool.submit(_start, make).result()  # without Python's start and the imports

    def perform(self, *jobs: Job) -> list[Result]:
        return self._pool.submit(_perform, jobs).result()

    def peak_mb(self) -> float:
        return float(self.perform(Job("peak_mb"))[0].answer)

    def close(self) -> None:
        with self._pool:
            self.perform(Job("close"))


def perform(contender: Contender, job: Job) -> Result:
    start = time.perf_counter()
    answer = getattr(contender, job.method)(*job.arguments)
    return Result(time.perf_counter() - start, answer)


_contender = Contender()  # in a worker's process, its own


def _start(make: Callable[[], Contender]) -> float:
    global _contender
    start = time.perf_counter()
    _contender = make()
    return time.perf_counter() - start


def _perform(jobs: Sequence[Job]) -> list[Result]:
    return [perform(_contender, job) for job in jobs]
