"""The picture of a tree: one panel for each level, with tinted masks, outlines and labels."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

import cv2
import numpy as np
from PIL import Image

from virreq_sdk.arrays import Array, Pixels
from virreq_sdk.drawing import LINE_HEIGHT, WHITE, Colour, paste, tag, tint, trace
from virreq_sdk.geometry import Box, Size
from virreq_sdk.labels import LabelPath
from virreq_sdk.masks import deepest_point
from virreq_sdk.tree import Node, Scene

PANEL_AREA = 800 * 600  # whatever the image's size, so that text and outlines are always as legible
PANEL_SIDE = 2000  # at most, for panoramas
MIN_WIDTH = 280  # room for a heading
MAX_ZOOM = 5
MAX_LEGEND_LINES = 3
SPECK = 60  # pixels of a panel; a tag beside less would seem to name what surrounds it
GAP = 8
PAPER: Colour = (24, 24, 27)
NO_PHOTO: Colour = (110, 110, 110)
WARNING: Colour = (200, 30, 30)
PALETTE: Sequence[Colour] = [
    *[(255, 75, 75), (50, 150, 255), (255, 205, 30), (50, 205, 90), (195, 95, 255), (20, 220, 220), (255, 135, 30)],
    *[(255, 115, 200), (180, 235, 50), (95, 85, 245), (0, 150, 130), (175, 105, 55), (160, 210, 255), (190, 25, 95)],
    *[(255, 200, 165), (130, 140, 20), (150, 255, 200), (120, 45, 170), (215, 190, 255), (20, 90, 160)],
]


@dataclass(frozen=True)
class _Patch:
    """A node as it appears in a panel."""

    node: Node
    colour: Colour
    box: Box
    cover: Pixels  # 0 to 255 over the box


def render(scene: Scene) -> Image.Image:
    """An RGB picture whose size does not depend on the image's."""
    levels: dict[tuple[int, bool], list[Node]] = defaultdict(list)
    for node in list(scene.walk())[1:]:
        levels[len(node.path), node.kind == "instance"].append(node)
    width, height = scene.box.size
    scale = min(math.sqrt(PANEL_AREA / scene.box.area), PANEL_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    backdrop = cache(lambda window: _backdrop(scene, window, size))
    slots: dict[LabelPath, int] = {}
    panels = []
    for (depth, countable), nodes in sorted(levels.items()) or [((0, False), [])]:
        owners = _owners(nodes) if depth > 1 else []
        window = _close_up([*nodes, *owners], scene.box) if owners else scene.box
        canvas = backdrop(window).copy()
        for owner in (_patch(node, WHITE, window, size) for node in owners):
            trace(canvas, owner.box, owner.cover)
        nodes.sort(key=lambda node: -node.area)  # small ones lie on top
        colours = _instance_colours(nodes, slots) if countable else _region_colours(nodes, slots)
        patches = [_patch(node, colour, window, size) for node, colour in zip(nodes, colours, strict=True)]
        _draw(canvas, patches)
        heading = [tag("UNTRAINED: masks mean nothing", WARNING)] if scene.untrained else []
        heading.append(tag(_title(depth, countable) + ", zoomed in" * (window != scene.box), PAPER))
        panels.append((heading + _legend(patches, countable), canvas))
    columns = _columns(len(panels), size)
    if len(panels) % columns and scene.photo:  # the grid has a place to spare
        panels.insert(0, ([tag("Image", PAPER)], scene.photo.resized(size)))
    return Image.fromarray(_sheet(panels, size, columns))


def _title(depth: int, countable: bool) -> str:
    if depth < 2:
        return "Nothing found" if depth == 0 else "Instances" if countable else "Regions"
    parts = {2: "parts", 3: "parts of parts"}.get(depth, f"parts at depth {depth}")
    return f"Instances of {parts}" if countable else parts.capitalize()


def _owners(parts: Sequence[Node]) -> list[Node]:
    parents = (node.parent.parent if node.in_own_region and node.parent else node.parent for node in parts)
    return list(dict.fromkeys(filter(None, parents)))


def _close_up(nodes: Sequence[Node], image: Box) -> Box:
    """A window of the image's proportions around some nodes, if that is much smaller."""
    box = reduce(or_, (node.box for node in nodes))
    share = max(1.15 * box.width / image.width, 1.15 * box.height / image.height, 1 / MAX_ZOOM)
    if share > 0.7:
        return image
    width, height = math.ceil(share * image.width), math.ceil(share * image.height)
    x = min(max((box.x0 + box.x1 - width) // 2, 0), image.width - width)
    y = min(max((box.y0 + box.y1 - height) // 2, 0), image.height - height)
    return Box(x, y, x + width, y + height)


def _backdrop(scene: Scene, window: Box, size: Size) -> Pixels:
    """The photograph dimmed and muted, so that pale tints show and its own colours are not taken for tints."""
    if scene.photo is None:
        return np.full((size[1], size[0], 3), NO_PHOTO, np.uint8)
    pixels = scene.photo.resized(size, window)
    grey = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    muted: Array = cv2.addWeighted(pixels, 0.4, grey, 0.4, 0)
    return muted


def _region_colours(regions: Sequence[Node], slots: dict[LabelPath, int]) -> list[Colour]:
    """A label's colour follows its place in the request, so it stays from image to image. Noted in `slots`."""
    by_label: dict[str, int] = {}
    used: Counter[int] = Counter()
    for node in regions:
        if node.label not in by_label:
            asked = [label for request in node.parent.requests for label in request.labels] if node.parent else []
            by_label[node.label] = _free_slot(used, asked.index(node.label) if node.label in asked else 0)
        slots[node.path] = by_label[node.label]
    return [PALETTE[by_label[node.label]] for node in regions]


def _instance_colours(instances: Sequence[Node], slots: dict[LabelPath, int]) -> list[Colour]:
    """Each has its own. The first of a label keeps its region's."""
    used: Counter[int] = Counter()
    firsts = {node.path: node for node in reversed(instances)}
    kept = {node: _free_slot(used, slots[path]) for path, node in firsts.items() if path in slots}
    return [PALETTE[kept[node] if node in kept else _free_slot(used, 0)] for node in instances]


def _free_slot(used: Counter[int], wish: int) -> int:
    """Take the least used place in the palette, from the wished one on."""
    slot = min(((wish + step) % len(PALETTE) for step in range(len(PALETTE))), key=used.__getitem__)
    used[slot] += 1
    return slot


def _patch(node: Node, colour: Colour, window: Box, size: Size) -> _Patch:
    """However small a node is, it gets a pixel."""
    across, down = size[0] / window.width, size[1] / window.height
    x0 = min(round((node.box.x0 - window.x0) * across), size[0] - 1)
    y0 = min(round((node.box.y0 - window.y0) * down), size[1] - 1)
    x1, y1 = round((node.box.x1 - window.x0) * across), round((node.box.y1 - window.y0) * down)
    box = Box(x0, y0, max(x1, x0 + 1), max(y1, y0 + 1))
    cover: Array = cv2.resize(node.shape.pixels().view(np.uint8) * np.uint8(255), box.size)
    steep = max(across, down, 1)  # enlarging spreads an edge over several pixels, which would wash the outline out
    return _Patch(node, colour, box, cv2.addWeighted(cover, steep, cover, 0, 127.5 * (1 - steep)).astype(np.uint8))


def _draw(canvas: Pixels, patches: Sequence[_Patch]) -> None:
    for patch in patches:
        tint(canvas, patch.box, patch.cover, patch.colour)
    frame = Box(0, 0, canvas.shape[1], canvas.shape[0])
    taken: list[Box] = []
    named: set[str] = set()
    for patch in patches:
        label = tag(patch.node.label, patch.colour)
        # In a crowd, tags would hide what they name: a label is repeated only on what is far larger than its tag.
        if np.count_nonzero(patch.cover) < (4 * label[..., 0].size if patch.node.label in named else SPECK):
            continue
        for place in _places(patch, (label.shape[1], label.shape[0]), frame):
            if not any((place.grown(1, 1) & other).area for other in taken):
                paste(canvas, label, place.x0, place.y0)
                taken.append(place)
                named.add(patch.node.label)
                break


def _places(patch: _Patch, size: Size, frame: Box) -> Iterator[Box]:
    """Where a tag may go, best first: deep inside a large mask, and just beside a small one."""
    width, height = size
    inside = patch.cover > 127
    if not inside.any():
        return
    (x, y), _ = deepest_point(inside)
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(inside.view(np.uint8))
    left, top, across, down, area = stats[pieces[y, x]].tolist()  # of the piece that the tag points at
    x, y = x - width // 2, y - height // 2
    on = [(x, y), (x, y - height), (x, y + height)]
    beside = [(x, top - height - 1), (x, top + down + 1), (left + across + 1, y), (left - width - 1, y)]
    for dx, dy in on if area > 4 * width * height or min(across, down) > 2 * width else beside:
        left = max(min(patch.box.x0 + dx, frame.width - width), 0)
        top = max(min(patch.box.y0 + dy, frame.height - height), 0)
        if width <= frame.width and height <= frame.height:
            yield Box(left, top, left + width, top + height)


def _legend(patches: Sequence[_Patch], countable: bool) -> list[Pixels]:
    """Names all that a panel shows, with or without a tag."""
    if countable:
        counts = Counter(patch.node.label for patch in patches)
        return [tag(f"{label}: {count}", (63, 63, 70)) for label, count in counts.most_common()]
    return [tag(label, colour) for label, colour in {patch.node.label: patch.colour for patch in patches}.items()]


def _heading(tags: Sequence[Pixels], width: int) -> Pixels:
    """Tags set in lines, like words."""
    step = LINE_HEIGHT + GAP // 2
    canvas = np.full((MAX_LEGEND_LINES * step, width, 3), PAPER, np.uint8)
    x = line = 0
    for index, pixels in enumerate(tags):
        if x and x + pixels.shape[1] > width and line + 1 < MAX_LEGEND_LINES:
            x, line = 0, line + 1
        if line + 1 == MAX_LEGEND_LINES:
            more = tag(f"+{len(tags) - index} more", PAPER)
            if x + pixels.shape[1] + more.shape[1] * (index + 1 < len(tags)) + GAP > width:
                paste(canvas, more, x, line * step)
                break
        paste(canvas, pixels, x, line * step)
        x += pixels.shape[1] + GAP // 2
    return canvas[: (line + 1) * step]


def _columns(count: int, size: Size) -> int:
    """The grid that shows the panels largest on a 16:9 screen."""
    across, down = max(size[0], MIN_WIDTH), size[1] + LINE_HEIGHT + GAP
    return min(range(1, count + 1), key=lambda n: max(n * across / 16, math.ceil(count / n) * down / 9))


def _sheet(panels: Sequence[tuple[Sequence[Pixels], Pixels]], size: Size, columns: int) -> Pixels:
    """The panels in a grid, each under its heading."""
    width = max(size[0], MIN_WIDTH)
    headings = [_heading(tags, width) for tags, _ in panels]
    top = max(map(len, headings))
    across, down, count = width + GAP, top + size[1] + GAP, len(panels)
    sheet = np.full((math.ceil(count / columns) * down + GAP, columns * across + GAP, 3), PAPER, np.uint8)
    for index, (heading, (_, panel)) in enumerate(zip(headings, panels, strict=True)):
        x, y = GAP + index % columns * across, GAP + index // columns * down
        paste(sheet, heading, x, y + top - len(heading))
        paste(sheet, panel, x, y + top)
    return sheet
