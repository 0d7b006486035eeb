"""The default Type-II family: SAM 2.1. It offers four masks for a prompt, and the label's evidence picks one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import cv2
import numpy as np
from pydantic import BaseModel

from virreq_sdk.arrays import Array, Floats
from virreq_sdk.backends import Tensor
from virreq_sdk.geometry import Box, Point
from virreq_sdk.images import Photo
from virreq_sdk.masks import Mask, deepest_point
from virreq_sdk.models.base import Instance, Target, TypeII
from virreq_sdk.models.formula import SHARE_TO_LOGIT, Formula, sigmoid, softmax
from virreq_sdk.models.mask_cues import areas, evidence_cues, mean_inside, piece_iou, shape_cues
from virreq_sdk.partition import OTHERS, Scores
from virreq_sdk.tree import Prompt

ENCODER, DECODER = "sam2.encoder", "sam2.decoder"
SIDE = 1024  # the image is stretched to a square
GRID = 256  # a side of the masks
OFF, ON, TOP_LEFT, BOTTOM_RIGHT, END = range(5)  # kinds of point
MAX_POINTS = 64  # in one prompt; the oldest give way
GENEROSITY = 0.6  # added to SAM's logits, whose masks are a little tighter than people draw them
CLOSE_MATCH = 0.6  # IoU
DECISIVENESS = 1.5  # from a mask's merit to its say
PERSUASION = 0.3  # the weight of the label's evidence, beside a mask's own logits
LIKELY = 0.43  # a cell with a better chance than this belongs to the instance
SPECK = 0.03  # pieces under this share of a mask are noise

MIN_DEPTH = 1.5  # in cells: what is left of a region is not clicked if it is thinner than twice this
MAX_CLICKS, MAX_MISSES = 400, 5  # for one region: in all, and in a row
THING_INSIDE, PART_INSIDE = 0.5, 0.8  # the share of a mask in its region, below which its score falls
MIN_HIT = 0.15  # a mask that scores less is a miss

SEGMENT_CLICKS = 10  # along each side
MIN_SOUNDNESS = 0.3  # predicted IoU times stability
SAME_MASK = 0.85  # IoU


class Settings(BaseModel):
    unlabelled: Formula  # picks among a click's masks
    labelled: Formula  # the same with the label's evidence
    quality: Formula  # the log-odds that a mask picked in a region is a whole instance of its label


@dataclass
class Handle:
    image: Box
    features: dict[str, Tensor]
    segments: Floats | None = None

    def cell(self, point: Point) -> Point:
        return int((point[0] + 0.5) * GRID / self.image.width), int((point[1] + 0.5) * GRID / self.image.height)

    def pixel(self, cell: Point) -> Point:
        return int((cell[0] + 0.5) * self.image.width / GRID), int((cell[1] + 0.5) * self.image.height / GRID)


@dataclass(frozen=True)
class Offer:
    """SAM's answer to one prompt."""

    prompt: Prompt
    logits: Floats  # (4, GRID, GRID)
    cues: dict[str, Floats]  # each (4,)


