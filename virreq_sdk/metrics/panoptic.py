"""PQ, PartPQ and HPQ of one class in one image. docs/evaluation.md has the rules."""

from typing import Literal

from virreq_sdk.formats.annotations import merged
from virreq_sdk.masks import EMPTY, Mask
from virreq_sdk.metrics.matching import Comparison, Pair, Tally, compare, mean

Gate = Literal["mask", "score"]


def pq(comparison: Comparison) -> Tally:
    return comparison.tally(((pair.iou, pair) for pair in comparison.pairs if pair.iou > 0.5), lambda pair: pair.iou)


def hpq(comparison: Comparison, gate: Gate) -> Tally:
    """A pair matches if its mask IoU, or with the score gate its own HPQ, is at least one half."""

    def quality(pair: Pair) -> float:
        if not pair.truth.children:
            return pair.iou
        void = [mask for mask in comparison.void if mask.pixels(pair.guess.reach).any()]  # mostly there is none near
        return mean(hpq(parts, gate).value for parts in compare(pair.truth, pair.guess, void)) or 0

    if gate == "mask":
        return comparison.tally(((pair.iou, pair) for pair in comparison.pairs if pair.iou >= 0.5), quality)
    scores = {pair: quality(pair) for pair in comparison.pairs}
    return comparison.tally(((score, pair) for pair, score in scores.items() if score >= 0.5), scores.__getitem__)


def part_pq(comparison: Comparison) -> Tally:
    """Matches as PQ does, and scores a match by its parts. A true instance without a labelled part is a crowd."""
    scene = comparison.parent
    labels = scene.vocabulary.children.get((comparison.label,))
    if not labels:
        return pq(comparison)
    scored = [each for each in comparison.truths if any(label in each.members for label in labels)]
    crowd = comparison.crowd
    if bare := [each.mask for each in comparison.truths if each not in scored]:
        crowd = merged([crowd, *bare]) - merged([each.mask for each in scored])
    passed = [(pair.iou, pair) for pair in comparison.pairs if pair.iou > 0.5 and pair.truth in scored]
    ignored = [*comparison.void, crowd]
    return comparison.tally(passed, lambda pair: _part_iou(pair, labels, ignored, scene.mask.area), len(scored), crowd)


def _part_iou(pair: Pair, labels: tuple[str, ...], ignored: list[Mask], image_area: int) -> float:
    """The mean IoU of the parts and of the background, which is the rest of the whole image."""
    truth, guess = pair.truth, pair.guess
    unlabelled = next(filter(None, map(truth.void, labels)), EMPTY)

    def kept_area(mask: Mask, dropped: list[Mask]) -> int:
        return mask.area - sum(mask.overlap(each) for each in dropped)

    ious = []
    for label in labels:
        true, guessed = (merged([node.shape for node in side.members.get(label, [])]) for side in (truth, guess))
        shared = true.overlap(guessed)
        if union := true.area + max(kept_area(guessed, [*ignored, unlabelled]), shared) - shared:
            ious.append(shared / union)
    outside = image_area - sum(each.area for each in ignored) - truth.mask.area
    wrongly_in = kept_area(guess.mask, ignored) - pair.shared
    wrongly_out = kept_area(truth.mask - guess.mask, [unlabelled])
    if outside + wrongly_out > 0:
        ious.append((outside - wrongly_in) / (outside + wrongly_out))
    return sum(ious) / len(ious)
