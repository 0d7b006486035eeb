"""True against predicted segments of one class under one parent."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from virreq_sdk.masks import Mask
from virreq_sdk.metrics.segments import Segment


@dataclass(frozen=True, eq=False)
class Pair:
    truth: Segment
    guess: Segment
    shared: int  # pixels
    iou: float  # without the guess's pixels on void


@dataclass(frozen=True)
class Tally:
    """What panoptic quality and its relatives are made of. Tallies of several images add up."""

    quality: float = 0  # summed over the matches
    matched: int = 0
    false: int = 0
    missed: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def value(self) -> float | None:
        weight = self.matched + (self.false + self.missed) / 2
        return self.quality / weight if weight else None


class Comparison:
    def __init__(self, truth: Segment, guess: Segment, label: str, void_above: Sequence[Mask] = ()) -> None:
        self.parent, self.label = truth, label
        self.truths = truth.children.get(label, [])
        self.guesses = guess.children.get(label, [])
        self.void = [mask for mask in (*void_above, truth.void(label)) if mask] if self.guesses else []  # disjoint
        self.on_void = {each: sum(each.mask.overlap(mask) for mask in self.void) for each in self.guesses}
        self.pairs: list[Pair] = []
        for true in self.truths:
            x0, y0, x1, y1 = true.mask.box
            for each in self.guesses:
                left, top, right, bottom = each.mask.box
                if left < x1 and x0 < right and top < y1 and y0 < bottom and (shared := true.mask.overlap(each.mask)):
                    union = true.mask.area + each.mask.area - shared - self.on_void[each]
                    self.pairs.append(Pair(true, each, shared, shared / max(union, shared)))

    @cached_property
    def crowd(self) -> Mask:
        return self.parent.crowd(self.label)

    def ignored_share(self, guess: Segment, crowd: Mask | None = None) -> float:
        """How much of a guess lies on void or on a crowd of its class."""
        return (self.on_void[guess] + guess.mask.overlap(self.crowd if crowd is None else crowd)) / guess.mask.area

    def tally(
        self,
        passed: Iterable[tuple[float, Pair]],
        quality: Callable[[Pair], float],
        truths: int | None = None,
        crowd: Mask | None = None,
    ) -> Tally:
        """Match the pairs that passed a gate one to one, the best gate value first."""
        taken: set[Segment] = set()
        total = 0.0
        for _, pair in sorted(passed, key=lambda gated: -gated[0]):
            if pair.truth not in taken and pair.guess not in taken:
                taken |= {pair.truth, pair.guess}
                total += quality(pair)
        false = sum(each not in taken and self.ignored_share(each, crowd) <= 0.5 for each in self.guesses)
        matched = len(taken) // 2
        return Tally(total, matched, false, (len(self.truths) if truths is None else truths) - matched)


def compare(truth: Segment, guess: Segment, void_above: Sequence[Mask] = ()) -> list[Comparison]:
    """One comparison for each class that either side has under these two."""
    return [Comparison(truth, guess, label, void_above) for label in truth.children | guess.children]


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are defined."""
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
