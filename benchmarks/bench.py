"""One run's settings, its images, and what is built once and kept in the cache."""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.client import virreq
from benchmarks.contenders import Contender
from benchmarks.peers import glue
from benchmarks.peers.paper import stock_recognizer
from benchmarks.routes import Api, Cli, Http
from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.bundle import MANIFEST, Bundle
from virreq_sdk.errors import InputError
from virreq_sdk.files import cache_folder, new_folder, sha256
from virreq_sdk.geometry import Size
from virreq_sdk.hub import bundle_folder
from virreq_sdk.models.base import Effort

ROUTES = {"api": "API", "cli": "CLI", "http": "HTTP"}
PEERS = {"fp32": "PyTorch fp32", "bf16": "PyTorch bf16", "onnx": "ONNX fp32"}
NETWORKS = "segformer-b0+condinst-r50"
FAMILIES = "segformer", "condinst"
STOCK_MODELS = Path(glue.__file__).with_name("stock.py")  # importing it would bring in torch


@dataclass
class Bench:
    scratch: Path
    photos: Sequence[Path] = field(default_factory=inputs.installed_photos)
    contenders: Sequence[str] = (*ROUTES, *PEERS)
    repeats: int = 3
    examples: int = 2
    threads: int | None = None
    bundle: str | None = None  # in place of the default bundle
    networks: str = NETWORKS
    cache: Path = field(default_factory=lambda: cache_folder() / "benchmarks")
    # Each step is ten times the one before it.
    sizes: Sequence[Size] = ((600, 400), (1897, 1265), (6000, 4000))
    labels: Sequence[int] = (1, 10, 100, 1000)
    instances: Sequence[int] = (2, 20, 200)
    missed: list[str] = field(default_factory=list)

    def check(self, holds: bool, bound: str) -> None:
        """Note a bound that is missed. The run goes on, and fails at its end."""
        if not holds:
            self.missed.append(bound)

    def photo(self, number: int, size: Size) -> Path:
        number %= len(self.photos)
        path = self.scratch / f"photo-{number}-{size[0]}.jpg"
        return path if path.exists() else inputs.write_photo(self.photos[number], size, path)

    @cached_property
    def dataset(self) -> Path:
        sources = [self.photos[number % len(self.photos)] for number in range(self.examples)]
        return inputs.write_examples(sources, self.sizes[0], self.scratch / "examples")

    # Bundles

    @cached_property
    def default(self) -> Path:
        return self._with_labels(bundle_folder(self.bundle), "default")

    @cached_property
    def paper(self) -> Path:
        folder = self.cache / self.networks
        if not folder.exists():
            _announce(folder)
            virreq("export", "--random", self.networks, "--out", folder)
        return self._with_labels(folder, "paper")

    def _with_labels(self, source: Path, name: str) -> Path:
        """A copy of a bundle in which the benchmark's labels are embedded, as `virreq embed` would leave it."""
        labels = [*inputs.many_labels(max(self.labels)), *inputs.LABELS, *glue.BACKGROUNDS]
        folder = self._entry(name, sha256(source / MANIFEST), labels, inputs.THINGS)
        if not folder.exists():
            with new_folder(folder) as draft:
                shutil.copytree(source, draft, dirs_exist_ok=True)
                recognizer = Recognizer.load(draft, "cpu", self.threads)
                recognizer.embed(Knowledge(inputs.THINGS))
                recognizer.embed(Knowledge(stuff=list(dict.fromkeys(labels))))
                recognizer.type1.texts.store([*labels, *inputs.THINGS])  # the peers use no other wordings
        return folder

    def _entry(self, name: str, *ingredients: object) -> Path:
        """The cache's folder for what is made of these. If it is still to be built, outdated ones are deleted."""
        folder = self.cache / f"{name}-{hashlib.sha256(repr(list(ingredients)).encode()).hexdigest()[:12]}"
        if not folder.exists():
            _announce(folder)
            for outdated in self.cache.glob(f"{name}-*"):
                shutil.rmtree(outdated)
        return folder

    # Contenders

    def api(self, bundle: Path, effort: Effort = "balanced") -> Callable[[], Api]:
        return partial(Api, partial(Recognizer.load, bundle, "cpu", self.threads, effort), self.scratch)

    def contender(self, name: str, bundle: Path) -> Callable[[], Contender]:
        """What makes it, in a worker's process. Whatever has to be built first is built now."""
        options = ["--bundle", str(bundle), "--device", "cpu", *(["--threads", str(self.threads)] * bool(self.threads))]
        if name in ROUTES:
            others = {"cli": partial(Cli, options, self.scratch), "http": partial(Http, options)}
            return others.get(name) or self.api(bundle)
        manifest = Bundle(bundle).manifest
        if (manifest.type1.family, manifest.type2.family) == FAMILIES:
            folder = self._stock(list(manifest.graphs), self.networks)
            return partial(Api, partial(stock_recognizer, bundle, name, folder, self.threads), self.scratch)
        if (manifest.type1.text_encoder, manifest.type2.family) != (glue.ENCODER, "sam2"):
            raise InputError(f"the peers run other models than this bundle: pass --contenders {' '.join(ROUTES)}")
        return partial(glue.Glue, bundle, name, self._stock(glue.MODELS, None), self.threads)

    def _stock(self, models: Sequence[str], networks: str | None) -> Path:
        folder = self._entry(f"stock-{networks or 'default'}", sorted(models), sha256(STOCK_MODELS))
        if not folder.exists():
            write_stock(folder, models, networks)
        return folder


def write_stock(folder: Path, models: Sequence[str], networks: str | None) -> None:
    """In another process, so that torch and its memory stay out of this one."""
    command = [sys.executable, "-m", "benchmarks.peers.export", str(folder), *models]
    subprocess.run([*command, *(["--networks", networks] if networks else [])], check=True, stdout=sys.stderr)


def _announce(folder: Path) -> None:
    print(f"Building {folder}. This is done once.", file=sys.stderr)
