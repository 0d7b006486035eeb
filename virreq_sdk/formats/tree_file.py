"""A tree as JSON. docs/trees.md describes the format."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from virreq_sdk import rle
from virreq_sdk.errors import InputError, first_fault
from virreq_sdk.files import PathLike, inside, read_text, same_file, write_file
from virreq_sdk.geometry import Box, Size, checked_box, checked_points
from virreq_sdk.images import ImageSource, Photo
from virreq_sdk.labels import checked_name
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Kind, Node, Origin, Prompt, Removed, Request, Scene

FORMAT = "virreq-tree"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 100_000_000


class ImageRecord(BaseModel):
    """Either hash identifies the image: decoders differ a little, and the same pixels may come in another file."""

    name: str | None = None
    width: PositiveInt
    height: PositiveInt
    file_sha256: str | None = None
    pixels_sha256: str | None = None

    def matches(self, photo: Photo) -> bool:
        if photo.box.size != (self.width, self.height):
            return False
        if self.file_sha256 and self.file_sha256 == photo.file_sha256:
            return True
        return not (self.file_sha256 or self.pixels_sha256) or self.pixels_sha256 == photo.pixels_sha256


class _Header(BaseModel):
    format: str
    format_version: int


class _Mask(BaseModel):
    size: tuple[int, int]
    counts: str

    def decoded(self, size: Size) -> Mask:
        if self.size[::-1] != size:
            raise InputError(f"a mask is {self.size[1]}x{self.size[0]}, but the image is {size[0]}x{size[1]}")
        return rle.decode(self.counts, size)


class _Named(BaseModel):
    label: str
    kind: Kind
    mask: _Mask


class _Node(_Named):
    id: int
    origin: Origin
    score: float | None = Field(None, ge=0, le=1)
    prompt: Prompt = Prompt()
    requests: list[Request] = []
    removed: list[_Named] = []
    children: list["_Node"] = []

    def masks(self) -> Iterator[_Mask]:
        yield from (named.mask for named in (*self.removed, *self.children))
        for child in self.children:
            yield from child.masks()


class _Tree(_Header):
    image: ImageRecord
    bundle: str | None = None
    untrained: bool = False
    next_id: int = 1
    root: _Node


def to_dict(scene: Scene, folder: Path | None = None) -> dict[str, Any]:
    """The JSON data. An image that lies inside `folder` is named by its path from there."""
    with scene.lock:
        root = _node_data(scene)
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "image": _image_record(scene, folder).model_dump(),
            "bundle": scene.bundle,
            "untrained": scene.untrained,
            "next_id": scene.next_id,
            "checksum": _checksum(root),
            "root": root,
        }


def to_bytes(scene: Scene, folder: Path | None = None, **extra: object) -> bytes:
    """The file's content, with further keys. A tree that would not open again is refused."""
    nodes = list(scene.walk())
    masks = [node.shape for node in nodes[1:]] + [removed.shape for node in nodes for removed in node.removed]
    rle.check_box_pixels(sum(mask.box.area for mask in masks))
    if len(data := json.dumps(to_dict(scene, folder) | extra).encode()) > MAX_FILE_BYTES:
        raise InputError(f"a saved tree has at most {MAX_FILE_BYTES:,} bytes: remove some nodes, or raise min_area")
    return data


def save(scene: Scene, path: PathLike) -> None:
    path = Path(path)
    folder = path.resolve().parent
    image = (scene.photo and scene.photo.path) or inside(folder, _image_record(scene, folder).name or "")
    if image and image.is_file() and same_file(image, path):
        raise InputError(f"{path} is the scene's own image: save the tree under another name")
    write_file(path, to_bytes(scene, folder))


def load(path: PathLike) -> Scene:
    """The tree alone, without its image."""
    data = read_text(path, MAX_FILE_BYTES)
    try:
        header = _Header.model_validate_json(data)
        if header.format != FORMAT:
            raise InputError(f"its format is {header.format!r:.40}, not {FORMAT!r}")
        if header.format_version > FORMAT_VERSION:
            raise InputError(f"format version {header.format_version} is newer than this virreq reads: upgrade virreq")
        return _scene(_Tree.model_validate_json(data))
    except ValidationError as error:
        raise InputError(f"{path} is not a saved tree: {first_fault(error)}") from None
    except InputError as error:
        raise InputError(f"{path} cannot be opened as a tree: {error}") from None


