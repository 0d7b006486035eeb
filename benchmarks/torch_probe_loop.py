"""The probe loop in batched PyTorch, as the SDK's rival. It takes heads whose image and input are of one size."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms

from virreq_sdk import probe_loop
from virreq_sdk.probe_loop import MASK_CHANNELS, STRIDES, Heads, Queries


class TorchProbeLoop:
    """`wrap` is applied to the two steps of fixed shapes, and may be torch.compile. Between them lies the NMS."""

    def __init__(self, heads: Heads, queries: Queries, device: str, wrap: Callable[[Any], Any] = lambda f: f) -> None:
        def put(array: object) -> Tensor:
            return torch.as_tensor(np.asarray(array), device=device)

        self.classes, self.distances, self.centreness = map(put, (heads.classes, heads.distances, heads.centreness))
        self.controllers, self.features = put(heads.controllers), put(heads.mask_features)
        self.vectors, self.biases = map(put, queries)
        self.centres, self.strides = map(put, heads.locate(np.arange(len(self.classes))))
        self.starts, self.columns, self.level_strides = map(put, (heads.starts, heads.shapes[:, 1], STRIDES))
        self.size = heads.size
        self.pick, self.masks, self.click = wrap(self._pick), wrap(self._masks), wrap(self._click)

    def discover(self, points: Tensor, queries: Tensor) -> Tensor:
        """The (instances, height, width) masks, best first."""
        cells, scores = self.pick(points, queries)
        pairs, places = torch.unique(queries * len(self.classes) + cells, return_inverse=True)
        scores = scores.new_zeros(len(pairs)).scatter(0, places, scores)
        order = scores.argsort(descending=True, stable=True)[: probe_loop.MAX_CANDIDATES]
        order = order[scores[order] > probe_loop.SCORE_FLOOR]
        cells, queries = pairs[order] % len(self.classes), pairs[order] // len(self.classes)
        centres, reach = self.centres[cells], self.distances[cells] * self.strides[cells, None]
        boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], dim=1)
        kept = batched_nms(boxes, scores[order], queries, probe_loop.NMS_IOU)[: probe_loop.MAX_INSTANCES]
        masks: Tensor = self.masks(cells[kept])
        return masks

    def _click(self, points: Tensor, queries: Tensor) -> Tensor:
        return self._masks(self._pick(points, queries)[0])

    def _pick(self, points: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.starts + points[:, 1:] // self.level_strides * self.columns + points[:, :1] // self.level_strides
        logits, levels = (self.classes[cells] @ self.vectors[queries][..., None])[..., 0].max(dim=1)
        best = cells.gather(1, levels[:, None])[:, 0]
        return best, ((logits + self.biases[queries]).sigmoid() * self.centreness[best].sigmoid()).sqrt()

    def _masks(self, cells: Tensor) -> Tensor:
        count, (_, rows, columns), stride = len(cells), self.features.shape, STRIDES[0]
        offsets = self.centres[cells, :, None] - self.centres[: rows * columns].T
        offsets = offsets / (probe_loop.OFFSET_UNIT * self.strides[cells, None, None])
        hidden = torch.cat([offsets, self.features.reshape(1, MASK_CHANNELS, -1).expand(count, -1, -1)], dim=1)
        parts = self.controllers[cells].split(probe_loop.CONTROLLER_PARTS, dim=1)
        for layer, (weights, biases) in enumerate(zip(parts[:3], parts[3:], strict=True)):
            hidden = torch.baddbmm(biases[..., None], weights.reshape(count, biases.shape[1], -1), hidden)
            hidden = hidden.relu() if layer < 2 else hidden
        logits = functional.pad(hidden.reshape(count, 1, rows, columns), (1, 1, 1, 1), mode="replicate")
        sides = stride * (rows + 1) + 1, stride * (columns + 1) + 1
        start, (width, height) = stride - probe_loop.MASK_ORIGIN, self.size
        upsampled = functional.interpolate(logits, sides, mode="bilinear", align_corners=True)
        return upsampled[:, 0, start : start + height, start : start + width] > 0
