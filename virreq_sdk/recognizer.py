"""The entry point: a bundle, loaded on a device."""

import copy
import hashlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from virreq_sdk.backends import Backend, open_backend
from virreq_sdk.batch import Batch, Outcome
from virreq_sdk.bundle import Bundle
from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike
from virreq_sdk.formats import tree_file
from virreq_sdk.geometry import Size
from virreq_sdk.hub import bundle_folder
from virreq_sdk.images import Channels, ImageSource, Photo
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.models import open_families
from virreq_sdk.models.base import Effort
from virreq_sdk.models.lessons import Lessons
from virreq_sdk.parsing import MIN_AREA, MIN_SCORE, STRIDE, Parser
from virreq_sdk.responder import ModelResponder
from virreq_sdk.teaching import storage, teacher
from virreq_sdk.tree import Scene
from virreq_sdk.warmup import warmup

EFFORTS = get_args(Effort)


class Recognizer:
    """Opens images for requests. One recognizer serves many threads."""

    def __init__(self, backend: Backend, effort: Effort = "balanced") -> None:
        self.backend = backend
        self.bundle = backend.bundle
        self.effort = effort
        self.type1, self.type2 = open_families(backend, effort)
        self.type1.lessons = storage.read_lessons(self.bundle)

    @classmethod
    def load(
        cls,
        bundle: PathLike | None = None,
        device: str = "auto",
        threads: int | None = None,
        effort: Effort = "balanced",
    ) -> "Recognizer":
        """Load a bundle's folder, a Hugging Face repository, or the default bundle, which is built on first use.

        `threads` bounds the CPU threads that one graph uses; by default it takes a thread for each core.
        `effort` trades time for accuracy in the default families: "fast", "balanced" or "best".
        """
        if effort not in EFFORTS:
            raise InputError(f"effort is one of {', '.join(map(repr, EFFORTS))}, not {effort!r}")
        if threads is not None and not (isinstance(threads, int) and threads >= 1):
            raise InputError(f"threads is a whole number from 1 up, not {threads!r}")
        opened = Bundle(bundle_folder(bundle))
        if not opened.trained:
            warnings.warn(f"the bundle {opened.folder} is UNTRAINED: its masks mean nothing", stacklevel=2)
        return cls(open_backend(opened, device, threads), effort)

    @property
    def device(self) -> str:
        """The device in use, which tells what "auto" chose."""
        return self.backend.device

    @property
    def lessons(self) -> Lessons:
        return self.type1.lessons

    @property
    def taught(self) -> dict[str, int]:
        """The path of each label that was taught, with the number of examples that showed it."""
        return {"/".join(path): sums.examples for path, sums in sorted(self.lessons.sums.items())}

    @property
    def identity(self) -> str:
        """A digest of what decides the answers: the bundle, what was taught, and the effort."""
        return hashlib.sha256(f"{self.bundle.identity} {self.lessons.digest} {self.effort}".encode()).hexdigest()[:16]

    def open(self, image: ImageSource, channels: Channels = "rgb") -> Scene:
        """A scene for a path, encoded bytes, a PIL image or a (height, width, 3) array. The input is copied."""
        photo = Photo.open(image, channels)
        scene = Scene(photo.box.size, photo)
        self.adopt(scene)
        return scene

    def parse(
        self,
        image: ImageSource,
        knowledge: Knowledge | PathLike,
        *,
        min_score: float = MIN_SCORE,
        min_area: int = MIN_AREA,
        strict: bool = False,
        stride: int = STRIDE,
        channels: Channels = "rgb",
    ) -> Scene:
        """The whole tree: regions, the instances of each thing, their parts, and so on.

        Instances under `min_score`, and nodes under `min_area` pixels, are left out. A region gains the pixels of its
        instances; with `strict`, they are cut to it instead. `stride` spaces the probes of families that use a grid.
        """
        knowledge = Knowledge.of(knowledge)
        scene = self.open(image, channels)
        parser = Parser(self.adopt(scene), knowledge.version, min_score, min_area, strict, stride)
        parser.expand(scene, knowledge.concepts)
        return scene

    def teach(self, scenes: Iterable[Scene]) -> "Recognizer":
        """A new recognizer that has also learnt from these labelled scenes. This one stays as it is."""
        return self._with_lessons(teacher.teach(self.type1, scenes))

    def lend_parts(self, source: str, target: str) -> "Recognizer":
        """A new recognizer that uses what was taught of one thing's parts for another's: "car" to "caravan"."""
        lessons = self.lessons.lent(source.split("/"), target.split("/"))
        if lessons.digest == self.lessons.digest:
            raise InputError(f"no parts of {source!r} were taught, so there is nothing to lend")
        return self._with_lessons(lessons)

    def save(self, folder: PathLike) -> None:
        """Write the bundle, with all that was taught, into a new folder."""
        storage.save_bundle(self.bundle, self.lessons, folder)

    def _with_lessons(self, lessons: Lessons) -> "Recognizer":
        student, family = copy.copy(self), copy.copy(self.type1)  # the loaded graphs are shared
        student.type1, family.lessons = family, lessons
        return student

    def warmup(self, size: Size, knowledge: Knowledge | PathLike) -> None:
        """Do every build, embedding and allocation for frames of (width, height) now, so that no frame stalls."""
        warmup(self, size, knowledge)

    def parse_many(
        self,
        sources: PathLike | Iterable[PathLike],
        knowledge: Knowledge | PathLike,
        out: PathLike | None = None,
        *,
        workers: int | None = None,
        **options: Any,
    ) -> Iterator[Outcome]:
        """Parse files, folders, globs and videos as `virreq parse` does, while you iterate. `Batch` has the options."""
        return Batch(sources, knowledge, out, **options).run(lambda: self, workers)

    def restore(self, path: PathLike, image: ImageSource | None = None) -> Scene:
        """Open a saved tree. Its image is looked for only inside the tree's folder; requests need it."""
        scene = tree_file.restore(path, image)
        if scene.photo:
            self.adopt(scene)
        return scene

    def adopt(self, scene: Scene) -> ModelResponder:
        """Answer the requests on a scene that has its photo, from now on."""
        assert scene.photo
        responder = scene.responder = ModelResponder(self.type1, self.type2, scene.photo)
        scene.bundle = scene.bundle or self.identity
        scene.untrained |= not self.bundle.trained
        return responder

    def embed(self, knowledge: Knowledge | PathLike) -> int:
        """Store the text embeddings of a vocabulary in the bundle's folder. Returns how many were new."""
        knowledge = Knowledge.of(knowledge)
        families = [family for family in (self.type1, self.type2) if family.entry.text_encoder]
        return sum(family.texts.store(family.prompts_of(knowledge)) for family in families)
