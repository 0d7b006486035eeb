"""The paper's Type-II family. The network runs once for an image; every request after that is the probe loop."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import cv2
import numpy as np
from pydantic import BaseModel, Field

from virreq_sdk.arrays import Array, Ints, Pixels
from virreq_sdk.geometry import Box, Point, Size
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask, deepest_point
from virreq_sdk.models.base import Instance, Target, TypeII
from virreq_sdk.probe_loop import Heads, Picks, ProbeLoop, Probes, Queries, grid_points
from virreq_sdk.sizing import MIN_SIDE, SIDE_MULTIPLE, Sizing
from virreq_sdk.tree import Prompt

IMAGE_GRAPH, QUERY_GRAPH = "condinst.image", "condinst.queries"
PAD_COLOUR = (124, 116, 104)  # ImageNet's mean
MAX_QUERIES = 256  # in one run of the graph
REMEMBERED_REQUESTS = 64
BOX_PROBES = 4  # along each side of a correction's box
DAB_SHARE = 0.15  # a dab's radius, in sides of a square as large as the mask


class Settings(BaseModel):
    sizing: Sizing
    things: list[str] = Field(min_length=1)  # what the network was trained on; a probe without a label asks for all


def network_input(photo: Photo, sizing: Sizing) -> tuple[Pixels, Size]:
    """The image graph's input, and its size before padding."""
    width, height = (max(MIN_SIDE - SIDE_MULTIPLE + 1, side) for side in sizing.scaled(photo.box.size))
    padding = 0, -height % SIDE_MULTIPLE, 0, -width % SIDE_MULTIPLE
    padded: Array = cv2.copyMakeBorder(photo.resized((width, height)), *padding, cv2.BORDER_CONSTANT, value=PAD_COLOUR)
    return padded, (width, height)


class CondInst(TypeII[tuple[ProbeLoop, Box]]):
    @cached_property
    def settings(self) -> Settings:
        return self.read_settings(Settings)

    def encode(self, photo: Photo) -> tuple[ProbeLoop, Box]:
        pixels, size = network_input(photo, self.settings.sizing)
        heads = Heads(**self.backend.run(IMAGE_GRAPH, pixels=pixels), size=size, image=photo.box.size)
        return self.backend.probe_loop(heads), photo.box

    def probe(self, handle: tuple[ProbeLoop, Box], prompt: Prompt, target: Target) -> Instance | None:
        loop, image = handle
        queries = self._queries(*self._wordings(target))

        def instances_at(points: Sequence[Point]) -> list[Instance]:
            """One for each point, from the query that scores best there."""
            picks = loop.pick(queries, _each_asking(np.array(points), range(len(queries.biases))))
            best = picks.scores.reshape(-1, len(points)).argmax(axis=0) * len(points) + np.arange(len(points))
            return _instances(loop, Picks(*(values[best] for values in picks)))

        if len(prompt.include) == 1 and not (prompt.exclude or prompt.box):
            [found] = instances_at(prompt.include)
        elif points := [*prompt.include, *_spread(prompt.box)]:
            at = dict(zip([*points, *prompt.exclude], instances_at([*points, *prompt.exclude]), strict=True))
            best = max((at[point] for point in points), key=lambda candidate: _agreement(candidate, prompt))
            found = Instance(_corrected(best.mask, prompt, at, image), best.score)
        else:
            return None
        return found if found.mask else None

    def discover(
        self, handle: tuple[ProbeLoop, Box], regions: Sequence[tuple[Target, Mask]], stride: int
    ) -> list[list[Instance]]:
        loop, _ = handle
        prompts: list[str] = []
        owners: list[int] = []
        grids = []
        for index, (target, region) in enumerate(regions):
            wordings = self._wordings(target)
            grids.append(_each_asking(_grid(region, stride), range(len(prompts), len(prompts) + len(wordings))))
            prompts += wordings
            owners += [index] * len(wordings)
        picks = loop.discover(self._queries(*prompts), Probes(*map(np.concatenate, zip(*grids, strict=True))))
        found: list[list[Instance]] = [[] for _ in regions]
        for query, instance in zip(picks.queries, _instances(loop, picks), strict=True):
            if instance.mask:
                found[owners[query]].append(instance)
        return found

    def _wordings(self, target: Target) -> list[str]:
        return target.label.wordings if target.label else self.settings.things

    @cached_property
    def _queries(self) -> Callable[..., Queries]:
        """Clicks and frames ask for the same labels again and again, and should not wait for a graph."""
        return lru_cache(REMEMBERED_REQUESTS)(self._project)

    def _project(self, *prompts: str) -> Queries:
        runs = [
            self.backend.run(QUERY_GRAPH, embeddings=self.texts.embed(prompts[start : start + MAX_QUERIES]))
            for start in range(0, len(prompts), MAX_QUERIES)
        ]
        return Queries(*(np.concatenate([np.asarray(run[name]) for run in runs]) for name in Queries._fields))


