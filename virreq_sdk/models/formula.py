"""A small fitted function of named cues. The default families' constants have this form."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from pydantic import BaseModel, model_validator

from virreq_sdk.arrays import Floats
from virreq_sdk.errors import BundleError

SHARE_TO_LOGIT = 4  # the inverse of the sigmoid's slope at even odds

Cues = Mapping[str, Floats]  # arrays that broadcast against each other


class Formula(BaseModel, allow_inf_nan=False):
    """A linear term in the cues, plus any number of rectified ones. A term is a weight for each cue, then a bias."""

    cues: list[str]
    linear: list[float]
    added: list[list[float]] = []
    subtracted: list[list[float]] = []

    @model_validator(mode="after")
    def _check_lengths(self) -> "Formula":
        if any(len(term) != len(self.cues) + 1 for term in (self.linear, *self.added, *self.subtracted)):
            raise ValueError("a term needs a weight for each cue, and a bias")
        return self

    @cached_property
    def _terms(self) -> Floats:
        return np.array([self.linear, *self.added, *self.subtracted], np.float32)

    def __call__(self, cues: Cues) -> Floats:
        if unknown := [name for name in self.cues if name not in cues]:
            raise BundleError(f"the bundle's settings name an unknown cue, {unknown[0]!r}: export the bundle again")
        inputs = np.stack(np.broadcast_arrays(*(cues[name] for name in self.cues), 1), dtype=np.float32)
        terms = np.tensordot(self._terms, inputs, 1)
        rectified, split = np.maximum(terms[1:], 0), len(self.added)
        result: Floats = terms[0] + rectified[:split].sum(axis=0) - rectified[split:].sum(axis=0)
        return result


def sigmoid(logits: Floats) -> Floats:
    probabilities: Floats = 0.5 + 0.5 * np.tanh(0.5 * logits)
    return probabilities


def softmax(logits: Floats, axis: int = -1) -> Floats:
    odds = np.exp(np.maximum(logits - logits.max(axis, keepdims=True), -30))  # denormal numbers are slow
    shares: Floats = odds / odds.sum(axis, keepdims=True)
    return shares
