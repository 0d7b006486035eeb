"""What the graphs of the trained networks have in common."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from virreq_export.photos import parity_photos
from virreq_export.sources import Derive, GraphSource
from virreq_sdk.arrays import Floats, Pixels
from virreq_sdk.bundle import ShapeRange
from virreq_sdk.sizing import MIN_SIDE, SIDE_MULTIPLE, Sizing
from virreq_sdk.texts import unit
from virreq_training.condinst import CondInst
from virreq_training.segformer import SegFormer
from virreq_training.text import TEXT_WIDTH

TRACED_SIZE = 288, 160  # no level is one cell wide or square, which tracing would take for a rule


def as_batch(pixels: Tensor) -> Tensor:
    """(height, width, 3) uint8 to a network's input."""
    return pixels.float()[None].permute(0, 3, 1, 2)


def image_graph(
    name: str,
    module: nn.Module,
    outputs: Sequence[str],
    *,
    samples: Sequence[Pixels],
    calibration: Sequence[Pixels],
    sizing: Sizing,
    variants: Mapping[str, Derive],
    max_side: int | None = None,
    reference: Callable[[Tensor], Sequence[Tensor]] | None = None,
) -> GraphSource:
    sides = (side + -side % SIDE_MULTIPLE for side in (sizing.short_side, sizing.long_side))
    short, long = (min(side, max_side or side) for side in sides)
    most = max(long, MIN_SIDE + SIDE_MULTIPLE)  # equal bounds would fix the size
    shapes = ShapeRange(min=(MIN_SIDE, MIN_SIDE, 3), usual=(min(short, long), long, 3), max=(most, most, 3))
    return GraphSource(
        name=name,
        module=module,
        inputs={"pixels": shapes},
        outputs=outputs,
        samples=[{"pixels": pixels} for pixels in (parity_photos()[0].resized(TRACED_SIZE), *samples)],
        variants=variants,
        calibration=[{"pixels": pixels} for pixels in calibration],
        reference=reference,
    )


class _Queries(nn.Module):
    def __init__(self, network: SegFormer | CondInst) -> None:
        super().__init__()
        self.network = network

    def forward(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        queries = self.network.queries(embeddings)
        return queries if isinstance(queries, tuple) else (queries,)


def query_graph(name: str, network: SegFormer | CondInst, outputs: Sequence[str], most: int) -> GraphSource:
    """Text embeddings to queries. It is too small to gain from a lower precision."""
    return GraphSource(
        name=name,
        module=_Queries(network),
        inputs={"embeddings": ShapeRange(min=(1, TEXT_WIDTH), usual=(8, TEXT_WIDTH), max=(most, TEXT_WIDTH))},
        outputs=outputs,
        samples=[{"embeddings": unit_vectors(count, TEXT_WIDTH)} for count in (3, 1)],
    )


def unit_vectors(count: int, width: int) -> Floats:
    return unit(np.random.default_rng(count).standard_normal((count, width), np.float32))
