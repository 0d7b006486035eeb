"""What a batch reads: image files, videos, and the folders and globs that name them."""

import glob
import itertools
import math
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2

from virreq_sdk.arrays import Array
from virreq_sdk.batch.results import PICTURE_SUFFIX
from virreq_sdk.errors import InputError, MissingFileError
from virreq_sdk.files import PathLike, existing_file
from virreq_sdk.images import SUFFIXES

VIDEO_SUFFIXES = frozenset([".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv", ".ogv"])
MIN_PLAYED = 0.9  # of the length in a video's header, which is only an estimate in some containers


def image_files(sources: Iterable[PathLike], in_folders: Collection[str] = SUFFIXES) -> dict[Path, Path]:
    """Each file once, by a name of its own: its path from the deepest folder that holds all the sources.

    A file that was named but is missing stays in, to be reported in its turn.
    """
    paths = [Path(source) for source in sources]
    if not paths:
        raise InputError("the list of sources is empty")
    bases, found = zip(*(_expanded(path, in_folders) for path in paths), strict=True)
    root = os.path.commonpath([os.path.abspath(base) for base in bases])  # noqa: PTH100 - links keep their names
    files = {
        Path(os.path.relpath(file, root)): file
        for file in itertools.chain(*found)
        if not file.name.lower().endswith(PICTURE_SUFFIX)
    }
    if not files:
        raise MissingFileError(f"no images in {', '.join(map(str, paths))} (virreq's own pictures do not count)")
    return files


def _expanded(source: Path, suffixes: Collection[str]) -> tuple[Path, Iterable[Path]]:
    """The folder that names start from, and the files. A path that exists is never taken for a pattern."""
    if source.is_dir():
        return source, _files_in(source, suffixes)
    fixed = 0
    while fixed < len(source.parts) and Path(*source.parts[: fixed + 1]).exists():
        fixed += 1
    base, pattern = Path(*source.parts[:fixed]), str(Path(*source.parts[fixed:]))
    if glob.escape(pattern) == pattern:
        return source.parent, [source]
    files: list[Path] = []
    for match in sorted(base / name for name in glob.glob(pattern, root_dir=base, recursive=True)):  # noqa: PTH207
        if match.is_dir():
            files += _files_in(match, suffixes)
        elif match.suffix.lower() in SUFFIXES | VIDEO_SUFFIXES:
            files.append(match)
    # Each ".." after a wildcard may lead above the base, and results must not follow it out of their folder.
    return base.joinpath(*[".."] * source.parts[fixed:].count("..")), files or [source]


def _files_in(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Hidden files and folders are passed over: they hold thumbnails and the `._` companions that macOS leaves."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir() and not entry.is_symlink():
            try:
                yield from _files_in(entry, suffixes)
            except PermissionError:
                warnings.warn(f"{entry} is passed over: no permission to read it", stacklevel=2)
        elif entry.suffix.lower() in suffixes:
            yield entry


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def frame_count(video: Path, every: int) -> int:
    """How many frames `frames` will yield, by the header. A video that cannot be read counts once."""
    with suppress(InputError), _opened(video) as capture:
        return max(1, math.ceil(capture.get(cv2.CAP_PROP_FRAME_COUNT) / every))
    return 1


def frames(video: Path, every: int, first: int = 0) -> Iterator[tuple[int, Array]]:
    """The number and the upright BGR pixels of every Nth frame. Seeking is inexact, so all frames are decoded."""
    with _opened(video) as capture:
        count, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        number, seconds = 0, 0.0
        while capture.grab():
            seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if number % every == first and (pixels := capture.retrieve()[1]) is not None:
                yield number, pixels
            number += 1
    if not number or max(number, seconds * rate + 1) + 1 < MIN_PLAYED * count:
        raise InputError(f"{video} is truncated or damaged after {number} frames: get a whole copy")


@contextmanager
def _opened(video: Path) -> Iterator[cv2.VideoCapture]:
    name: Any = str(existing_file(video).absolute())  # FFmpeg would take some relative names for addresses
    if re.search("[\udc80-\udcff]", name):  # not UTF-8: as text it crashes OpenCV, though 4.11 takes no bytes
        name = os.fsencode(name)
    try:
        capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
    except cv2.error:
        raise InputError(f"{video} has a name that OpenCV cannot open: rename it") from None
    try:
        if not capture.isOpened():
            raise InputError(f"{video} is not a video that OpenCV reads: convert it to H.264 in MP4")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 leaves a phone's video on its side otherwise
        yield capture
    finally:
        capture.release()
