"""The default Type-I family: named patches, mixed by DINOv2's affinities, and judged against rival words.

"CLIP" stands for the model that embeds both patches and texts: SigLIP 2, or OpenAI's CLIP in a bundle of version 1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np

from virreq_sdk.arrays import Floats
from virreq_sdk.geometry import Box, Size
from virreq_sdk.images import Photo
from virreq_sdk.labels import Label, LabelPath
from virreq_sdk.models.base import Question, TypeI
from virreq_sdk.models.cues import Context
from virreq_sdk.models.edges import Guide
from virreq_sdk.models.features import Features
from virreq_sdk.models.formula import SHARE_TO_LOGIT, sigmoid, softmax
from virreq_sdk.models.words import Level, Settings, Words
from virreq_sdk.partition import OTHERS, Scores

GRAPH = "clip_dino.image"
CLIP_PATCH, DINO_PATCH = 16, 14
MIN_PATCHES, MAX_PATCHES = 4, 64  # CLIP's, along one side; a longer image is squeezed
# The passes that an effort averages, finest first: each a multiple of the tokens, and whether it is mirrored.
VIEWS = {"fast": [(0.45, False)], "balanced": [(1.0, False)], "best": [(2.0, False), (1.0, True)]}
GUIDE_PIXELS = 8  # along a cell's side
MIN_TOKENS, PIXELS_A_TOKEN = 110, 36  # a small window has too little detail to repay all the tokens
REMEMBERED = 256  # labels whose presence a scene keeps
BATCH = 64  # labels judged at once, which bounds memory
CONTRAST = 2.5  # edges are snapped on sharpened shares: on logits, a sure region would push into an unsure one
PARTS_DOUBT = 1.3  # a part's gate is its log-odds plus this: a user who names a part mostly knows that it is there
SURE = 3  # a label that is there, but peaks below this logit, is helped up


@dataclass
class Handle:
    window: Box
    cells: Size
    features: Features
    guide: Guide
    scene: Context | None = field(default=None, repr=False)
    teachable: Floats | None = field(default=None, repr=False)


class ClipDino(TypeI[Handle]):
    @cached_property
    def settings(self) -> Settings:
        return self.read_settings(Settings)

    @cached_property
    def words(self) -> Words:
        return Words(self.texts, self.settings)

    def window(self, image: Box, box: Box) -> Box:
        return box.grown(box.width // 12, box.height // 12) & image

    def encode(self, photo: Photo, window: Box, mirrored: bool = False) -> Handle:
        """With `mirrored`, the graph sees the mirror image, and its features are turned back."""
        level = self.settings.scene if window == photo.box else self.settings.parts
        tokens = min(level.tokens, max(MIN_TOKENS, window.area // PIXELS_A_TOKEN))
        grids = [patch_grid(window.size, round(tokens * factor)) for factor, _ in VIEWS[self.effort]]
        cells = self._cells(grids[0])
        # One pass over the photograph, which may be huge; the other sizes come from the result.
        source = Photo(photo.resized((cells[0] * DINO_PATCH, cells[1] * DINO_PATCH), window))
        views = [
            self._view(source, grid, mirrored != turned)
            for grid, (_, turned) in zip(grids, VIEWS[self.effort], strict=True)
        ]
        features = (
            views[0]
            if len(views) == 1
            else Features.blended(list(zip(views, map(self._cells, grids), strict=True)), cells)
        )
        guide = Guide(source.resized((cells[0] * GUIDE_PIXELS, cells[1] * GUIDE_PIXELS)), cells)
        return Handle(window, cells, features, guide)

    def _cells(self, grid: Size) -> Size:
        return round(grid[0] * self.settings.finer), round(grid[1] * self.settings.finer)

    def _view(self, source: Photo, grid: Size, mirrored: bool) -> Features:
        columns, rows = cells = self._cells(grid)
        clip = source.resized((grid[0] * CLIP_PATCH, grid[1] * CLIP_PATCH))
        dino = source.resized((columns * DINO_PATCH, rows * DINO_PATCH))
        if mirrored:
            clip, dino = (np.ascontiguousarray(pixels[:, ::-1]) for pixels in (clip, dino))
        outputs = self.backend.run(GRAPH, clip_pixels=clip, dino_pixels=dino)
        features = Features(**{name: np.asarray(output) for name, output in outputs.items()})
        return features.mirrored(cells) if mirrored else features

    def scores(self, handle: Handle, question: Question) -> Scores:
        shares = self._corrected(handle, question, self.text_shares(handle, question))
        shares = shares if question.path else handle.guide.level(shares)
        inside = self.context(handle, question).weights > 0
        first = int(not question.others)
        winners = first + np.unique(shares[first:, inside].argmax(axis=0))
        shares = np.maximum(shares[winners], 1e-6) ** CONTRAST
        # Parts often differ little in colour, and taught labels are already near their edges: a second pass blurs
        # them. At the best effort, SAM's masks do its work.
        taught = any(self.lessons.correction(question.path, label.name) for label in question.labels)
        passes = 1 if taught or question.path or self.effort == "best" else 2
        snapped = handle.guide.snap((shares / shares.sum(axis=0)).reshape(-1, *handle.cells[::-1]), passes)
        return Scores(
            SHARE_TO_LOGIT * snapped, tuple(row - 1 if row else OTHERS for row in winners.tolist()), handle.window
        )

    def evidence(self, handle: Handle, question: Question) -> Scores:
        context = self.context(handle, question)
        known = context.presences  # a click mostly names a label that was just asked for
        if all(label in known for label in question.labels):
            maps = np.stack([known[label] for label in question.labels])
        else:
            maps = np.concatenate([cues["presence"] for cues in self.judge(context, question)])
        for index, label in enumerate(question.labels):
            if self.lessons.correction(question.path, label.name):
                alone = replace(question, labels=[label])
                share = np.clip(self._corrected(handle, alone, self.text_shares(handle, alone))[1], 0.01, 0.99)
                maps[index] = np.log(share / (1 - share))
        return Scores(maps.reshape(-1, *handle.cells[::-1]), tuple(range(len(maps))), handle.window)

    def text_shares(self, handle: Handle, question: Question) -> Floats:
        """(1 + labels, cells): how each cell is shared out among "others" and the labels, by their words alone."""
        context, level = self.context(handle, question), self.level(question.path)
        ranking = level.rank if question.others else level.cover
        judged = [(cues["presence"], cues["gate"], ranking(cues)) for cues in self.judge(context, question)]
        presence, gate, rank = map(np.concatenate, zip(*judged, strict=True))
        newest_first = dict(zip(question.labels, presence, strict=True)) | context.presences
        context.presences = dict(islice(newest_first.items(), REMEMBERED))
        logits = np.full((1 + len(rank), rank.shape[1]), -np.inf, np.float32)
        if not question.others:
            logits[1:] = rank
            return softmax(logits, axis=0)

        # The rank picks one of the labels that are there, and their presence weighs it against "others".
        labels = np.flatnonzero(gate > 0)
        presence, rank = presence[labels], rank[labels]
        lift = np.maximum(SURE - context.peak(presence), 0) / (1 + len(labels))
        if question.path:
            # A part's presence says where it would be, not whether it is there, so a doubtful one is held back.
            chance = sigmoid(gate[labels] - PARTS_DOUBT)
            odds, rank = np.exp(presence + lift * chance) * chance**0.7, rank + np.log(chance)
            # Parts blend into each other, and the more are named, the less of an object is left.
            logits[0] = -np.log(odds.sum(axis=0) * max(1, len(labels) / 2) + 1e-12)
        else:
            logits[0] = -(presence + lift).max(axis=0, initial=-30)
        logits[1 + labels] = rank - rank.max(axis=0, initial=-np.inf)
        return softmax(logits, axis=0)

    def teachable(self, handle: Handle) -> Floats:
        if len(self.settings.typical) != len(handle.features.whole):
            raise self.backend.bundle.damaged(f"settings of {self.entry.family}: typical has the wrong length")
        if handle.teachable is None:
            handle.teachable = handle.features.teachable(handle.cells, np.array(self.settings.typical, np.float32))
        return handle.teachable

    def _corrected(self, handle: Handle, question: Question, shares: Floats) -> Floats:
        """Taught labels take what their lessons give them. The others, and "others", divide the rest as before."""
        lessons = (self.lessons.correction(question.path, label.name) for label in question.labels)
        if not (taught := {row: lesson for row, lesson in enumerate(lessons, 1) if lesson}):
            return shares
        rows, (weights, trust) = list(taught), map(np.array, zip(*taught.values(), strict=True))
        claimed = np.maximum(trust[:, None].astype(np.float32) * shares[rows] + weights @ self.teachable(handle).T, 0)
        shares[rows] = 0
        # Without "others" to take its part of the rest, a lone untaught label would get it all, even an absent one.
        shares *= np.maximum(1 - claimed.sum(axis=0), 0) / (shares.sum(axis=0) if question.others else 1)
        shares[rows] = claimed
        return shares

    def prompts(self, label: Label, path: LabelPath) -> list[str]:
        return self.words.prompts(label, path)

    def level(self, path: LabelPath) -> Level:
        return self.settings.parts if path else self.settings.scene

    def context(self, handle: Handle, question: Question) -> Context:
        if handle.scene and not question.path:
            return handle.scene
        # Even a mask too thin to cover a visible share of any cell has to be answered.
        inside = question.within.coverage(handle.window, handle.cells).ravel()
        inside = inside if inside.any() else np.ones_like(inside)
        level, rivals = self.level(question.path), self.words.rivals(question.path)
        thing = np.array(self.settings.thing, np.float32)
        context = Context(handle.features, inside, rivals, len(level.backgrounds), thing)
        if not question.path:
            handle.scene = context
        return context

    def judge(self, context: Context, question: Question) -> Iterator[dict[str, Floats]]:
        """The cues of each batch of labels, with "presence" and "gate" added."""
        level, path = self.level(question.path), question.path
        for start in range(0, len(question.labels), BATCH):
            labels = question.labels[start : start + BATCH]
            cues = context.cues(self.words.queries(labels, path))
            if path:
                cues |= self._part_cues(context, labels, path[-1])
            cues["presence"] = level.presence(cues)
            cues["presence_peak"] = context.peak(cues["presence"])
            yield cues | {"gate": level.gate(cues)}

    def _part_cues(self, context: Context, labels: Sequence[Label], parent: str) -> dict[str, Floats]:
        """CLIP sees a dog in "wheel of a dog", so whether a part is there at all is asked of its bare name."""
        names = self.words.bare_parts(labels)
        bare, belonging = names.best(context.features.sharp), names.best(self.words.bare_parent(parent))
        return {"bare": bare - context.mean(bare), "bare_peak": context.peak(bare), "belonging": belonging}


def patch_grid(size: Size, tokens: int) -> Size:
    """About that many patches, as square as the bounds on each side allow."""
    long = min(MAX_PATCHES, round((tokens * max(size) / min(size)) ** 0.5))
    short = max(MIN_PATCHES, round(tokens / long))
    return (long, short) if size[0] >= size[1] else (short, long)


FAMILY = ClipDino
