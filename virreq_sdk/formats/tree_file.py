"""A tree as JSON. docs/trees.md describes the format."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from virreq_sdk import rle
from virreq_sdk.errors import InputError, first_fault
from virreq_sdk.files import PathLike, inside, write_file
from virreq_sdk.geometry import Size
from virreq_sdk.images import ImageSource, Photo
from virreq_sdk.labels import checked_name
from virreq_sdk.masks import Mask
from virreq_sdk.tree import Kind, Node, Origin, Prompt, Removed, Request, Scene

FORMAT = "virreq-tree"
FORMAT_VERSION = 1
MAX_PIXELS = 250_000_000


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


class _Tree(_Header):
    image: ImageRecord
    bundle: str | None = None
    untrained: bool = False
    next_id: int = 1
    root: _Node


def to_dict(scene: Scene, folder: Path | None = None) -> dict[str, Any]:
    """The JSON data. An image that lies inside `folder` is named by its path from there."""
    with scene.lock:
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "image": _image_record(scene, folder).model_dump(),
            "bundle": scene.bundle,
            "untrained": scene.untrained,
            "next_id": scene.next_id,
            "root": _node_data(scene),
        }


def save(scene: Scene, path: PathLike) -> None:
    path = Path(path)
    if scene.photo and scene.photo.path and scene.photo.path.resolve() == path.resolve():
        raise InputError(f"{path} is the scene's own image: save the tree under another name")
    write_file(path, json.dumps(to_dict(scene, path.resolve().parent)).encode())


def load(path: PathLike) -> Scene:
    """The tree alone, without its image."""
    try:
        data = Path(path).read_text("utf-8-sig")
        header = _Header.model_validate_json(data)
        if header.format != FORMAT:
            raise InputError(f"its format is {header.format!r}, not {FORMAT!r}")
        if header.format_version > FORMAT_VERSION:
            raise InputError(f"format version {header.format_version} is newer than this virreq reads: upgrade virreq")
        return _scene(_Tree.model_validate_json(data))
    except ValidationError as error:
        raise InputError(f"{path} is not a saved tree: {first_fault(error)}") from None
    except (InputError, UnicodeError) as error:
        raise InputError(f"{path} cannot be opened as a tree: {error}") from None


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
    return record.model_copy(update=known)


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
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"its image has more than {MAX_PIXELS:,} pixels")
    scene = Scene(size)
    scene.image_record, scene.bundle, scene.untrained = tree.image, tree.bundle, tree.untrained

    def fill(node: Node, stored: _Node) -> None:
        node.id, node.prompt, node.requests = stored.id, stored.prompt, stored.requests
        node.removed = [Removed(r.label, r.kind, r.mask.decoded(size)) for r in stored.removed]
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