def changed_outside(path: PathLike) -> bool:
    """Whether the nodes of a valid file differ from those that were saved, as after a change in a text editor."""
    data = json.loads(read_text(path, MAX_FILE_BYTES))
    return bool(data.get("checksum") != _checksum(data["root"]))


def restore(path: PathLike, image: ImageSource | None = None) -> Scene:
    """The tree with its image, which is given or lies in the tree's folder. Failing both, the tree alone."""
    scene = load(path)
    assert scene.image_record
    if image is None and scene.image_record.name:
        beside = inside(Path(path).parent, scene.image_record.name)
        image = beside if beside and beside.is_file() else None
    if image is not None:
        scene.photo = Photo.open(image)
        if not scene.image_record.matches(scene.photo):
            name = scene.photo.path or "the given image"
            raise InputError(f"{name} is not the image of {path}: its hash differs. Pass the original as `image`")
    return scene


def _image_record(scene: Scene, folder: Path | None) -> ImageRecord:
    photo = scene.photo
    record = scene.image_record or ImageRecord(width=scene.box.width, height=scene.box.height)
    if photo is None:
        return record
    known = {"pixels_sha256": photo.pixels_sha256, "file_sha256": photo.file_sha256 or record.file_sha256}
    if photo.path:
        path = photo.path.parent.resolve() / photo.path.name
        known["name"] = path.relative_to(folder).as_posix() if folder and path.is_relative_to(folder) else path.name
        known["name"] = os.fsencode(str(known["name"])).decode(errors="replace")  # JSON holds only Unicode
    return record.model_copy(update=known)


def _checksum(root: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(root, sort_keys=True).encode()).hexdigest()[:16]


def _checked_prompt(prompt: Prompt, image: Box) -> Prompt:
    box = checked_box(prompt.box, image) if prompt.box else None
    return Prompt(checked_points(prompt.include, image), checked_points(prompt.exclude, image), box)


def _node_data(node: Node) -> dict[str, Any]:
    size = node.scene.box.size
    return {
        "id": node.id,
        "label": node.label,
        "kind": node.kind,
        "origin": node.origin,
        "score": node.score,
        "box": node.box,
        "area": node.area,
        "mask": rle.encode(node.shape, size),
        "prompt": vars(node.prompt),
        "requests": [vars(request) for request in node.requests],
        "removed": [{"label": r.label, "kind": r.kind, "mask": rle.encode(r.shape, size)} for r in node.removed],
        "children": [_node_data(child) for child in node.children],
    }


def _scene(tree: _Tree) -> Scene:
    size = tree.image.width, tree.image.height
    scene = Scene(size)
    if tree.root.kind != "scene":
        raise InputError("its root is not a scene")
    rle.check_cost([mask.counts for mask in tree.root.masks()], size)
    scene.image_record, scene.bundle, scene.untrained = tree.image, tree.bundle, tree.untrained

    def fill(node: Node, stored: _Node) -> None:
        node.id, node.prompt, node.requests = stored.id, _checked_prompt(stored.prompt, scene.box), stored.requests
        node.removed = [Removed(checked_name(r.label), r.kind, r.mask.decoded(size)) for r in stored.removed]
        for child in stored.children:
            if not (shape := child.mask.decoded(size)) or child.kind == "scene":
                raise InputError(f"node {child.id} is empty, or a second scene")
            fill(node.add(shape, checked_name(child.label), child.kind, child.score, child.origin), child)

    fill(scene, tree.root)
    ids = [node.id for node in scene.walk()]
    if len(set(ids)) < len(ids):
        raise InputError("two nodes have the same id")
    scene.next_id = max(tree.next_id, max(ids) + 1)
    return scene
