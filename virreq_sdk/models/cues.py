"""What is known of a label at each cell, in terms that do not depend on which label it is.

A cosine alone says little: some words are close to everything, and some cells to every word. So most cues compare a
label with a fixed list of rival words, or with the rest of the image.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from virreq_sdk.arrays import Floats, Ints
from virreq_sdk.labels import Label
from virreq_sdk.models.features import Features
from virreq_sdk.models.formula import softmax
from virreq_sdk.texts import unit

SCALE = 100  # from cosines to logits
SAME_MEANING = 0.45  # a rival this close to a label is no evidence against it


@dataclass(frozen=True)
class Queries:
    """The text vectors of some labels. A label with synonyms has several, and the best one counts."""

    vectors: Floats  # (wordings, width)
    starts: Ints  # each label's first row

    def best(self, others: Floats) -> Floats:
        """Each label's highest product with each of some (n, width) vectors: (labels, n)."""
        products = self.vectors @ others.T
        return products if len(self.starts) == len(products) else np.maximum.reduceat(products, self.starts)


class _Rivalry:
    """From the rivals' (rivals, cells) logits."""

    def __init__(self, logits: Floats) -> None:
        self.typical, self.top = logits.mean(axis=0, keepdims=True), logits.max(axis=0, keepdims=True)
        self.odds = np.exp(logits - self.top)
        self.shares = self.odds / self.odds.sum(axis=0)

    def among(self, chosen: Floats) -> Floats:
        """A soft maximum of the logits of the rivals that each row marks with 1."""
        maxima: Floats = self.top + np.log(chosen @ self.odds[: chosen.shape[1]] + 1e-9)
        return maxima


class Context:
    """A node's cells, and how they answer to the rival words. The first `backgrounds` rivals name surroundings."""

    def __init__(self, features: Features, inside: Floats, rivals: Floats, backgrounds: int, thing: Floats) -> None:
        """`inside` is the share of each cell that the node covers, and `thing` a direction in DINOv2's space."""
        self.features, self.rivals, self.backgrounds = features, rivals, backgrounds
        self.weights = inside / inside.sum()
        self.outside = np.where(inside >= 0.5 * inside.max(), 0, -1e3).astype(np.float32)  # added, it hides a cell
        self.centre = rivals.mean(axis=0)
        self.sharp, self.smooth = (_Rivalry(SCALE * rivals @ cells.T) for cells in (features.sharp, features.smooth))
        self.thingness = features.dino @ thing
        self.presences: dict[Label, Floats] = {}  # of recent labels

    def cues(self, queries: Queries) -> dict[str, Floats]:
        """Arrays of shape (labels, cells), (labels, 1) or (1, cells)."""
        features, rivalry, split = self.features, self.sharp, self.backgrounds
        logit, smooth = (SCALE * queries.best(cells) for cells in (features.sharp, features.smooth))
        meaning = Queries(unit(queries.vectors - self.centre), queries.starts).best(unit(self.rivals - self.centre))
        related, unrelated = np.maximum(meaning, 0), (meaning < SAME_MEANING).astype(np.float32)
        maps = {
            "margin": logit - rivalry.typical,
            "lead": logit - rivalry.among(unrelated),
            "smooth_lead": smooth - self.smooth.among(unrelated),
            "foreground": logit - rivalry.among(unrelated[:, :split]),
            # How near in meaning the rivals that a cell prefers are. This finds "animal" where "dog" wins.
            "kin": related @ rivalry.shares,
        }
        margin, lead = maps["margin"], maps["lead"]
        peaks = {f"{name}_peak": self.peak(each) for name, each in maps.items()}
        whole, whole_rivals = SCALE * queries.best(features.whole[None]), SCALE * self.rivals @ features.whole
        centred, best_cells = margin - self.mean(margin), softmax(lead + self.outside)
        own_thingness = best_cells @ self.thingness[:, None]
        return {
            **maps,
            **peaks,
            "margin_mean": self.mean(margin),
            "margin_standardised": centred / np.sqrt(self.mean(centred**2) + 1e-4),
            "smooth": smooth - rivalry.typical,
            "centred": logit - self.mean(logit),
            "lead_drop": lead - peaks["lead_peak"],
            "like_margin": self._likeness(softmax(2 * margin + self.outside)),
            "like_lead": self._likeness(best_cells),
            "clarity": rivalry.top - rivalry.typical,
            "background": rivalry.shares[:split].sum(axis=0, keepdims=True),
            "thingness": self.thingness[None],
            "own_thingness": own_thingness,
            "thingness_gap": np.abs(self.thingness - own_thingness),
            "whole": whole - whole_rivals.mean(),
            "whole_lead": whole - np.sort(whole_rivals)[-5:].mean(),
            "whole_kin": related @ softmax(whole_rivals)[:, None],
            "commonness": SCALE * queries.best(self.centre[None]),
            "nearest": meaning.max(axis=1, keepdims=True),
            "stuffness": (meaning[:, :split].max(axis=1) - meaning[:, split:].max(axis=1))[:, None],
        }

    def peak(self, maps: Floats) -> Floats:
        peaks: Floats = (maps + self.outside).max(axis=1, keepdims=True)
        return peaks

    def mean(self, maps: Floats) -> Floats:
        means: Floats = maps @ self.weights[:, None]
        return means

    def _likeness(self, best_cells: Floats) -> Floats:
        """How much each cell looks, to DINOv2, like a weighted mean of some."""
        return unit(best_cells @ self._looks + 1e-9) @ self._looks.T

    @cached_property
    def _looks(self) -> Floats:
        return unit(self.features.dino - self.weights @ self.features.dino + 1e-6)
