"""Where the results for one image go, and what they may replace."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from virreq_sdk.errors import InputError
from virreq_sdk.files import same_file, write_file
from virreq_sdk.formats import tree_file
from virreq_sdk.tree import Scene

PICTURE_SUFFIX = ".virreq.png"  # marks a picture as ours: it may be replaced, and is never parsed

_Files = TypeVar("_Files", bound="Files")


class EditedTreeError(InputError):
    """A result would replace a person's work."""


@dataclass(frozen=True)
class Files:
    """The files for one source."""

    source: Path
    tree: Path | None
    picture: Path | None

    @classmethod
    def at(cls: type[_Files], source: Path, out: Path | None, picture: bool, name: Path | None = None) -> _Files:
        """`out` is a .json file, or a folder. There the source keeps its suffix, so a.jpg and a.png stay apart."""
        if out is None:
            return cls(source, None, None)
        name = name or Path(source.name)
        tree = out if is_tree_name(out) else out / (name if is_tree_name(name) else f"{name}.json")
        return cls(source, tree, tree.with_suffix(PICTURE_SUFFIX) if picture else None)

    def check(self) -> Scene | None:
        """Refuse to replace anything but what `parse` made and nobody changed. Returns that tree, if there is one."""
        for path in filter(None, [self.tree, self.picture]):
            if same_file(path, self.source):
                raise InputError(f"{path} is the input, which is never overwritten: choose another --out")
            check_no_link(path)
        check_writable(self.tree)
        if not (self.tree and self.tree.exists()):
            return None
        try:
            scene = tree_file.load(self.tree)
        except InputError as error:
            raise InputError(f"{error}. It is not overwritten: move it, or choose another --out") from None
        asked_by_hand = any(request.knowledge is None for node in scene.walk() for request in node.requests)
        if scene.edited or asked_by_hand or tree_file.changed_outside(self.tree):
            raise EditedTreeError(f"{self.tree} holds a person's work, and is kept: delete it or change --out")
        return scene

    def draw(self, scene: Scene) -> None:
        if self.picture:
            buffer = io.BytesIO()
            scene.render().save(buffer, "PNG", compress_level=1)
            write_file(self.picture, buffer.getvalue())

    def names(self) -> dict[str, str | None]:
        return {role: path and str(path) for role, path in vars(self).items()}


def is_tree_name(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def check_no_link(path: Path | None) -> None:
    if path and path.is_symlink():
        raise InputError(f"{path} is a link to another file, which is not overwritten: choose another --out")


def check_writable(out: Path | None) -> None:
    """Find out before the models run, and without making anything yet."""
    if out is None:
        return
    out = out.absolute()
    folder = next(path for path in (out.parents if is_tree_name(out) else [out, *out.parents]) if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"{folder} is not a folder that can be written to: choose another --out")
