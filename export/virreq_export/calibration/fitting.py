"""Fitting a `Formula` to examples."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from virreq_sdk.arrays import Floats
from virreq_sdk.models.formula import Cues, Formula

STEPS, BATCH = 2500, 2048
Loss = Callable[[Tensor, Tensor], Tensor]  # from outputs and targets, to a loss for each example


def table(cues: Cues, names: Sequence[str]) -> Floats:
    """Those cues side by side, on a new last axis."""
    return np.stack(np.broadcast_arrays(*(cues[name] for name in names)), axis=-1, dtype=np.float32)


def log_odds(outputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")


def choice(outputs: Tensor, targets: Tensor) -> Tensor:
    """An example is a row of options, and its target each option's share. NaN fills up short rows."""
    real = ~targets.isnan()
    return -(outputs.masked_fill(~real, -1e4).log_softmax(1) * targets.nan_to_num()).sum(1)


def fit(
    names: Sequence[str],
    inputs: Floats,
    targets: Floats,
    weights: Floats,
    loss: Loss,
    hidden: int = 0,
    decay: float = 3e-3,
) -> Formula:
    """`inputs` is (examples, ..., cues). `hidden` rectified terms are held back by `decay`."""
    torch.manual_seed(0)
    x, y, chances = (torch.tensor(each, dtype=torch.float32) for each in (inputs, targets, weights))
    mean, deviation = x.flatten(0, -2).mean(0), x.flatten(0, -2).std(0)
    x = (x - mean) / deviation
    terms, mixing = nn.Linear(len(names), 1 + hidden), nn.Parameter(0.2 * torch.randn(hidden))
    optimiser = torch.optim.Adam([*terms.parameters(), mixing], 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    batch = max(256, BATCH // y[0].numel())
    for rows in torch.multinomial(chances, STEPS * batch, replacement=True).view(STEPS, batch):
        values = terms(x[rows])
        squares = terms.weight.square().sum(1)
        penalty = decay * (squares[0] / 10 + squares[1:].sum() + mixing.square().sum()) / 2
        optimiser.zero_grad()
        (loss(values[..., 0] + values[..., 1:].relu() @ mixing, y[rows]).mean() + penalty).backward()
        optimiser.step()
        schedule.step()

    with torch.no_grad():
        slopes = terms.weight / deviation
        raw = torch.cat([slopes, (terms.bias - slopes @ mean)[:, None]], 1)
        rectified = raw[1:] * mixing.abs()[:, None]
    return Formula(
        cues=list(names),
        linear=_rounded(raw[0]),
        added=[_rounded(term) for term in rectified[mixing > 0.01]],
        subtracted=[_rounded(term) for term in rectified[mixing < -0.01]],
    )


def shifted(formula: Formula, amount: float) -> Formula:
    *weights, bias = formula.linear
    linear = [*weights, round(bias + amount, 4)]
    return Formula(cues=formula.cues, linear=linear, added=formula.added, subtracted=formula.subtracted)


def _rounded(term: Tensor) -> list[float]:
    return [round(value, 4) for value in term.tolist()]
