"""Holds the kernels to the NumPy code: on a tiny case whenever they load, and on any other for tests and benchmarks."""

from collections.abc import Sequence

import numpy as np

from virreq_sdk.arrays import Floats
from virreq_sdk.cuda import partition as cuda_partition
from virreq_sdk.cuda.device import Gpu
from virreq_sdk.cuda.probe_loop import CudaProbeLoop
from virreq_sdk.errors import DeviceError
from virreq_sdk.geometry import Box, Size
from virreq_sdk.masks import Mask
from virreq_sdk.partition import OTHERS, Scores, partition
from virreq_sdk.probe_loop import (
    CONTROLLER_PARTS,
    MASK_CHANNELS,
    Heads,
    NumpyProbeLoop,
    Picks,
    ProbeLoop,
    Probes,
    Queries,
    level_shapes,
)

STRAY_SHARE = 1e-4  # sums in another order may flip a pixel whose logit is all but 0


def check_kernels(gpu: Gpu) -> None:
    random = np.random.default_rng(0)
    heads, queries, probes = random_case(random, size=(70, 60), image=(75, 50), channels=40, queries=2, probes=24)
    scores = Scores(random.standard_normal((3, 4, 5), np.float32), (1, OTHERS, 0), Box(3, 2, 45, 25))
    within = Mask.of(random.random((20, 37)) < 0.8, 5, 3)
    faults = loop_faults(CudaProbeLoop(gpu, heads), NumpyProbeLoop(heads), queries, probes)
    if faults := faults + partition_faults(gpu, scores, within):
        raise DeviceError(
            f"the CUDA kernels disagree with NumPy on the {gpu.name} ({', '.join(faults)}): "
            "use device='cpu', and report this"
        )


def random_case(
    random: np.random.Generator, size: Size, image: Size, channels: int, queries: int, probes: int
) -> tuple[Heads, Queries, Probes]:
    def noise(*shape: int) -> Floats:
        return random.standard_normal(shape, np.float32)

    shapes = level_shapes(size)
    cells = int(shapes.prod(axis=1).sum())
    outputs = noise(cells, channels), 3 + np.abs(noise(cells, 4)), noise(cells), noise(cells, sum(CONTROLLER_PARTS))
    return (
        Heads(*outputs, noise(MASK_CHANNELS, *shapes[0]), size, image),
        Queries(noise(queries, channels) / channels**0.5, noise(queries) - 1),
        Probes(random.integers(image, size=(probes, 2)), random.integers(queries, size=probes)),
    )


def loop_faults(loop: ProbeLoop, reference: ProbeLoop, queries: Queries, probes: Probes) -> list[str]:
    """The steps on which two probe loops differ."""
    found, expected = loop.discover(queries, probes), reference.discover(queries, probes)
    agreements = {
        "picks": _same_picks(loop.pick(queries, probes), reference.pick(queries, probes)),
        # Scores that differ only by rounding may swap places.
        "instances": _same_picks(_by_cell(found), _by_cell(expected)) and (np.diff(found.scores) <= 0).all(),
        "masks": same_masks(loop.masks(expected.cells), reference.masks(expected.cells)),
    }
    return [step for step, agrees in agreements.items() if not agrees]


def partition_faults(gpu: Gpu, scores: Scores, within: Mask) -> list[str]:
    found, expected = cuda_partition.partition(gpu, scores, within), partition(scores, within)
    agrees = list(found) == list(expected) and same_masks(list(found.values()), list(expected.values()))
    return [] if agrees else ["regions"]


def same_masks(found: Sequence[Mask], expected: Sequence[Mask]) -> bool:
    return len(found) == len(expected) and all(
        one.area == Mask.of(one.pixels()).area
        and one.area + other.area - 2 * one.overlap(other) <= 1 + STRAY_SHARE * other.area
        for one, other in zip(found, expected, strict=True)
    )


def _same_picks(found: Picks, expected: Picks) -> bool:
    alike = np.array_equal(found.cells, expected.cells) and np.array_equal(found.queries, expected.queries)
    return alike and np.allclose(found.scores, expected.scores, atol=1e-5)


def _by_cell(picks: Picks) -> Picks:
    order = np.lexsort((picks.cells, picks.queries))
    return Picks(picks.cells[order], picks.queries[order], picks.scores[order])
