"""Rebuilds the levels of a tree from a flat list of masks, by their names and by containment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from virreq_sdk.formats.annotations import Annotation
from virreq_sdk.formats.vocabulary import Vocabulary, knowledge_of
from virreq_sdk.knowledge import Knowledge
from virreq_sdk.labels import LabelPath, checked_name, spoken
from virreq_sdk.masks import Mask

MIN_INSIDE = 0.5  # the share of a mask that a parent must hold, where the mask's name does not say whose part it is


@dataclass(frozen=True)
class Flat:
    """A mask under its class's name in a file: `car`, `car/door`, or just `door`."""

    name: str
    mask: Mask
    crowd: bool = False
    score: float | None = None
    exhaustive: bool = False
    id: object = None
    parent_id: object = None


class Hierarchy:
    """What the class names of one dataset mean."""

    def __init__(self, countable: Mapping[str, bool], hint: Knowledge | None) -> None:
        """`countable` has the file's own word on each name. A knowledge base overrules it."""
        known = Vocabulary(hint).countable if hint else {}
        self.meanings = _meanings(list(countable), list(known))
        self.countable = {
            path: known.get(path, countable[name]) for name, paths in self.meanings.items() for path in paths
        }
        self.knowledge = knowledge_of(self.countable)

    def nest(self, flats: Sequence[Flat]) -> list[Annotation]:
        """The top-level annotations. No pixel is cut: a part may reach out of its parent."""
        placed: dict[LabelPath, list[tuple[int, Annotation]]] = {}
        children: list[tuple[int, Annotation | None, LabelPath, Annotation]] = []

        def claim(index: int, other: int, parent: Annotation) -> tuple[bool, int, int, int]:
            # Of two parents that both hold a part, the last one before it in the file wins, or else the smaller.
            named = flats[index].parent_id is not None and flats[index].parent_id == flats[other].id
            return named, parent.mask.overlap(flats[index].mask), other if other < index else -1, -parent.mask.area

        order = sorted(range(len(flats)), key=lambda i: (len(self.meanings[flats[i].name][0]), -flats[i].mask.area))
        for index in order:
            flat, paths = flats[index], self.meanings[flats[index].name]
            least = 1 if len(paths) == 1 else MIN_INSIDE * flat.mask.area
            claims = [(claim(index, i, each), path, each) for path in paths for i, each in placed.get(path[:-1], [])]
            claims = [(rank, path, each) for rank, path, each in claims if rank[0] or rank[1] >= least]
            _, path, parent = max(claims, key=lambda c: (c[0][:2], len(c[1]), c[0][2:]), default=((), paths[0], None))
            annotation = Annotation(path[-1], flat.mask, "stuff", [], flat.exhaustive, flat.score)
            if self.countable[path]:
                annotation.role = "crowd" if flat.crowd else "instance"
            placed.setdefault(path, []).append((index, annotation))
            children.append((index, parent, path, annotation))

        top: list[Annotation] = []
        for _, parent, path, annotation in sorted(children, key=lambda child: child[0]):
            # A part that lies in no parent keeps its path: it goes under a region of just its own pixels.
            for label in () if parent else reversed(path[:-1]):
                annotation = Annotation(label, annotation.mask, "crowd", [annotation])
            (parent.parts if parent else top).append(annotation)
        return top


def _meanings(names: Sequence[str], known: Sequence[LabelPath]) -> dict[str, list[LabelPath]]:
    """The paths that each name can stand for, the shortest first."""
    whole = {spoken("/".join(path)): path for path in known}
    said = set(map(spoken, names))
    by_path = any(len(whole.get(name, ())) > 1 for name in said)  # if so, `door` beside `car/door` is no part
    by_end: dict[str, list[LabelPath]] = {}
    for path in known:
        if len(path) > 1 and spoken(path[-2]) in said:
            by_end.setdefault(spoken(path[-1]), []).append(path)

    meanings: dict[str, list[LabelPath]] = {}
    spellings: dict[LabelPath, LabelPath] = {}  # `Car` and `car` are one class, under the name that comes first
    for name in sorted(names, key=lambda name: name.count("/")):
        exact = [whole[spoken(name)]] if spoken(name) in whole else []
        found = exact if exact and by_path else exact + by_end.get(spoken(name), [])
        # A slash makes a path only after another class's name: `Monitor/TV` is one label.
        cuts = [at for at, letter in enumerate(name) if letter == "/" and name[:at] in meanings and name[at + 1 :]]
        own = (*meanings[name[: cuts[-1]]][0], checked_name(name[cuts[-1] + 1 :])) if cuts else (checked_name(name),)
        meanings[name] = found or [spellings.setdefault(tuple(map(spoken, own)), own)]
    return {name: meanings[name] for name in names}
