"""virreq's three ways in, as contenders. All go through the public interface."""

import resource
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from benchmarks.client import Client, started, virreq
from benchmarks.contenders import Contender, Point, Things
from benchmarks.measuring import peak_mb
from virreq_sdk import Knowledge, Node, Recognizer


class Api(Contender):
    def __init__(self, load: Callable[[], Recognizer], scratch: Path) -> None:
        self.recognizer, self.scratch = load(), scratch

    def regions(self, photo: Path, labels: list[str]) -> int:
        self.scene = self.recognizer.open(photo)
        self.instance: Node | None = None
        return self.relabel(labels)

    def relabel(self, labels: list[str]) -> int:
        return read_masks(self.scene.decompose(labels).values())

    def clicks(self, points: list[Point], label: str) -> int:
        found = [node for point in points if (node := self.scene.probe(point, label))]
        self.instance = found[-1] if found else None
        return read_masks(found)

    def parts(self, labels: list[str]) -> int | None:
        return read_masks(self.instance.decompose(labels).values()) if self.instance else None

    def parse(self, photo: Path, things: Things, stuff: list[str]) -> int:
        with self.recognizer.parse(photo, Knowledge(things, stuff)) as scene:
            read_masks(list(scene.walk())[1:])
            return sum(node.kind == "instance" for node in scene.walk())

    def draw(self, photo: Path, things: Things, stuff: list[str]) -> int:
        with self.recognizer.parse(photo, Knowledge(things, stuff)) as scene:
            folder = _new_folder(self.scratch)
            scene.save(folder / "tree.json")
            scene.render().save(folder / "tree.png", compress_level=1)  # as the command does
            return sum(node.kind == "instance" for node in scene.walk())

    # These three import late, so that start-up does not pay for them.

    def teach(self, examples: Path) -> int:
        from virreq_sdk.formats.readers import open_dataset

        return max(self.recognizer.teach(open_dataset(examples / "trees")).taught.values())

    def evaluate(self, examples: Path) -> int:
        from virreq_sdk.evaluation import evaluate
        from virreq_sdk.formats.readers import open_dataset

        return evaluate(open_dataset(examples / "trees"), self.recognizer).scores.images

    def export(self, examples: Path) -> int:
        from virreq_sdk.formats.readers import open_dataset
        from virreq_sdk.formats.writers import write_dataset

        return write_dataset(open_dataset(examples / "trees"), "coco", _new_folder(self.scratch)).images


class Cli(Contender):
    """Every job is a command, which goes on from the tree that the one before it saved."""

    def __init__(self, options: list[str], scratch: Path) -> None:
        self.options, self.scratch = options, scratch

    def regions(self, photo: Path, labels: list[str]) -> int:
        self.photo, self.source = photo, [photo]
        self.nodes: list[dict[str, Any]] = []
        return self.relabel(labels)

    def relabel(self, labels: list[str]) -> int:
        return len(self._request("decompose", *labels))

    def clicks(self, points: list[Point], label: str) -> int:
        self.clicked = self._request("probe", *(f"{x},{y}" for x, y in points), "--label", label)
        return len(self.clicked)

    def parts(self, labels: list[str]) -> int | None:
        return len(self._request("decompose", *labels, "--node", max(self.clicked))) if self.clicked else None

    def parse(self, photo: Path, things: Things, stuff: list[str], picture: str = "--no-picture") -> int:
        asked = "--things", _inline(things), "--stuff", ",".join(stuff)
        return _instances(virreq("parse", photo, *asked, "--out", _new_folder(self.scratch), picture, *self.options))

    def draw(self, photo: Path, things: Things, stuff: list[str]) -> int:
        return self.parse(photo, things, stuff, "--picture")

    def teach(self, examples: Path) -> int:
        """It also writes the new bundle."""
        answer = virreq("teach", examples / "trees", "--out", _new_folder(self.scratch), *self.options)
        return int(max(answer["taught"].values()))

    def evaluate(self, examples: Path) -> int:
        return int(virreq("eval", examples / "trees", *self.options)["images"])

    def export(self, examples: Path) -> int:
        return int(virreq("convert", examples / "trees", "--to", "coco", "--out", _new_folder(self.scratch))["images"])

    def peak_mb(self) -> float:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024

    def _request(self, command: str, *arguments: object) -> set[int]:
        """The ids of the new nodes."""
        out, before = _new_folder(self.scratch) / "tree.json", {node["id"] for node in self.nodes}
        tree = virreq(command, *self.source, *arguments, "--out", out, "--no-picture", *self.options)
        self.source, self.nodes = [out, Path("--image"), self.photo], list(_nodes(tree["root"]))
        return {node["id"] for node in self.nodes} - before


class Http(Contender):
    def __init__(self, options: list[str]) -> None:
        self.stack = ExitStack()
        self.url, self.server = self.stack.enter_context(started(*options))
        self.scene = ""

    @property
    def client(self) -> Client:
        """A new connection, since the server closes those that lie idle while the other contenders take turns."""
        return Client(self.url)

    def regions(self, photo: Path, labels: list[str]) -> int:
        if self.scene:
            self.client.ask("DELETE", self.scene)
        self.scene = self.client.open(photo.read_bytes())
        return self.relabel(labels)

    def relabel(self, labels: list[str]) -> int:
        return len(self._request(0, "decompose", labels=labels))

    def clicks(self, points: list[Point], label: str) -> int:
        self.clicked = [id for point in points for id in self._request(0, "probe", point=point, label=label)]
        return len(self.clicked)

    def parts(self, labels: list[str]) -> int | None:
        return len(self._request(self.clicked[-1], "decompose", labels=labels)) if self.clicked else None

    def parse(self, photo: Path, things: Things, stuff: list[str]) -> int:
        query = urlencode({"things": _inline(things), "stuff": ",".join(stuff)})
        return _instances(self.client.ask("POST", f"/api/parse?{query}", photo.read_bytes()))

    def teach(self, examples: Path) -> int:
        scenes = [Path(scene).name for scene in self._uploaded(examples)]
        count = self.client.ask("PUT", "/api/teaching", {"scenes": scenes})["taught_from"]
        self.client.ask("DELETE", "/api/teaching")
        return int(count)

    def export(self, examples: Path) -> int:
        return len([self.client.fetch("GET", f"{scene}/coco") for scene in self._uploaded(examples)])

    def peak_mb(self) -> float:
        return peak_mb(self.server.pid)

    def close(self) -> None:
        self.stack.close()

    def _request(self, node: int, name: str, **body: object) -> list[int]:
        return list(self.client.ask("POST", f"{self.scene}/nodes/{node}/{name}", body)["found"])

    def _uploaded(self, examples: Path) -> Iterator[str]:
        for tree in (examples / "trees").glob("*.json"):
            scene = self.client.open(tree.with_suffix(".jpg").read_bytes())
            self.client.ask("PUT", f"{scene}/tree", tree.read_bytes())
            yield scene


def read_masks(nodes: Iterable[Node]) -> int:
    """Masks are stored packed, so expanding them is part of the job."""
    return sum(node.mask.size > 0 for node in nodes)


def _new_folder(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch))


def _inline(things: Things) -> str:
    return ",".join(f"{name}[{','.join(parts)}]" if parts else name for name, parts in things.items())


def _nodes(parent: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """All that lies below a node of a saved tree."""
    for child in parent.get("children", []):
        yield child
        yield from _nodes(child)


def _instances(tree: dict[str, Any]) -> int:
    return sum(node["kind"] == "instance" for node in _nodes(tree["root"]))
