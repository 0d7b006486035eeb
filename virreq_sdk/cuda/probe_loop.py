"""The launcher of probe_loop.cu and mask_head.cu."""

from typing import NamedTuple

import numpy as np

from virreq_sdk.arrays import Array, Ints
from virreq_sdk.cuda.compiler import NMS_THREADS, THREADS, WARP
from virreq_sdk.cuda.device import DeviceTensor, Gpu, Work, blocks
from virreq_sdk.cuda.masks import fetch_masks, new_extents, tap_table
from virreq_sdk.errors import InputError
from virreq_sdk.masks import Mask
from virreq_sdk.probe_loop import (
    CONTROLLER_PARTS,
    MASK_CHANNELS,
    MAX_CANDIDATES,
    MAX_INSTANCES,
    Heads,
    Picks,
    Probes,
    Queries,
    mask_taps,
)

PICK = np.dtype([("cell", np.int32), ("query", np.int32), ("score", np.float32)])
CANDIDATE_BYTES = PICK.itemsize + 16
WARPS = THREADS // WARP
TILE = (WARP - 1, WARPS - 1)  # the mask cells that one block owns, across and down
MASK_BATCH = 128  # bitmaps on the device at a time: 16 bytes a pixel


class DeviceProbes(NamedTuple):
    probes: DeviceTensor  # (n, 3) x, y and query
    vectors: DeviceTensor
    biases: DeviceTensor


class DeviceMasks(NamedTuple):
    """Masks that last as long as their `Work`."""

    extents: DeviceTensor
    bitmaps: int


class CudaProbeLoop:
    """A `ProbeLoop` on heads that stay on the GPU.

    The `launch` methods only enqueue, and take each other's results, so a chain of them never waits for the host.
    """

    def __init__(self, gpu: Gpu, heads: Heads) -> None:
        self._gpu = gpu
        self._size, self._image = heads.size, heads.image
        self._cells, self._channels = int(heads.shapes.prod(axis=1).sum()), heads.classes.shape[-1]
        rows, columns = heads.shapes[0].tolist()
        self._tiles = blocks(columns, TILE[0]), blocks(rows, TILE[1])
        self._words = blocks(heads.image[0], WARP)
        taps = [tap_table(mask_taps(*axis)) for axis in zip(heads.image, heads.size, (columns, rows), strict=True)]
        starts = [
            np.searchsorted(table["before"], np.arange(count + 1) * side).astype(np.int32)
            for table, count, side in zip(taps, self._tiles, TILE, strict=True)
        ]
        with gpu.work() as work:
            self._classes = _checked(work.tensor(heads.classes), self._cells, self._channels)
            self._distances = _checked(work.tensor(heads.distances), self._cells, 4)
            self._centreness = _checked(work.tensor(heads.centreness), self._cells)
            self._controllers = _checked(work.tensor(heads.controllers), self._cells, sum(CONTROLLER_PARTS))
            self._features = _checked(work.tensor(heads.mask_features), MASK_CHANNELS, rows, columns)
            self._tables = work.upload(*taps, *starts)
        self._table_pointers = [table.pointer for table in self._tables]

    def pick(self, queries: Queries, probes: Probes) -> Picks:
        with self._gpu.work() as work:
            return _picks(work.download(self.launch_pick(work, self.upload(work, queries, probes))))

    def discover(self, queries: Queries, probes: Probes) -> Picks:
        with self._gpu.work() as work:
            kept = work.download(self.launch_discover(work, self.upload(work, queries, probes)))
        return _picks(kept[kept["cell"] >= 0])

    def masks(self, cells: Ints) -> list[Mask]:
        _check_below(cells, self._cells, "a cell")
        picks, masks = np.zeros(len(cells), PICK), []
        picks["cell"] = cells
        for start in range(0, len(picks), MASK_BATCH):
            with self._gpu.work() as work:
                masks += self.fetch(work, self.launch_masks(work, *work.upload(picks[start : start + MASK_BATCH])))
        return masks

    def upload(self, work: Work, queries: Queries, probes: Probes) -> DeviceProbes:
        table = np.empty((len(probes.points), 3), np.int32)
        table[:, :2], table[:, 2] = probes.points, probes.queries
        _check_below(table, (*self._image, len(queries.vectors)), "a probe's point or query")
        _check_below(np.array(len(queries.vectors) * self._cells), 2**32, "the number of queries times cells")
        uploaded = DeviceProbes(*work.upload(table, *(np.asarray(part, np.float32) for part in queries)))
        _checked(uploaded.vectors, *uploaded.biases.shape, self._channels)
        return uploaded

    def launch_pick(self, work: Work, asked: DeviceProbes) -> DeviceTensor:
        count = asked.probes.shape[0]
        picks = work.empty((count,), PICK)
        work.launch(
            "pick_cells",
            (blocks(count, WARPS),),
            *(asked.probes.pointer, count, asked.vectors.pointer, asked.biases.pointer),
            *(self._classes.pointer, self._centreness.pointer, self._channels, *self._size, *self._image),
            picks.pointer,
        )
        return picks

    def launch_discover(self, work: Work, asked: DeviceProbes) -> DeviceTensor:
        """MAX_INSTANCES picks, of which those past the last instance have the cell -1."""
        picks = self.launch_pick(work, asked)
        count, pairs = picks.shape[0], asked.biases.shape[0] * self._cells
        most = min(count, pairs)
        tally, keys = work.scratch(4 * (1 + blocks(pairs, 32)), zeroed=True), work.scratch(8 * most)
        work.launch("merge_picks", (blocks(count),), picks.pointer, count, self._cells, tally, keys)
        ranked, kept = work.scratch(MAX_CANDIDATES * CANDIDATE_BYTES), work.empty((MAX_INSTANCES,), PICK)
        geometry = self._distances.pointer, self._cells, *self._size
        work.launch("rank_candidates", (blocks(most, WARPS),), keys, tally, *geometry, ranked)
        work.launch("suppress", (1,), ranked, tally, kept.pointer, threads=NMS_THREADS)
        return kept

    def launch_masks(self, work: Work, picks: DeviceTensor) -> DeviceMasks:
        count, height = picks.shape[0], self._image[1]
        extents, bitmaps = new_extents(work, count, spare_bytes=4 * count * height * self._words)
        work.launch(
            "draw_masks",
            (*self._tiles, count),
            *(picks.pointer, self._controllers.pointer, self._features.pointer, *self._size),
            *(*self._table_pointers, self._words, height, bitmaps, extents.pointer),
        )
        return DeviceMasks(extents, bitmaps)

    def fetch(self, work: Work, masks: DeviceMasks) -> list[Mask]:
        extents = work.download(masks.extents)
        return fetch_masks(work, extents, "pack_bitmaps", masks.bitmaps, self._words, self._image[1])


def _picks(table: Array) -> Picks:
    return Picks(table["cell"], table["query"], table["score"])


# A kernel that reads out of bounds breaks the context for every library in the process, so nothing goes unchecked.
def _checked(tensor: DeviceTensor, *shape: int) -> DeviceTensor:
    if tensor.shape != shape or tensor.dtype != np.float32:
        raise InputError(f"the probe loop expected float32 of shape {shape}, not {tensor.dtype} of {tensor.shape}")
    return tensor


def _check_below(values: Ints, bounds: int | tuple[int, ...], what: str) -> None:
    if ((values < 0) | (values >= bounds)).any():
        raise InputError(f"{what} is out of range: it must be at least 0 and under {bounds}")
