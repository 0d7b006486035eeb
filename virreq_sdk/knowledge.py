"""The knowledge base: which labels are countable, and what their parts are."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from virreq_sdk.errors import InputError, MissingFileError
from virreq_sdk.files import PathLike, read_list, read_text, write_file
from virreq_sdk.knowledge_text import (
    MAX_DEPTH,
    MAX_ENTRIES,
    TOO_BIG,
    expanded,
    label_text,
    parse_inline,
    parse_label,
    parse_sections,
    place_of,
)
from virreq_sdk.labels import Label, LabelPath, add_unique, checked_labels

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
        self.stuff = reader.concepts(stuff, names, uncounted="move it from stuff to things")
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
        try:
            text = read_text(path)
        except MissingFileError:
            raise MissingFileError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)})") from None
        try:
            sections = parse_sections(text)
            if (version := sections.pop("format_version", None)) not in (
                None,
                str(FORMAT_VERSION),
                f"{FORMAT_VERSION}.0",
            ):
                raise InputError(f"its format version is {version!r:.20}, not {FORMAT_VERSION}: upgrade virreq")
            if unknown := [key for key in sections if key not in ("things", "stuff")]:
                raise InputError(f"{unknown[0].place}unknown key {unknown[0]!r:.60}: the keys are 'things' and 'stuff'")
            return cls(sections.get("things"), sections.get("stuff"))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write JSON if the name ends in .json, and YAML otherwise."""
        data = {"format_version": FORMAT_VERSION, **self.to_dict()}
        if Path(path).suffix.lower() == ".json":
            write_file(path, json.dumps(data, indent=1, ensure_ascii=False).encode())
        else:
            write_file(path, yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=sys.maxsize).encode())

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


def parse_labels(text: str) -> list[Label]:
    """The labels of one request, from inline text without parts: "road, sofa|couch"."""
    concepts = _Reader().concepts(text, {}, uncounted="one request takes plain labels; `parse` takes parts")
    return checked_labels(concept.label for concept in concepts)


def read_labels(path: PathLike) -> list[Label]:
    """The same from a text file."""
    text = read_list(path)
    try:
        return parse_labels(text + "\n")  # with a line break, even a mistake in the only line is numbered
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class _Reader:
    """Turns entries into concepts, and counts them, since shared lists can multiply without bound."""

    def __init__(self) -> None:
        self.count = 0

    def concepts(
        self, entries: Entries, siblings: dict[str, Label], depth: int = 1, uncounted: str | None = None
    ) -> tuple[Concept, ...]:
        """`uncounted` forbids countable labels, and is the remedy to offer for one."""
        concepts = []
        for key, value in _pairs(entries):
            self.count += 1
            try:
                if depth > MAX_DEPTH or self.count > MAX_ENTRIES:
                    raise InputError(TOO_BIG)
                label, marked = parse_label(key) if isinstance(key, str) else (Label.of(key), False)
                add_unique(siblings, label)
            except InputError as error:
                raise InputError(f"{place_of(key)}{error}") from None
            parts = self.concepts(value, {}, depth + 1)
            if uncounted and (marked or parts):
                raise InputError(f"{place_of(key)}{label.name!r} is countable or has parts: {uncounted}")
            concepts.append(Concept(label, marked or bool(parts), parts))
        return tuple(concepts)


def _pairs(entries: Entries) -> Iterator[tuple[Any, Entries]]:
    if isinstance(entries, str):
        entries = parse_inline(entries)
    if isinstance(entries, Mapping):
        entries = [entries]
    if entries is not None and not isinstance(entries, Iterable):
        raise InputError(f"expected a list or a mapping of labels, got {entries!r:.60}")
    for listed in () if entries is None else entries:
        for entry in expanded(listed) if isinstance(listed, str) else [listed]:
            yield from entry.items() if isinstance(entry, Mapping) else [(entry, None)]


def _entries(concepts: Sequence[Concept], mark: bool = True) -> list[Any]:
    entries: list[Any] = []
    for concept in concepts:
        key = label_text(concept.label)
        entries.append({key: _entries(concept.parts)} if concept.parts else key + "*" * (mark and concept.countable))
    return entries