def _each_asking(points: Ints, queries: range) -> Probes:
    """All the points for the first query, then all for the second, and so on."""
    return Probes(np.tile(points, (len(queries), 1)), np.repeat(queries, len(points)))


def _instances(loop: ProbeLoop, picks: Picks) -> list[Instance]:
    return [Instance(mask, float(score)) for mask, score in zip(loop.masks(picks.cells), picks.scores, strict=True)]


def _grid(region: Mask, stride: int) -> Ints:
    """A region that slips through the grid still gets one probe."""
    points = grid_points(region, stride)
    if len(points) or not region:
        return points
    (x, y), _ = deepest_point(region.pixels())
    return np.array([(region.box.x0 + x, region.box.y0 + y)])


def _spread(box: Box | None) -> list[Point]:
    shares = [(step + 0.5) / BOX_PROBES for step in range(BOX_PROBES)]
    return [(box.x0 + int(u * box.width), box.y0 + int(v * box.height)) for u in shares for v in shares] if box else []


def _agreement(candidate: Instance, prompt: Prompt) -> float:
    """Points count most, then the box; the score decides between candidates that fit alike."""
    mask = candidate.mask
    points = sum(map(mask.holds, prompt.include)) - sum(map(mask.holds, prompt.exclude))
    fit = (mask.box & prompt.box).area / (mask.box | prompt.box).area if prompt.box else 0
    return points + fit + 0.1 * candidate.score


def _corrected(mask: Mask, prompt: Prompt, at: dict[Point, Instance], image: Box) -> Mask:
    """The network reads no corrections, so they edit its mask, until that obeys every point.

    A point brings the instance found there with it, if that contradicts no other point. Otherwise it is a round dab.
    """
    for point in prompt.include:
        if not mask.holds(point) and not any(map(at[point].mask.holds, prompt.exclude)):
            mask |= at[point].mask
    for point in prompt.exclude:
        if mask.holds(point) and prompt.include and not any(map(at[point].mask.holds, prompt.include)):
            mask -= at[point].mask
    if prompt.box:
        mask &= Mask.full(prompt.box)
    radius = max(2, DAB_SHARE * math.sqrt(mask.area))
    for point in prompt.include:
        if not mask.holds(point):
            frame = prompt.box if prompt.box and prompt.box.holds(point) else image
            mask |= _dab(point, radius, prompt.exclude, frame)
    for point in prompt.exclude:
        if mask.holds(point):
            mask -= _dab(point, radius, prompt.include, image)
    return mask


def _dab(centre: Point, radius: float, opposites: Sequence[Point], frame: Box) -> Mask:
    """A disc inside the frame, which reaches at most half way to any opposite point."""
    radius = min([radius, *(math.dist(centre, point) / 2 for point in opposites)])
    x, y = centre
    box = Box(x, y, x + 1, y + 1).grown(int(radius), int(radius)) & frame
    rows, columns = np.ogrid[box.slices()]
    return Mask.of((columns - x) ** 2 + (rows - y) ** 2 <= radius**2, box.x0, box.y0)


FAMILY = CondInst
