"""What is known of a label at each cell, in terms that do not depend on which label it is.

A cosine alone says little: some words are close to everything, and some cells to every word. So most cues compare a
label with a fixed list of rival words, or with the rest of the image.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from virreq_sdk.arrays import Floats, Ints
from virreq_sdk.texts import unit

SCALE = 100  # CLIP's own, from cosines to logits
SAME_MEANING = 0.45  # a rival this close to a label is no evidence against it


@dataclass(frozen=True)
class Features:
    """Unit vectors for the cells of a window, row by row."""

    sharp: Floats  # (cells, 512) CLIP, averaged over the cells that DINOv2 finds very alike
    smooth: Floats  # (cells, 512) the same over a wider circle
    dino: Floats  # (cells, 384)
    whole: Floats  # (512,) CLIP's embedding of the whole window


@dataclass(frozen=True)
class Queries:
    """The text vectors of some labels. A label with synonyms has several, and the best one counts."""

    vectors: Floats  # (wordings, 512)
    starts: Ints  # each label's first row

    def best(self, others: Floats) -> Floats:
        """Each label's highest product with each of some (n, 512) vectors: (labels, n)."""
        products = self.vectors @ others.T
        return products if len(self.starts) == len(products) else np.maximum.reduceat(products, self.starts)


class Context:
    """A node's cells, and how they answer to the rival words. The first `backgrounds` rivals name surroundings."""

    def __init__(self, features: Features, inside: Floats, rivals: Floats, backgrounds: int) -> None:
        self.features, self.rivals, self.backgrounds = features, rivals, backgrounds
        self.weights = inside / inside.sum()
        self.outside = np.where(inside >= 0.5 * inside.max(), 0, -1e3).astype(np.float32)  # added, it hides a cell
        self.centre = rivals.mean(axis=0)
        self.logits = SCALE * rivals @ features.sharp.T  # (rivals, cells)
        self.typical, self.top = self.logits.mean(axis=0), self.logits.max(axis=0)
        self.odds = np.exp(self.logits - self.top)

    def cues(self, queries: Queries) -> dict[str, Floats]:
        """Arrays of shape (labels, cells), (labels, 1) or (cells,)."""
        features = self.features
        logit = SCALE * queries.best(features.sharp)
        margin = logit - self.typical
        smooth = SCALE * queries.best(features.smooth) - self.typical
        meaning = Queries(unit(queries.vectors - self.centre), queries.starts).best(unit(self.rivals - self.centre))
        lead = logit - self.top - np.log((meaning < SAME_MEANING).astype(np.float32) @ self.odds + 1e-9)
        # How near in meaning the rivals that a cell prefers are. This finds "animal" where "dog" wins.
        kin = np.maximum(meaning, 0) @ self.odds / self.odds.sum(axis=0)
        foreground = logit - self.logits[: self.backgrounds].max(axis=0)
        whole, whole_rivals = SCALE * queries.best(features.whole[None]), SCALE * self.rivals @ features.whole
        centred = margin - self._mean(margin)
        return {
            "margin": margin,
            "margin_peak": self.peak(margin),
            "margin_mean": self._mean(margin),
            "margin_standardised": centred / np.sqrt(self._mean(centred**2) + 1e-4),
            "smooth": smooth,
            "smooth_mean": self._mean(smooth),
            "centred": logit - self._mean(logit),
            "lead": lead,
            "lead_peak": self.peak(lead),
            "lead_drop": lead - self.peak(lead),
            "kin": kin,
            "kin_peak": self.peak(kin),
            "foreground": foreground,
            "foreground_peak": self.peak(foreground),
            "like_margin": self._likeness(2 * margin),
            "like_lead": self._likeness(lead),
            "clarity": self.top - self.typical,
            "whole": whole - whole_rivals.mean(),
            "whole_lead": whole - np.sort(whole_rivals)[-5:].mean(),
            "whole_kin": np.maximum(meaning, 0) @ _softmax(whole_rivals)[:, None],
            "commonness": SCALE * queries.best(self.centre[None]),
            "nearest": meaning.max(axis=1, keepdims=True),
        }

    def peak(self, maps: Floats) -> Floats:
        peaks: Floats = (maps + self.outside).max(axis=1, keepdims=True)
        return peaks

    def _mean(self, maps: Floats) -> Floats:
        return maps @ self.weights[:, None]

    def _likeness(self, maps: Floats) -> Floats:
        """How much each cell looks, to DINOv2, like the cells where a map is highest."""
        return unit(_softmax(maps + self.outside) @ self._looks) @ self._looks.T

    @cached_property
    def _looks(self) -> Floats:
        return unit(self.features.dino - self.weights @ self.features.dino + 1e-6)


def _softmax(logits: Floats) -> Floats:
    odds = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -30))  # denormal numbers are slow
    shares: Floats = odds / odds.sum(axis=-1, keepdims=True)
    return shares