class Sam2(TypeII[Handle]):
    @cached_property
    def settings(self) -> Settings:
        return self.read_settings(Settings)

    def encode(self, photo: Photo) -> Handle:
        return Handle(photo.box, self.backend.run(ENCODER, pixels=photo.resized((SIDE, SIDE))))

    def probe(self, handle: Handle, prompt: Prompt, target: Target) -> Instance | None:
        is_click = len(prompt.include) == 1 and not (prompt.exclude or prompt.box)
        evidence = self.evidence(handle, target) if is_click else None
        offer = self.offer(handle, prompt, evidence)
        if evidence is not None:
            # A mask that closely matches the label's evidence should not be outvoted by three variants of one part.
            merit = self.settings.labelled(offer.cues) + 3 * np.maximum(offer.cues["piece_iou"] - CLOSE_MATCH, 0)
        elif is_click:  # the fit leans to large masks, which with no label should not outweigh SAM's own doubt
            merit = self.settings.unlabelled(offer.cues) + 2 * offer.cues["iou"]
        else:  # the first mask is the one that SAM was trained to give when the prompt leaves no doubt
            merit = offer.cues["iou"] + 0.1 * offer.cues["mask_0"] - offer.cues["disobeyed"]
        # Where the choice is close, the masks' common ground is the best guess.
        says = softmax(merit * (DECISIVENESS if is_click else 1e3))
        x, y = handle.cell(prompt.include[0]) if is_click else (0, 0)
        lean = 0 if evidence is None else PERSUASION * (evidence - (evidence[y, x] - 1))
        voters = np.flatnonzero(says > 0.01)
        chances = sum(says[index] * sigmoid(2 * (offer.logits[index] + lean)) for index in voters)
        return self.instance(handle, prompt, np.asarray(chances), float(says @ offer.cues["iou"]))

    def discover(self, handle: Handle, regions: Sequence[tuple[Target, Mask]], stride: int) -> list[list[Instance]]:
        found = []
        for target, region in regions:
            instances = (
                self.instance(handle, offer.prompt, sigmoid(2 * offer.logits[index]), score)
                for offer, index, score in self.explore(handle, target, region)
                if score >= MIN_HIT
            )
            found.append(list(filter(None, instances)))
        return found

    def segments(self, handle: Handle) -> Floats:
        """The sound masks that a grid of clicks gives, each once."""
        if handle.segments is None:
            kept, samples = [], np.zeros((0, (GRID // 4) ** 2), bool)
            for cell in product(range(GRID // SEGMENT_CLICKS // 2, GRID, GRID // SEGMENT_CLICKS), repeat=2):
                offer = self.offer(handle, Prompt(include=(handle.pixel((cell[0], cell[1])),)), None)
                for logits in offer.logits[offer.cues["iou"] * offer.cues["stability"] > MIN_SOUNDNESS]:
                    sample = logits[::4, ::4].ravel() > 0
                    if (areas(samples & sample) <= SAME_MASK * areas(samples | sample)).all() and sample.any():
                        kept.append(sigmoid(2 * logits))
                        samples = np.vstack([samples, sample])
            handle.segments = np.array(kept, np.float32).reshape(-1, GRID, GRID)
        return handle.segments

    def explore(self, handle: Handle, target: Target, region: Mask) -> Iterator[tuple[Offer, int, float]]:
        """Click the deepest point of what is left of a region, over and over. Yields each pick with its score."""
        evidence, share = self.evidence(handle, target), region.coverage(handle.image, (GRID, GRID))
        left, misses = share >= min(0.5, share.max()), 0
        for clicks in range(MAX_CLICKS if share.any() else 0):
            cell, depth = deepest_point(left)
            if misses == MAX_MISSES or (clicks and depth < MIN_DEPTH):
                return
            offer = self.offer(handle, Prompt(include=(handle.pixel(cell),)), evidence)
            offer.cues["in_region"] = mean_inside(share, offer.logits > 0)
            offer.cues["in_rest"] = mean_inside(left, offer.logits > 0)
            offer.cues["depth"] = np.full(4, np.log1p(depth))
            scores = sigmoid(self.settings.quality(offer.cues))
            # A mask that lies mostly outside the region is of something else, such as the body that a head is on.
            if target.path:  # the formulas were fitted on whole objects, so a part's fit to its region counts too
                scores = np.maximum(scores, piece_iou(offer.logits > 0, left, cell))
                scores *= np.minimum(offer.cues["in_region"] / PART_INSIDE, 1) ** 3
                index = int(scores.argmax())
            else:
                scores *= np.minimum(offer.cues["in_region"] / THING_INSIDE, 1) ** 2
                index = int((np.log(scores + 1e-9) + self.settings.labelled(offer.cues)).argmax())
            score = float(scores[index])
            yield offer, index, score
            misses = misses + 1 if score < MIN_HIT else 0
            if score >= MIN_HIT or offer.cues["in_region"][index] > 0.5:  # a wild guess should not use the region up
                left &= offer.logits[index] <= 0
            cv2.circle(left.view(np.uint8), cell, int(depth) + 1, 0, -1)

    def evidence(self, handle: Handle, target: Target) -> Floats | None:
        """The label's log-odds on the masks' grid."""
        if target.evidence is None:
            return None
        scores = target.evidence()
        window, (rows, columns) = scores.window, scores.maps.shape[1:]
        across, down = (side / GRID for side in handle.image.size)
        # From a cell of the grid to a position on the map, both by their centres.
        transform = [
            [across * columns / window.width, 0, (across / 2 - window.x0) * columns / window.width - 0.5],
            [0, down * rows / window.height, (down / 2 - window.y0) * rows / window.height - 0.5],
        ]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        logits: Array = np.clip(np.asarray(scores.maps)[0], -8, 8)
        warped: Array = cv2.warpAffine(logits, np.array(transform), (GRID, GRID), None, flags, cv2.BORDER_REPLICATE)
        return warped

    def offer(self, handle: Handle, prompt: Prompt, evidence: Floats | None) -> Offer:
        recent = (MAX_POINTS - 3) // 2
        points = [((x + 0.5, y + 0.5), ON) for x, y in prompt.include[-recent:]]
        points += [((x + 0.5, y + 0.5), OFF) for x, y in prompt.exclude[-recent:]]
        if box := prompt.box:
            points += [((box.x0, box.y0), TOP_LEFT), ((box.x1, box.y1), BOTTOM_RIGHT)]
        places, kinds = zip(*points, ((0, 0), END), strict=True)
        scaled = (np.array(places) / handle.image.size).astype(np.float32)
        outputs = self.backend.run(DECODER, **handle.features, points=scaled, kinds=np.array(kinds, np.int32))
        logits, ious = np.asarray(outputs["masks"]) + GENEROSITY, np.asarray(outputs["ious"])
        cues = shape_cues(logits, ious, handle.cell(prompt.include[0]) if prompt.include else (0, 0))
        cues["disobeyed"] = np.zeros(4, np.float32)
        for (x, y), sign in _signed_cells(handle, prompt):
            cues["disobeyed"] += sign * logits[:, y, x] <= 0
        if evidence is not None:
            cues |= evidence_cues(logits > 0, evidence, handle.cell(prompt.include[0]))
        return Offer(prompt, logits, cues)

    def instance(self, handle: Handle, prompt: Prompt, chances: Floats, score: float) -> Instance | None:
        """A soft mask on the grid, tidied and at the image's size."""
        logits = _tidy(chances, handle, prompt)
        x, y, width, height = cv2.boundingRect((logits > 0).view(np.uint8))
        reach = Box(*handle.pixel((x - 1, y - 1)), *handle.pixel((x + width, y + height))).grown(1, 1) & handle.image
        scores = Scores(np.stack([np.zeros_like(logits), logits]), (OTHERS, 0), handle.image)
        mask = self.backend.partition(scores, Mask.full(reach)).get(0)
        return Instance(mask, score) if mask else None


def _signed_cells(handle: Handle, prompt: Prompt) -> list[tuple[Point, int]]:
    return [
        (handle.cell(point), sign) for points, sign in ((prompt.include, 1), (prompt.exclude, -1)) for point in points
    ]


def _tidy(chances: Floats, handle: Handle, prompt: Prompt) -> Floats:
    """Clear specks and pinholes, and see that the user's points are obeyed."""
    # Closing fills pinholes, and the chequerboard that SAM's upsampling leaves where it is unsure over a patch.
    closed = cv2.morphologyEx(chances, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    logits: Array = SHARE_TO_LOGIT * (cv2.GaussianBlur(closed, (3, 3), 0) - LIKELY)
    cells = _signed_cells(handle, prompt)
    count, pieces = cv2.connectedComponents((logits > 0).view(np.uint8))
    if count > 2:
        sizes = np.bincount(pieces[pieces > 0])
        small = sizes < SPECK * sizes.sum()
        small[[0, *(pieces[y, x] for (x, y), _ in cells)]] = False
        logits[small.take(pieces)] = -1
    for (x, y), sign in reversed(cells):  # points on the object come last, and win a cell that both kinds touch
        near = logits[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2]  # all the cells that the pixel is read from
        near[:] = sign * np.maximum(sign * near, 0.1)
    return logits


FAMILY = Sam2
