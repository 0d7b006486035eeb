"""COCO's mask AP for one class."""

from array import array

import numpy as np

from virreq_sdk.metrics.matching import Comparison, Pair
from virreq_sdk.metrics.segments import Segment

THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
RECALLS = np.linspace(0, 1, 101)
MAX_GUESSES = 100  # for each image
FALSE, TRUE, IGNORED = range(3)


class AveragePrecision:
    """The guesses of all images are ranked together, so each leaves 18 bytes here: its score and its outcomes."""

    def __init__(self) -> None:
        self.truths = 0
        self.scores = array("d")
        self.outcomes = bytearray()  # for each guess, at each threshold

    def add(self, comparison: Comparison) -> None:
        self.truths += len(comparison.truths)
        options: dict[Segment, list[Pair]] = {}
        for pair in reversed(comparison.pairs):  # of two truths that fit equally, pycocotools takes the later
            options.setdefault(pair.guess, []).append(pair)
        taken: list[set[Segment]] = [set() for _ in THRESHOLDS]
        for guess in sorted(comparison.guesses, key=lambda guess: -guess.score)[:MAX_GUESSES]:
            pairs = sorted(options.get(guess, []), key=lambda pair: -pair.iou)
            ignored = comparison.ignored_share(guess)
            self.scores.append(guess.score)
            for threshold, used in zip(THRESHOLDS, taken, strict=True):
                if match := next((p.truth for p in pairs if p.iou >= threshold and p.truth not in used), None):
                    used.add(match)
                self.outcomes.append(TRUE if match else IGNORED if ignored >= threshold else FALSE)

    @property
    def value(self) -> float | None:
        if not self.truths:
            return None
        order = np.argsort(-np.array(self.scores), kind="stable")
        total = 0.0
        for outcomes in np.array(self.outcomes).reshape(-1, len(THRESHOLDS))[order].T:
            hits = np.cumsum(outcomes[outcomes != IGNORED] == TRUE)
            precision = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 at a recall that is never reached
            best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
            total += float(best_from_here[np.searchsorted(hits / self.truths, RECALLS)].mean())
        return total / len(THRESHOLDS)
