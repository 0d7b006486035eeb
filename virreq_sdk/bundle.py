"""A bundle: a folder with a manifest, ONNX graphs and text embeddings. It holds no pickle and no code."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from virreq_sdk.errors import BundleError, InputError, first_fault
from virreq_sdk.files import PathLike, inside, read_text, sha256, write_file

FORMAT_VERSION = 2  # the newest that this reads; only a bundle with a refiner or token vectors needs more than 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 20_000_000  # a family's settings may list a whole knowledge base

Shape = tuple[int, ...]


class ShapeRange(BaseModel):
    """The shapes that a family may give one input of a graph, and the usual one."""

    min: Shape
    usual: Shape
    max: Shape


class GraphEntry(BaseModel):
    variants: dict[str, str]  # file by precision: "fp32" is the portable source, "int8" is for CPUs, "fp16" for GPUs
    inputs: dict[str, ShapeRange]


class Weights(BaseModel):
    origin: str
    licence: str


class FamilyEntry(BaseModel):
    family: str  # the module in virreq_sdk.models, or a name in the entry-point group "virreq.families"
    settings: dict[str, Any] = {}  # the family's own: preprocessing, prompts, constants
    capabilities: list[str] = []
    text_encoder: str | None = None
    weights: list[Weights] = []
    trained: bool = True


class TextEncoderEntry(BaseModel):
    templates: list[str] = Field(min_length=1)  # a prompt's embedding is the mean over these
    embeddings: str | None = None
    graph: str | None = None
    tokenizer: str | None = None
    token_vectors: str | None = None  # a table too large to load: the graph is given its rows, not the tokens' ids
    weights: list[Weights] = []


class _Header(BaseModel):
    format_version: int = 1


class Manifest(_Header):
    type1: FamilyEntry
    type2: FamilyEntry
    refiner: FamilyEntry | None = None  # redraws the outlines of instances
    text_encoders: dict[str, TextEncoderEntry]
    graphs: dict[str, GraphEntry]
    lessons: str | None = None  # the file that holds what was taught
    files: dict[str, str]  # SHA-256 by name

    @property
    def families(self) -> list[FamilyEntry]:
        return [self.type1, self.type2, *filter(None, [self.refiner])]

    def save(self, folder: Path) -> None:
        tables = any(encoder.token_vectors for encoder in self.text_encoders.values())
        self.format_version = 2 if self.refiner or tables else 1  # a reader of version 1 would ignore these
        write_file(folder / MANIFEST, self.model_dump_json(indent=1).encode())


class Bundle:
    """An opened bundle. Each file is checked against its hash when it is used."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).absolute()
        if not (self.folder / MANIFEST).is_file():
            raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Make one with `virreq export`")
        try:
            data = read_text(self.place(MANIFEST), MAX_MANIFEST_BYTES)
            if (version := _Header.model_validate_json(data).format_version) > FORMAT_VERSION:
                raise BundleError(f"{folder} has format version {version}, newer than this virreq reads: upgrade it")
            self.manifest = Manifest.model_validate_json(data)
        except ValidationError as error:
            raise self.damaged(f"{MANIFEST}: {first_fault(error)}") from None
        except InputError as error:
            raise self.damaged(str(error)) from None

    @property
    def trained(self) -> bool:
        return all(entry.trained for entry in self.manifest.families)

    @property
    def identity(self) -> str:
        """A digest of what decides the answers. Adding embeddings leaves it as it is."""
        manifest = self.manifest
        sources = sorted(manifest.files.get(graph.variants.get("fp32", ""), "") for graph in manifest.graphs.values())
        return hashlib.sha256(repr([*manifest.families, sources]).encode()).hexdigest()[:16]

    def graph(self, name: str) -> GraphEntry:
        if name not in self.manifest.graphs:
            raise self.damaged(f"it lists no graph {name!r}")
        return self.manifest.graphs[name]

    def graph_file(self, name: str, precision: str) -> Path:
        """A graph in that precision, or its fp32 source if it has no such variant."""
        variants = self.graph(name).variants
        return self.file(variants.get(precision) or variants.get("fp32", f"{name}.onnx"))

    def place(self, name: str) -> Path:
        """Where a file is read or written. No name or link leads out of the folder."""
        if (path := inside(self.folder, name)) is None:
            raise self.damaged(f"{name} lies outside its folder")
        return path

    def file(self, name: str) -> Path:
        path = self.place(name)
        if not path.is_file():
            raise self.damaged(f"{name} is missing")
        if sha256(path) != self.manifest.files.get(name):
            raise self.damaged(f"{name} does not match its hash")
        return path

    def copy_file(self, name: str, folder: Path) -> None:
        """Copy a checked file to the same place in another folder."""
        source, target = self.file(name), inside(folder, name)
        if target is None:
            raise self.damaged(f"{name} lies outside its folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)

    def damaged(self, cause: str) -> BundleError:
        return BundleError(f"the bundle {self.folder} is damaged ({cause}): delete it, then copy or export it again")
