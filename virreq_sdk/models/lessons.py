"""Ridge regression from a cell's features to a label's share of it, kept as sums so that teaching adds up.

What is fitted is a correction: share = trust * text's share + weights . features, where the trust in the text falls
as examples come in. Each label has its own regression, so teaching one never moves another.
"""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from virreq_sdk.arrays import Floats
from virreq_sdk.labels import LabelPath, spoken

FORMAT_VERSION = 1
RIDGE = 4.0
RARITY = 0.1  # regression shrinks a rare label's share, and this power of its rarity makes up for that
DOUBT = 0.8  # the trust in the text is examples ** -DOUBT

Key = tuple[LabelPath, frozenset[str]]  # a parent's path, and the labels that some cells speak of


@dataclass(frozen=True)
class Sums:
    """Weighted sums over the cells that speak of one label."""

    truth: Floats  # of features * the true share
    text: Floats  # of features * the text's share
    examples: int  # nodes in which the label was shown
    covered: float  # of the true share
    cells: float  # of 1

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def trust(self) -> float:
        return float(max(1, self.examples) ** -DOUBT)

    @property
    def target(self) -> Floats:
        boost = float(max(self.covered / self.cells, 1e-3) ** -RARITY)
        return boost * self.truth - self.trust * self.text


@dataclass(frozen=True)
class Lessons:
    """All that was taught. Paths and labels are in their spoken form."""

    grams: Mapping[Key, Floats] = field(default_factory=dict)  # sums of features * features, shared by those labels
    sums: Mapping[LabelPath, Sums] = field(default_factory=dict)
    weights: Mapping[LabelPath, Floats] = field(default_factory=dict)  # the solutions

    def correction(self, parent: LabelPath, label: str) -> tuple[Floats, float] | None:
        """A taught label's weights, and the trust that is left in its text."""
        path = tuple(map(spoken, (*parent, label)))
        return (self.weights[path], self.sums[path].trust) if path in self.weights else None

    def extended(self, grams: Mapping[Key, Floats], sums: Mapping[LabelPath, Sums]) -> "Lessons":
        """With further sums added, and the labels that they speak of solved again."""
        all_grams = {**self.grams, **{key: gram + self.grams.get(key, 0) for key, gram in grams.items()}}
        all_sums = {
            **self.sums,
            **{path: new + self.sums[path] if path in self.sums else new for path, new in sums.items()},
        }
        alike: dict[tuple[Key, ...], list[LabelPath]] = {}  # labels that were taught together share one solve
        for path in sums:
            alike.setdefault(tuple(key for key in all_grams if key[0] == path[:-1] and path[-1] in key[1]), []).append(
                path
            )
        weights = dict(self.weights)
        for keys, paths in alike.items():
            gram = reduce(np.add, (all_grams[key] for key in keys)).astype(np.float64)
            targets = np.stack([all_sums[path].target for path in paths], axis=1)
            solved = np.linalg.solve(gram + RIDGE * np.eye(len(gram)), targets).astype(np.float32)
            weights |= zip(paths, solved.T.copy(), strict=True)
        return Lessons(all_grams, all_sums, weights)

    def lent(self, source: Sequence[str], target: Sequence[str]) -> "Lessons":
        """With what was taught below one path also taught below another."""
        source, target = (tuple(map(spoken, path)) for path in (source, target))
        depth = len(source)
        grams = {
            ((*target, *path[depth:]), labels): gram
            for (path, labels), gram in self.grams.items()
            if path[:depth] == source
        }
        sums = {(*target, *path[depth:]): each for path, each in self.sums.items() if path[:-1][:depth] == source}
        return self.extended(grams, sums)

    @cached_property
    def digest(self) -> str:
        parts = (repr(path).encode() + self.weights[path].tobytes() for path in sorted(self.weights))
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def to_bytes(self, model: str) -> bytes:
        """An .npz file. `model` names the features that the sums are of."""
        header = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "grams": [[path, sorted(labels)] for path, labels in self.grams],
            "labels": [[path, each.examples, each.covered, each.cells] for path, each in self.sums.items()],
        }
        vectors = [[each.truth, each.text, self.weights[path]] for path, each in self.sums.items()]
        buffer = io.BytesIO()
        np.savez(
            buffer, header=json.dumps(header), grams=np.array(list(self.grams.values())), vectors=np.array(vectors)
        )
        return buffer.getvalue()

    @classmethod
    def read(cls, file: Path, model: str) -> "Lessons":
        """Raises ValueError with the cause."""
        with np.load(file, allow_pickle=False) as stored:
            header = json.loads(str(stored["header"]))
            if (version := header["format_version"]) > FORMAT_VERSION:
                raise ValueError(f"format version {version} is newer than this virreq reads: upgrade it")
            if header["model"] != model:
                raise ValueError("its queries were taught on another model")
            grams = zip(header["grams"], stored["grams"], strict=True)
            labels = list(zip(header["labels"], stored["vectors"], strict=True))
        return cls(
            {(tuple(path), frozenset(names)): gram for (path, names), gram in grams},
            {tuple(path): Sums(truth, text, *counts) for (path, *counts), (truth, text, _) in labels},
            {tuple(path): vectors[2] for (path, *_), vectors in labels},
        )
