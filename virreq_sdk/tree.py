"""The tree of named masks. It knows nothing of models: requests go to the scene's responder."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from virreq_sdk.arrays import Bools, Ints
from virreq_sdk.errors import InputError
from virreq_sdk.files import PathLike
from virreq_sdk.geometry import Box, Point, Size, checked_box, checked_point, checked_points, checked_size
from virreq_sdk.labels import Label, LabelPath, checked_labels, checked_name
from virreq_sdk.masks import Mask, checked_mask

if TYPE_CHECKING:
    from virreq_sdk.formats.tree_file import ImageRecord
    from virreq_sdk.images import Photo

Kind = Literal["scene", "region", "instance"]
Origin = Literal["model", "user"]
UNNAMED = "object"  # the label of an instance that was clicked without one
MAX_DEPTH = 64  # twice what the deepest knowledge base needs, and less than JSON parsers take


@dataclass(frozen=True)
class Request:
    """What was asked of a node: its regions for some labels, or the instances of a region's label."""

    kind: Literal["regions", "instances"]
    labels: tuple[str, ...]
    exhaustive: bool  # if so, what the answer leaves uncovered is known not to be these labels
    knowledge: str | None = None  # the knowledge base's version


@dataclass(frozen=True)
class Prompt:
    """What a user pointed at to get an instance."""

    include: tuple[Point, ...] = ()
    exclude: tuple[Point, ...] = ()
    box: Box | None = None


@dataclass(frozen=True)
class Removed:
    """A child of the model's making that the user took out: a counter-example."""

    label: str
    kind: Kind
    shape: Mask


class Responder(Protocol):
    """Answers the requests on one scene. It gets checked arguments, under the scene's lock."""

    def decompose(self, node: Node, labels: Sequence[Label], others: bool) -> dict[str, Node]: ...
    def probe(self, node: Node, point: Point, label: Label | None) -> Node | None: ...
    def refine(self, instance: Node, prompt: Prompt) -> None: ...
    def close(self) -> None: ...


