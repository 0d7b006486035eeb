"""The work on each image of a batch: skip it, or decode, parse and write it."""

from __future__ import annotations

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from virreq_sdk.arrays import Array
from virreq_sdk.batch.results import PICTURE_SUFFIX, EditedTreeError, Files
from virreq_sdk.batch.sources import frames, is_video
from virreq_sdk.batch.summary import Findings
from virreq_sdk.errors import InputError, one_line
from virreq_sdk.files import existing_file, read_text, sha256, write_file
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.vocabulary import Vocabulary
from virreq_sdk.images import Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.tree import Scene

if TYPE_CHECKING:
    from virreq_sdk.recognizer import Recognizer

HELPERS = 2  # threads beyond those in the models: one decodes the next image while another writes the last


@dataclass(frozen=True)
class Source:
    name: Path
    path: Path
    share: tuple[int, int] = (0, 1)  # (k, n): of a video's chosen frames, every nth from the kth on


@dataclass(frozen=True)
class Outcome:
    """What became of one image or frame."""

    name: str
    files: Files
    status: Literal["parsed", "current", "kept", "failed"]  # "current" was done before; "kept" is a person's work
    frame: int | None = None
    findings: Findings = field(default_factory=Findings)
    message: str = ""  # why it failed or was kept
    scene: Scene | None = None  # it has its image and takes requests only if it was parsed now


@dataclass(frozen=True)
class _Task:
    name: Path
    path: Path
    frame: int | None = None
    pixels: Array | None = None
    error: InputError | OSError | None = None


@dataclass(frozen=True)
class Job:
    """What is done to every source. It can be pickled."""

    knowledge: Knowledge
    out: Path | None
    picture: bool
    every: int
    options: dict[str, Any]  # for `Recognizer.parse`

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.knowledge)

    def run(self, sources: Iterable[Source], recognizer: Callable[[], Recognizer], workers: int) -> Iterator[Outcome]:
        """The outcomes in order. `workers` images are in the models at once, and few more in memory."""
        models = threading.Semaphore(workers)
        pool, waiting = ThreadPoolExecutor(workers + HELPERS), deque[Future[Outcome]]()
        try:
            for task in (task for source in sources for task in self._tasks(source)):
                waiting.append(pool.submit(self._attempt, task, recognizer, models))
                if len(waiting) > workers + HELPERS:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _tasks(self, source: Source) -> Iterator[_Task]:
        if not is_video(source.path):
            yield _Task(source.name, source.path)
            return
        turn, turns = source.share
        try:
            for number, pixels in frames(source.path, self.every * turns, self.every * turn):
                yield _Task(Path(f"{source.name}.frames", f"{number:06}"), source.path, number, pixels)
        except (InputError, OSError) as error:
            if turn == 0:
                yield _Task(source.name, source.path, error=error)

    def _attempt(self, task: _Task, recognizer: Callable[[], Recognizer], models: threading.Semaphore) -> Outcome:
        files = Files.at(task.path, self.out, self.picture, task.name)

        def outcome(status: Any, scene: Scene | None, message: str = "") -> Outcome:
            findings = Findings.of(scene, self.vocabulary) if scene else Findings()
            return Outcome(task.name.as_posix(), files, status, task.frame, findings, one_line(message), scene)

        try:
            if task.error:
                raise task.error
            earlier = files.check()
            frame = None if task.pixels is None else Photo.open(task.pixels, "bgr")
            if earlier and self._is_current(earlier, files, frame, recognizer()):
                return outcome("current", earlier)
            photo = frame or Photo.open(task.path)
            with models:
                scene = recognizer().parse(photo, self.knowledge, **self.options)
                scene.close()
            self._write(scene, files)
            return outcome("parsed", scene)
        except EditedTreeError as error:
            assert files.tree
            return outcome("kept", tree_file.load(files.tree), str(error))
        except InputError as error:
            return outcome("failed", None, str(error))
        except OSError as error:
            return outcome("failed", None, f"{error.filename or task.path}: {error.strerror or error}")
        except MemoryError:
            return outcome("failed", None, f"{task.path} is too large for the memory that is free: scale it down")

    @property
    def _settings(self) -> dict[str, Any]:
        return {"knowledge": self.knowledge.version, **self.options}

    def _is_current(self, earlier: Scene, files: Files, frame: Photo | None, recognizer: Recognizer) -> bool:
        """Whether parsing again would give this tree. The files alone tell, so no journal can be out of step."""
        assert files.tree and earlier.image_record
        if earlier.bundle != recognizer.identity or (files.picture and not files.picture.exists()):
            return False
        if json.loads(read_text(files.tree, tree_file.MAX_FILE_BYTES)).get("parse") != self._settings:
            return False
        if frame:
            return earlier.image_record.matches(frame)
        return earlier.image_record.file_sha256 == sha256(existing_file(files.source))

    def _write(self, scene: Scene, files: Files) -> None:
        if not files.tree:
            return
        data = tree_file.to_bytes(scene, files.tree.resolve().parent, parse=self._settings)
        files.check()  # again, since somebody may have saved there while the models ran
        # The old picture goes first, so that a kill never leaves it beside the new tree.
        files.tree.with_suffix(PICTURE_SUFFIX).unlink(missing_ok=True)
        write_file(files.tree, data)
        files.draw(scene)
