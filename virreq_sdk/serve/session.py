"""One scene on the server. Its upload lies in a file, so all but its tree can be dropped and made again."""

import io
import math
import re
import secrets
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

import numpy as np
from fastapi import HTTPException
from PIL import Image

from virreq_sdk import rle
from virreq_sdk.backends import Backend
from virreq_sdk.errors import InputError
from virreq_sdk.formats import tree_file
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.writers import write_dataset
from virreq_sdk.geometry import Point
from virreq_sdk.history import History
from virreq_sdk.images import SUFFIXES, Photo, open_image
from virreq_sdk.labels import LabelPath
from virreq_sdk.masks import Mask, deepest_point
from virreq_sdk.models.base import Family
from virreq_sdk.recognizer import Recognizer
from virreq_sdk.render import PALETTE
from virreq_sdk.serve.schemas import NodeView, RunLengths, SceneSummary, SceneView
from virreq_sdk.tree import Node, Scene

ANCHOR_GRID = 48


class Session:
    """Whoever reads or changes it holds `lock`."""

    def __init__(self, scene: Scene, upload: bytes, name: str, spool: Path) -> None:
        self.id = secrets.token_hex(12)
        self.name = _plain_name(name, upload)
        self.folder = spool / self.id
        self.folder.mkdir()
        self.file = self.folder / "upload"  # a client's name never becomes a path that is read
        self.file.write_bytes(upload)
        self.lock = threading.Lock()
        self.recognizer: Recognizer | None = None  # the one that `scene` asks, while it has its pixels
        self.taught = self.deleted = False
        self._slots: dict[LabelPath | int, int] = {}  # places in the palette
        self._drawn: dict[int, tuple[Mask, RunLengths, Point]] = {}  # by node id, so that a click encodes one mask
        # The pixels' hash waits for a download of the tree, since it takes a full decoding of a large JPEG.
        assert scene.photo
        (width, height), digest = scene.box.size, scene.photo.file_sha256
        scene.image_record = tree_file.ImageRecord(name=self.name, width=width, height=height, file_sha256=digest)
        self._take(scene)

    def _take(self, scene: Scene) -> None:
        self.scene, self.history = scene, History(scene)
        self.weigh()

    def node(self, id: int) -> Node:
        if found := next((node for node in self.scene.walk() if node.id == id), None):
            return found
        raise HTTPException(404, f"the scene has no node {id}: it was removed, or replaced by a later request")

    # The cache

    def photo(self) -> Photo:
        self.scene.photo = self.scene.photo or Photo.open(self.file.read_bytes())
        return self.scene.photo

    def wake(self, recognizer: Recognizer) -> None:
        if self.recognizer is not recognizer:
            self.photo()
            recognizer.adopt(self.scene)
            self.recognizer = recognizer

    def sleep(self) -> None:
        self.scene.photo = self.scene.responder = self.recognizer = None
        self.cached_bytes = 0

    def sleep_if_idle(self) -> int:
        """For a caller that does not hold the lock. Returns the bytes that were freed."""
        if not self.lock.acquire(blocking=False):
            return 0
        freed = self.cached_bytes
        self.sleep()
        self.lock.release()
        return freed

    def weigh(self) -> None:
        """Note what others may read without the lock."""
        self.cached_bytes = _array_bytes([self.scene.photo, self.scene.responder], set())
        self.tree_bytes, self.edited = self.history.weight, self.scene.edited

    # Views

    def summary(self) -> SceneSummary:
        width, height = self.scene.box.size
        return SceneSummary(
            id=self.id, name=self.name, width=width, height=height, edited=self.edited, taught=self.taught
        )

    def view(self, found: Iterable[Node | None] = (), missing: Iterable[str] = ()) -> SceneView:
        nodes = list(self.scene.walk())
        for node in nodes:  # as in a rendered picture, a label's colour follows its place in the request
            for label in (label for request in node.requests if request.kind == "regions" for label in request.labels):
                self._slots.setdefault((*node.path, label), len(self._slots))
        self._drawn = {node.id: self._drawing(node) for node in nodes[1:]}
        self.edited = self.scene.edited
        return SceneView(
            **vars(self.summary()),
            nodes=[self._node_view(node) for node in nodes[1:]],
            found=[node.id for node in found if node],
            missing=list(missing),
            can_undo=bool(self.history.past),
            can_redo=bool(self.history.future),
        )

    def _drawing(self, node: Node) -> tuple[Mask, RunLengths, Point]:
        if (known := self._drawn.get(node.id)) and known[0] is node.shape:
            return known
        encoded = RunLengths.model_validate(rle.encode(node.shape, self.scene.box.size))
        step = max(1, min(node.box.size) // ANCHOR_GRID)
        (x, y), _ = deepest_point(np.unpackbits(node.shape.bits[::step], axis=1)[:, ::step].view(bool))
        return node.shape, encoded, (node.box.x0 + max(x, 0) * step, node.box.y0 + max(y, 0) * step)

    def _node_view(self, node: Node) -> NodeView:
        assert node.parent
        _, mask, anchor = self._drawn[node.id]
        slot = self._slots.setdefault(node.id if node.kind == "instance" else node.path, len(self._slots))
        return NodeView(
            **{name: getattr(node, name) for name in ("id", "label", "path", "kind", "origin", "score", "area", "box")},
            parent=node.parent.id,
            mask=mask,
            anchor=anchor,
            colour="#" + bytes(PALETTE[slot % len(PALETTE)]).hex(),
            include=list(node.prompt.include),
            exclude=list(node.prompt.exclude),
        )

    def preview(self, side: int) -> bytes:
        """A JPEG of the pixels that the models see, so that no browser has to agree on formats or on EXIF."""
        photo = self.photo()
        scale = min(1, side / max(photo.box.size))
        size = max(1, round(photo.box.width * scale)), max(1, round(photo.box.height * scale))
        buffer = io.BytesIO()
        Image.fromarray(photo.resized(size)).save(buffer, "JPEG", quality=92)
        return buffer.getvalue()

    # Files

    def replace_tree(self, data: bytes) -> None:
        if self.scene.edited:
            raise HTTPException(409, "this scene holds corrections: open its image again, and put the tree there")
        path = self.folder / "sent.json"
        path.write_bytes(data)
        try:
            scene = tree_file.load(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "the upload")) from None
        finally:
            path.unlink()
        if not (scene.image_record and scene.image_record.matches(self.photo())):
            raise InputError(f"this is the tree of another image than {self.name}")
        scene.image_record = self.scene.image_record
        self.sleep()
        self._take(scene)

    def coco(self, scratch: Path) -> bytes:
        """A ZIP of the image and its annotations, as `virreq convert --to coco` lays them out."""
        if not self.scene.children:
            raise InputError("the tree is empty: find some regions or instances first")
        self.scene.save(scratch / "trees" / "tree.json")
        shutil.copy(self.file, scratch / "trees" / self.name)
        write_dataset(open_dataset(scratch / "trees", format="trees"), "coco", scratch / "coco")
        return Path(shutil.make_archive(str(scratch / "coco"), "zip", scratch / "coco")).read_bytes()


def _plain_name(name: str, upload: bytes) -> str:
    """A name that any file system takes, without folders, and with an image's suffix."""
    name = re.sub(r'[\x00-\x1f\x7f<>:"|?*]', "_", PureWindowsPath(name).name).lstrip(". ") or "image"
    stem, suffix = Path(name).stem, Path(name).suffix
    if suffix.lower() not in SUFFIXES:
        with open_image(upload) as image:
            stem, suffix = name, f".{image.format}".lower().replace(".jpeg2000", ".jp2")
    return stem.encode(errors="replace")[:200].decode(errors="ignore") + suffix


def _array_bytes(value: object, seen: set[int]) -> int:
    """What the arrays in an object take. Features are opaque, and their size varies with the family and the image."""
    if id(value) in seen or isinstance(value, (Family, Backend)) or callable(value):
        return 0
    seen.add(id(value))
    if isinstance(value, np.ndarray):
        return value.nbytes
    if hasattr(value, "__array__") and hasattr(value, "shape"):  # on a device
        return 4 * int(math.prod(value.shape))
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_array_bytes(each, seen) for each in (value if isinstance(value, (list, tuple)) else members.values()))
