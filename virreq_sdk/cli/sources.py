"""What the commands read: an image or a saved tree, and the nodes in it."""

from pathlib import Path

from virreq_sdk.batch.results import is_tree_name
from virreq_sdk.errors import InputError
from virreq_sdk.formats import tree_file
from virreq_sdk.images import Photo
from virreq_sdk.tree import Node, Scene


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
