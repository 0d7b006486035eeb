"""The knowledge base: which labels are countable, and what their parts are."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike, write_file
from virreq_sdk.knowledge_text import MAX_DEPTH, MAX_ENTRIES, Located, parse_inline, read_sections
from virreq_sdk.labels import Label, LabelPath, add_unique

FORMAT_VERSION = 1
PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}

# Inline text, a mapping from a label to its parts, or a list of labels and such mappings.
Entries = str | Mapping[Any, Any] | Iterable[Any] | None


@dataclass(frozen=True)
class Concept:
    label: Label
    countable: bool = False
    parts: tuple["Concept", ...] = ()


class Knowledge:
    """What `parse` looks for.

    `things` are split into instances and may have parts; `stuff` is not. A part with parts, or marked `wheel*`, is
    countable too. `sofa|couch` gives a label a synonym. Either argument may be inline text: "car[wheel*, door], dog".
    """

    def __init__(self, things: Entries = None, stuff: Entries = None) -> None:
        reader = _Reader()
        names: dict[str, Label] = {}
        self.things = tuple(Concept(c.label, True, c.parts) for c in reader.concepts(things, names))
        self.stuff = reader.concepts(stuff, names)
        if countable := [concept.label.name for concept in self.stuff if concept.countable]:
            raise InputError(f"{countable[0]!r} is countable or has parts: move it from stuff to things")
        if not self.concepts:
            raise InputError("the knowledge base is empty: name some things or stuff")

    @classmethod
    def of(cls, knowledge: "Knowledge | PathLike") -> "Knowledge":
        if isinstance(knowledge, (str, os.PathLike)):
            return cls.load(knowledge)
        if not isinstance(knowledge, Knowledge):
            raise InputError(f"expected Knowledge(things=..., stuff=...), a file or a preset, got {knowledge!r:.60}")
        return knowledge

    @classmethod
    def load(cls, source: PathLike) -> "Knowledge":
        """From a preset's name ("cpp", "ade20k") or a YAML or JSON file with `things` and `stuff`."""
        path = PRESETS.get(source, Path(source)) if isinstance(source, str) else Path(source)
        if not path.exists():
            raise InputError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)})")
        try:
            sections = read_sections(path)
            if (version := sections.pop("format_version", "1")) != str(FORMAT_VERSION):
                raise InputError(f"format version {version} is newer than this virreq reads: upgrade virreq")
            if unknown := [key for key in sections if key not in ("things", "stuff")]:
                raise InputError(f"{unknown[0].place}unknown key {unknown[0]!r}: the keys are 'things' and 'stuff'")
            return cls(sections.get("things"), sections.get("stuff"))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write JSON if the name ends in .json, and YAML otherwise."""
        data = {"format_version": FORMAT_VERSION, **self.to_dict()}
        if Path(path).suffix.lower() == ".json":
            write_file(path, json.dumps(data, indent=1, ensure_ascii=False).encode())
        else:
            write_file(path, yaml.safe_dump(data, sort_keys=False, allow_unicode=True, encoding="utf-8"))

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `Knowledge(**data)`."""
        return {"things": _entries(self.things, mark=False), "stuff": _entries(self.stuff, mark=False)}

    @property
    def concepts(self) -> tuple[Concept, ...]:
        """The scene's own labels."""
        return self.things + self.stuff

    def levels(self) -> Iterator[tuple[LabelPath, tuple[Concept, ...]]]:
        """Each Type-I request that the knowledge base implies: the parent's path and its children."""
        waiting: list[tuple[LabelPath, tuple[Concept, ...]]] = [((), self.concepts)]
        for path, concepts in waiting:
            yield path, concepts
            waiting += [((*path, concept.label.name), concept.parts) for concept in concepts if concept.parts]

    @cached_property
    def version(self) -> str:
        """A digest of the content. Trees record it with each request."""
        return hashlib.sha256(json.dumps(self.to_dict()).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Knowledge) and self.concepts == other.concepts

    def __hash__(self) -> int:
        return hash(self.concepts)

    def __repr__(self) -> str:
        return "Knowledge(things={things!r}, stuff={stuff!r})".format(**self.to_dict())


class _Reader:
    """Turns entries into concepts, and counts them, since shared lists can multiply without bound."""

    def __init__(self) -> None:
        self.count = 0

    def concepts(self, entries: Entries, siblings: dict[str, Label], depth: int = 1) -> tuple[Concept, ...]:
        concepts = []
        for key, value in _pairs(entries):
            self.count += 1
            try:
                if depth > MAX_DEPTH or self.count > MAX_ENTRIES:
                    raise InputError(f"a knowledge base has at most {MAX_DEPTH} levels and {MAX_ENTRIES} labels")
                label, marked = _label(key)
                add_unique(siblings, label)
            except InputError as error:
                raise InputError(f"{key.place if isinstance(key, Located) else ''}{error}") from None
            parts = self.concepts(value, {}, depth + 1)
            concepts.append(Concept(label, marked or bool(parts), parts))
        return tuple(concepts)


def _pairs(entries: Entries) -> Iterator[tuple[object, Entries]]:
    if isinstance(entries, str):
        entries = parse_inline(entries)
    if isinstance(entries, Mapping):
        entries = [entries]
    if entries is not None and not isinstance(entries, Iterable):
        raise InputError(f"expected a list or a mapping of labels, got {entries!r:.60}")
    for entry in () if entries is None else entries:
        yield from entry.items() if isinstance(entry, Mapping) else [(entry, None)]


def _label(key: object) -> tuple[Label, bool]:
    """The label, and whether it is marked as countable."""
    if not isinstance(key, str):
        return Label.of(key), False  # type: ignore[arg-type]  # Label refuses what is not text
    words = [word.strip() for word in key.split("|")]
    name, *synonyms = (word.removesuffix("*") for word in words)
    return Label(name, tuple(synonyms)), any(word.endswith("*") for word in words)


def _entries(concepts: Sequence[Concept], mark: bool = True) -> list[Any]:
    entries: list[Any] = []
    for concept in concepts:
        key = "|".join([concept.label.name, *concept.label.synonyms])
        entries.append({key: _entries(concept.parts)} if concept.parts else key + "*" * (mark and concept.countable))
    return entries
