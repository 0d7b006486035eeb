"""The files of a dataset: listed once, narrowed to a split, and paired with their images."""

import json
import mmap
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from virreq_sdk.errors import InputError
from virreq_sdk.images import SUFFIXES

LABEL_SUFFIXES = (".png", ".tif", ".tiff")
_LABEL_FOLDER = re.compile(r"(?<![a-z])(ann|annotations?|labels?|masks?|segmentationclass)(?![a-z])")
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?|(teach))(?![a-z])")


class Folder:
    """A source that a user named: a folder, or one annotation file in it."""

    def __init__(self, source: Path, split: str | None = None, images: Path | None = None) -> None:
        for path in filter(None, (source, images)):
            if not path.exists():
                raise InputError(f"{path} does not exist")
        self.source = source = Path(os.path.abspath(source))  # noqa: PTH100 (links stay as the user sees them)
        self.root = source if source.is_dir() else source.parent
        self.split = split
        self.files = list(_walk(source)) if source.is_dir() else [source]
        beside = self.root.parent if self.root.name.lower().startswith("annotations") else self.root
        self.image_root = images.absolute() if images else beside

    def ending(self, *endings: str) -> list[Path]:
        return [path for path in self.files if path.name.lower().endswith(endings)]

    def json_with(self, *words: str) -> list[Path]:
        """The JSON files that hold all these keys or values, found without parsing them."""
        return [path for path in self.ending(".json") if holds(path, words)]

    def near(self, *names: str) -> Path | None:
        """A file that describes the whole dataset. It may lie one folder up, since a split can be the source."""
        any_case = ["".join(f"[{letter.lower()}{letter.upper()}]" for letter in name) for name in names]
        paths = (path for folder in (self.root, self.root.parent) for name in any_case for path in folder.glob(name))
        return next((path for path in paths if path.is_file()), None)

    def of_split(self, annotations: list[Path], by_name: bool = False) -> list[Path]:
        """Splits are folders, or with `by_name` also words in a file's name. They are never mixed unasked."""
        places = {path: (path if by_name else path.parent).relative_to(self.root) for path in annotations}
        splits = {path: _split_of(str(place)) for path, place in places.items()}
        present = ", ".join(sorted(set(filter(None, splits.values()))))
        if self.split is None and "," in present:
            raise InputError(f"{self.source} holds several splits: choose with --split ({present} or all)")
        if self.split in (None, "all") or not annotations:
            return annotations
        chosen = [path for path in annotations if self.split in places[path].parts]
        chosen = chosen or [path for path in annotations if splits[path] and splits[path] == _split_of(self.split)]
        if not chosen:
            raise InputError(f"{self.source} has no split {self.split!r}: it has {present or 'none'}")
        return chosen

    @cached_property
    def images(self) -> list[Path]:
        files = self.files if self.image_root == self.source else _walk(self.image_root)
        return [path for path in files if path.suffix.lower() in SUFFIXES]

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for path in self.images:
            index.setdefault(_folded(path.stem), []).append(path)
        return index

    def named(self, name: str, annotation: Path) -> Path:
        """The image that an annotation names. Only listed files are found, so a name cannot lead out of the folder."""
        stored = PurePosixPath(name.replace("\\", "/"))
        alike = [
            path for path in self._by_stem.get(_folded(stored.stem), []) if path.suffix.lower() == stored.suffix.lower()
        ]
        found = [path for path in alike if path.name == stored.name] or alike
        return self._nearest(found, annotation, stored) or self.image_root / (stored.name or "unnamed")

    def paired(self, annotation: Path, stem: str | None = None) -> Path:
        """The image with an annotation's stem."""
        stem = stem or annotation.stem
        alike = [path for path in self._by_stem.get(_folded(stem), []) if path != annotation]
        found = [path for path in alike if path.stem == stem] or alike
        return self._nearest(found, annotation, PurePosixPath(stem)) or self.image_root / f"{stem}.jpg"

    def is_label_image(self, path: Path) -> bool:
        """Whether a PNG or TIFF lies in a folder with a name that datasets give to their masks."""
        folders = os.path.relpath(path.parent, self.image_root).lower()
        return path.suffix.lower() in LABEL_SUFFIXES and bool(_LABEL_FOLDER.search(folders))

    def _nearest(self, found: list[Path], annotation: Path, stored: PurePosixPath) -> Path | None:
        """Among namesakes, the one whose folders agree best with the stored name and the annotation's place."""
        found = [path for path in found if path.parent == annotation.parent or not self.is_label_image(path)]
        if len(found) < 2:
            return next(iter(found), None)
        words = {*annotation.parts, *stored.parts, *annotation.stem.split("_")}

        def rank(path: Path) -> tuple[bool, bool, int, int]:
            folders = path.parent.parts
            spelled_out = path.parts[-len(stored.parts) :] == stored.parts
            shared = sum(folder in words for folder in folders)
            return path.parent == annotation.parent / stored.parent, spelled_out, shared, -len(folders)

        *_, second, best = sorted(found, key=rank)
        if rank(second) == rank(best):
            raise InputError(f"{annotation} fits both {best} and {second}: name the images' folder with --images")
        return best


def _walk(root: Path) -> Iterator[Path]:
    """Sorted, through links but not around their loops, and without hidden files."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(n for n in folders if n[0] != "." and os.path.realpath(Path(folder, n)) not in seen)
        yield from (Path(folder, name) for name in sorted(names) if name[0] != ".")


def _folded(name: str) -> str:
    """Windows and macOS take names alike that differ in case, or in how an accent is stored. Annotations rely on it."""
    return unicodedata.normalize("NFC", name).lower()


def holds(path: Path, words: Iterable[str]) -> bool:
    """Whether a JSON file has all these keys or values."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # Without its last byte, little-endian text is found in a big-endian file too.
        encoding = "utf-16-le" if json.detect_encoding(data[:4]).startswith("utf-16") else "utf-8"
        return all(data.find(f'"{word}"'.encode(encoding).rstrip(b"\0")) >= 0 for word in words)


def _split_of(place: str) -> str | None:
    match = _SPLIT.search(place.lower())
    return match[match.lastindex or 0] if match else None
