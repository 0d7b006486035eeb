"""The server's state: its scenes, the recognizer that answers them, and the memory that they may take."""

import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastapi import HTTPException

from virreq_sdk.errors import InputError
from virreq_sdk.formats import tree_file
from virreq_sdk.images import Photo, open_image
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.parsing import MIN_AREA, MIN_SCORE
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.serve.schemas import Health
from virreq_sdk.serve.session import Session
from virreq_sdk.serve.settings import MB, Settings
from virreq_sdk.tree import Scene


@dataclass(frozen=True)
class _Examples:
    """Saved trees with their images, read anew on each pass, so that only one is in memory."""

    files: Sequence[tuple[Path, Path]]

    def __iter__(self) -> Iterator[Scene]:
        return (tree_file.restore(tree, image) for tree, image in self.files)


class Service:
    """Locks are taken in one order: `_teaching`, a session's, `workers`, `_lock`."""

    def __init__(self, recognizer: Recognizer, settings: Settings) -> None:
        self.untaught = self.recognizer = recognizer
        self.settings = settings
        self.workers = threading.Semaphore(settings.workers)
        self._spool = tempfile.TemporaryDirectory(prefix="virreq-")
        self._sessions: dict[str, Session] = {}
        self._used: dict[str, float] = {}  # when each was last asked for
        self._lock = threading.Lock()
        self._teaching = threading.Lock()
        self._examples = 0
        self._saved: Path | None = None

    def close(self) -> None:
        self._spool.cleanup()

    def health(self) -> Health:
        return Health(
            device=self.recognizer.device, untrained=not self.untaught.bundle.trained, taught_from=self._examples
        )

    @property
    def sessions(self) -> list[Session]:
        with self._lock:
            return list(self._sessions.values())

    @property
    def cached_bytes(self) -> int:
        return sum(session.cached_bytes for session in self.sessions)

    @property
    def tree_bytes(self) -> int:
        return sum(session.tree_bytes for session in self.sessions)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._spool.name) as folder:
            yield Path(folder)

    # Scenes

    def read(
        self,
        upload: bytes,
        knowledge: Knowledge | None,
        min_score: float = MIN_SCORE,
        min_area: int = MIN_AREA,
        strict: bool = False,
    ) -> Scene:
        """Decode an upload, and parse it if there is a knowledge base. A worker's place is held around this."""
        with open_image(upload) as image:
            pixels = image.width * image.height
        if pixels > self.settings.max_megapixels * 1e6:
            raise HTTPException(413, f"this server takes at most {self.settings.max_megapixels} megapixels")
        photo = Photo.open(upload)
        if knowledge is None:
            return Scene(photo.box.size, photo)
        with self.recognizer.parse(photo, knowledge, min_score=min_score, min_area=min_area, strict=strict) as scene:
            return scene

    def add(self, scene: Scene, upload: bytes, name: str) -> Session:
        session = Session(scene, upload, name, Path(self._spool.name))
        with self._lock:
            if room := len(self._sessions) < self.settings.max_scenes:
                self._sessions[session.id], self._used[session.id] = session, time.monotonic()
        if not room:
            shutil.rmtree(session.folder)
            raise HTTPException(429, f"this server holds at most {self.settings.max_scenes} scenes: delete some")
        return session

    def delete(self, id: str) -> None:
        with self.holding(id) as session:
            with self._lock:
                del self._sessions[id], self._used[id]
            session.deleted = True
            session.sleep()
            shutil.rmtree(session.folder)

    def check_room(self) -> None:
        """Trees are never dropped, so once they fill their share, what would add to them is refused."""
        if self.tree_bytes > self.settings.trees_mb * MB:
            raise HTTPException(429, "the scenes' trees fill the server's memory: download and delete some")

    @contextmanager
    def holding(self, id: str) -> Iterator[Session]:
        """A scene, for this thread alone."""
        gone = HTTPException(404, "there is no such scene: it was deleted, or the server was restarted")
        with self._lock:
            if id not in self._sessions:
                raise gone
            session, self._used[id] = self._sessions[id], time.monotonic()
        try:
            with session.lock:
                if session.deleted:
                    raise gone
                try:
                    yield session
                finally:
                    session.weigh()
        finally:
            self._trim(session)

    @contextmanager
    def asking(self, id: str) -> Iterator[Session]:
        """A scene that takes requests."""
        self.check_room()
        with self.holding(id) as session, self.workers:
            session.wake(self.recognizer)
            yield session

    def _trim(self, newest: Session) -> None:
        """Put the longest unused scenes to sleep. The newest stays, or each click on it would start afresh."""
        if (excess := self.cached_bytes - self.settings.cache_mb * MB) <= 0:
            return
        for session in sorted(self.sessions, key=lambda session: self._used.get(session.id, 0)):
            if excess > 0 and session is not newest:
                excess -= session.sleep_if_idle()

    # Teaching

    def teach(self, ids: Sequence[str] | None) -> None:
        """Always from the bundle that was loaded, so that a scene that is corrected again does not count twice."""
        chosen = (
            [session.id for session in self.sessions if session.edited] if ids is None else list(dict.fromkeys(ids))
        )
        if not chosen:
            raise InputError("there is nothing to teach from: correct a scene first")
        with self._teaching, self.scratch() as folder:
            copies = []  # so that work on the scenes goes on meanwhile
            for number, id in enumerate(chosen):
                with self.holding(id) as session:
                    copies.append((folder / f"{number}.json", folder / f"{number}.image"))
                    session.scene.save(copies[-1][0])
                    shutil.copy(session.file, copies[-1][1])
            with self.workers:
                self._answer_with(self.untaught.teach(_Examples(copies)), chosen)

    def forget(self) -> None:
        with self._teaching:
            self._answer_with(self.untaught, [])

    def save_taught(self) -> Path:
        with self._teaching:
            if not self._examples:
                raise InputError("nothing was taught yet")
            if self._saved is None:
                folder = self.settings.taught_folder.absolute() / time.strftime("%Y-%m-%d-%H%M%S")
                self.recognizer.save(folder)
                self._saved = folder
            return self._saved

    def _answer_with(self, recognizer: Recognizer, examples: Sequence[str]) -> None:
        self.recognizer, self._examples, self._saved = recognizer, len(examples), None
        for session in self.sessions:
            session.taught = session.id in examples
            if session.recognizer not in (None, recognizer):  # it would keep the replaced lessons in memory
                session.sleep_if_idle()
