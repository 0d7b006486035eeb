"""What the commands read: image files, folders of them, and saved trees."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from virreq_sdk.cli import complain
from virreq_sdk.cli.results import PICTURE_SUFFIX, is_tree_name
from virreq_sdk.errors import InputError, MissingFileError
from virreq_sdk.formats import tree_file
from virreq_sdk.images import SUFFIXES, Photo
from virreq_sdk.tree import Node, Scene


def image_files(sources: Sequence[Path]) -> dict[Path, Path]:
    """Each image once, by a name of its own: its path from the deepest folder that holds all the sources.

    A file that was named but is missing stays in, to be reported in its turn.
    """
    absolute = {source: Path(os.path.abspath(source)) for source in sources}  # noqa: PTH100 - links keep their names
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in absolute.values()])
    files = {
        Path(os.path.relpath(file, root)): file
        for source in absolute
        for file in (_images_in(source) if source.is_dir() else [source])
        if not file.name.lower().endswith(PICTURE_SUFFIX)
    }
    if not files:
        raise MissingFileError(f"no images in {', '.join(map(str, sources))} (virreq's own pictures do not count)")
    return files


def _images_in(folder: Path) -> Iterator[Path]:
    """Hidden files and folders are passed over: they hold thumbnails and the `._` companions that macOS leaves."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir() and not entry.is_symlink():
            try:
                yield from _images_in(entry)
            except PermissionError:
                complain(f"{entry} is passed over: no permission to read it")
        elif entry.suffix.lower() in SUFFIXES:
            yield entry


def open_scene(source: Path, image: Path | None) -> Scene:
    """A scene with its photograph, and as yet no recognizer, so that bad input is refused before one is loaded."""
    if not is_tree_name(source):
        if image:
            raise InputError(f"--image goes with a saved tree, and {source} is not one")
        photo = Photo.open(source)
        return Scene(photo.box.size, photo)
    scene = tree_file.restore(source, image)
    if scene.photo is None:
        raise InputError(f"the image of {source} is not in its folder: name it with --image")
    return scene


def chosen_nodes(scene: Scene, place: str | None) -> list[Node]:
    """The node with an id, or the nodes at a path such as car/wheel. Without either, the scene."""
    if place is None:
        return [scene]
    if nodes := [node for node in scene.walk() if str(node.id) == place] or scene.find(place):
        return nodes
    paths = ", ".join(dict.fromkeys("/".join(node.path) for node in scene.walk() if node.parent))
    remedy = f"its paths are {paths:.200}" if paths else "start from a saved tree that has one"
    raise InputError(f"the tree has no node with the id or path {place!r}: {remedy}")