class Node:
    """A named mask. Points are (x, y) in the pixels of the image as a viewer shows it."""

    def __init__(self, scene: Scene, id: int, label: str, kind: Kind, shape: Mask) -> None:
        self.scene = scene
        self.id = id
        self.label = label
        self.kind = kind
        self.shape = shape  # the compact form of `mask`
        self.score: float | None = None
        self.origin: Origin = "model"  # "user" if it was attached, clicked or refined
        self.prompt = Prompt()
        self.requests: list[Request] = []
        self.removed: list[Removed] = []
        self.parent: Node | None = None
        self._children: list[Node] = []

    # Reading

    @property
    def children(self) -> list[Node]:
        return list(self._children)

    @property
    def mask(self) -> Bools:
        """A new (height, width) bool array of the whole image."""
        return self.shape.pixels(self.scene.box)

    @property
    def box(self) -> Box:
        return self.shape.box

    @property
    def area(self) -> int:
        return self.shape.area

    @property
    def others(self) -> Bools:
        """The pixels of this node that no child covers."""
        return (self.shape - Mask.union(child.shape for child in self.children)).pixels(self.scene.box)

    @property
    def path(self) -> LabelPath:
        """The labels from the scene down. An instance and its own region count once."""
        if self.parent is None:
            return () if self.kind == "scene" else (self.label,)
        return self.parent.path if self.in_own_region else (*self.parent.path, self.label)

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def in_own_region(self) -> bool:
        parent = self.parent
        return self.kind == "instance" and parent is not None and (parent.kind, parent.label) == ("region", self.label)

    @property
    def edited(self) -> bool:
        """Whether a user's work lies here or below."""
        return any(node.origin == "user" or node.removed for node in self.walk())

    def walk(self) -> Iterator[Node]:
        """This node and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def find(self, path: str | LabelPath, kind: Kind | None = None) -> list[Node]:
        """The nodes at a path below this one, such as "car/wheel", or ("tv/monitor", "screen") to be exact.

        Without `kind`, a region that was split gives way to its instances, so nothing is counted twice.
        """
        start, form = len(self.path), "/".join if isinstance(path, str) else tuple
        wanted = path if isinstance(path, str) else tuple(path)
        found = [node for node in self.walk() if node is not self and form(node.path[start:]) == wanted]
        if kind:
            return [node for node in found if node.kind == kind]
        return [node for node in found if not any(child.in_own_region for child in node.children)]

    def label_map(self) -> Ints:
        """A (height, width) int32 array: i + 1 on `children[i]`, and 0 elsewhere. Later children lie on top."""
        painted = np.zeros(self.scene.box.shape, np.int32)
        for number, child in enumerate(self.children, 1):
            painted[child.box.slices()][child.shape.pixels()] = number
        return painted

    def polygons(self) -> list[Ints]:
        """The outline of each piece, as (n, 2) x and y of its outermost pixels. Holes are not drawn."""
        pixels = self.shape.pixels().view(np.uint8)
        # RETR_EXTERNAL would lose an island inside a hole.
        outlines, links = cv2.findContours(pixels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=self.box[:2])
        parents = links[0, :, 3]
        return [outlines[index].reshape(-1, 2).astype(np.int32) for index in np.flatnonzero(parents < 0).tolist()]

    def crop(self) -> Image.Image:
        """The image inside the box, transparent outside the mask. Without the image, the mask in grey."""
        photo = self.scene.photo
        colours = photo.pixels[self.box.slices()] if photo else np.full((*self.box.shape, 3), 128, np.uint8)
        alpha = self.shape.pixels().view(np.uint8)[..., None]
        # Colours are cleared too, so that a cut-out does not carry the hidden background along.
        return Image.fromarray(np.dstack([colours * alpha, alpha * np.uint8(255)]))

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def __str__(self) -> str:
        lines, children = [self._summary()], self.children
        for child in children:
            first, *rest = str(child).split("\n")
            branch, stem = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
            lines += [branch + first, *(stem + line for line in rest)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from virreq_sdk.notebook import as_html

        return as_html(self)

    def _summary(self) -> str:
        score = "" if self.score is None else f", score {self.score:.2f}"
        return f"{self.label} ({self.kind} {self.id}, {self.area:,} px{score})"

    # Requests

    def decompose(self, labels: Iterable[str | Label], others: bool = True) -> dict[str, Node]:
        """Split into named regions. Labels that are not found are left out; with `others=False` all is covered."""
        checked = checked_labels(labels)
        with self._request() as responder:
            return responder.decompose(self, checked, others)

    def probe(self, point: Iterable[float], label: str | Label | None = None) -> Node | None:
        """Add the instance at a pixel, cut to this node. A region lends its label. None if there is none."""
        pixel = checked_point(point, self.scene.box)
        if label is None and self.kind == "region":
            label = self.label
        checked = None if label is None else Label.of(label)
        with self._request() as responder:
            return responder.probe(self, pixel, checked) if self.shape.holds(pixel) else None

    def probe_box(self, box: Iterable[float], label: str | None = None) -> Node:
        """Add the instance that fills a box, such as a detector's. A region lends its label."""
        frame = checked_box(box, self.scene.box)
        name = label if label is not None else self.label if self.kind == "region" else UNNAMED
        with self._request():
            instance = self.attach(Mask.full(frame) & self.shape, name, "instance")
            try:
                return instance.refine(box=frame)
            except BaseException:
                instance.discard()
                raise

    def refine(
        self,
        box: Iterable[float] | None = None,
        include: Iterable[Iterable[float]] | None = None,
        exclude: Iterable[Iterable[float]] | None = None,
    ) -> Node:
        """Correct this instance in place, with a box around it or points on and off it. Corrections add up."""
        if self.kind != "instance":
            raise InputError(f"only an instance can be refined, and {self.label!r} is a {self.kind}")
        on, off = (checked_points(points, self.scene.box) for points in (include, exclude))
        frame = None if box is None else checked_box(box, self.scene.box)
        if not (on or off or frame):
            raise InputError("refine needs a box, or a list of points to include or exclude")
        if both := set(on) & set(off):
            raise InputError(f"the point {both.pop()} is both included and excluded")
        with self._request() as responder:
            # The newest word counts: an earlier point gives way to its opposite, and to a box that leaves it out.
            still_on = tuple(p for p in self.prompt.include if p not in on + off and (not frame or frame.holds(p)))
            still_off = tuple(p for p in self.prompt.exclude if p not in on + off)
            responder.refine(self, Prompt(still_on + on, still_off + off, frame or self.prompt.box))
        return self

    @contextmanager
    def _request(self) -> Iterator[Responder]:
        with self._changing():
            if self.scene.responder is None:
                raise InputError("requests need the image: open the tree with recognizer.restore(path, image=...)")
            yield self.scene.responder

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self.scene.lock:
            root = self
            while root.parent:
                root = root.parent
            if root is not self.scene:
                raise InputError(f"the {self.kind} {self.label!r} was removed from its tree, or replaced")
            yield

    # Editing

    def attach(self, mask: Mask | ArrayLike, label: str, kind: Literal["region", "instance"] = "region") -> Node:
        """Add a mask from elsewhere, as it is: a (height, width) bool array of the whole image."""
        if kind not in ("region", "instance"):
            raise InputError(f"kind is 'region' or 'instance', not {kind!r}")
        name, shape = checked_name(label), checked_mask(mask, self.scene.box)
        if not shape:
            raise InputError(f"the mask for {name!r} is empty")
        with self._changing():
            return self.add(shape, name, kind, origin="user")

    def rename(self, label: str) -> None:
        """Correct the label. A region's instances follow it; an instance leaves the region of its old label."""
        from virreq_sdk.renaming import rename

        with self._changing():
            rename(self, checked_name(label))

    def remove(self) -> None:
        """Take this node out, with all below it. If a model made it, its parent remembers it as a mistake."""
        with self._changing():
            if self.parent is None:
                raise InputError("a scene cannot be removed from its own tree")
            if self.score is not None:
                self.parent.removed.append(Removed(self.label, self.kind, self.shape))
            self.discard()

    # For responders and readers: unchecked, and not counted as a user's work

    def add(self, shape: Mask, label: str, kind: Kind, score: float | None = None, origin: Origin = "model") -> Node:
        if self.depth == MAX_DEPTH:
            raise InputError(f"a tree is at most {MAX_DEPTH} nodes deep")
        child = Node(self.scene, self.scene.next_id, label, kind, shape)
        self.scene.next_id += 1
        child.parent, child.score, child.origin = self, None if score is None else float(score), origin
        self._children.append(child)
        return child

    def discard(self) -> None:
        if self.parent:
            self.parent._children.remove(self)
            self.parent = None

    def reshape(self, shape: Mask) -> None:
        """Take a new mask and clip the descendants to it. Those left with nothing are discarded."""
        self.shape = shape
        for child in self.children:
            child.reshape(child.shape & shape)
        if not shape:
            self.discard()


class Scene(Node):
    """The root: a whole image. Requests on one scene run one at a time."""

    def __init__(self, size: Size, photo: Photo | None = None, responder: Responder | None = None) -> None:
        super().__init__(self, 0, "scene", "scene", Mask.full(Box(0, 0, *checked_size(size))))
        self.photo = photo
        self.responder = responder
        self.image_record: ImageRecord | None = None  # names the image while its pixels are not at hand
        self.bundle: str | None = None  # the identity of the bundle that answered
        self.untrained = False  # whether that bundle has random weights
        self.next_id = 1
        self.lock = threading.RLock()

    def save(self, path: PathLike) -> None:
        """Write the tree as JSON. The image is named in it, not copied."""
        from virreq_sdk.formats.tree_file import save

        save(self, path)

    def render(self) -> Image.Image:
        """A picture with one panel for each level of the tree."""
        from virreq_sdk.render import render

        with self.lock:
            return render(self)

    def close(self) -> None:
        """Drop the cached features. The tree stays, and the next request computes them again."""
        with self.lock:
            if self.responder:
                self.responder.close()

    def __enter__(self) -> Scene:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _summary(self) -> str:
        return f"scene ({self.box.width}x{self.box.height}{', from an UNTRAINED bundle' * self.untrained})"
